"""The segment kernels of each back end, through inductor_nt.ops: tiles, dtypes, fusion and dynamic sizes."""

import pytest
import torch

from inductor_nt import ops

from .batches import Form, assert_matches, exact, random
from .op_table import highest, lowest

reverse_cumsum = torch.ops.inductor_nt.segment_cumsum

# name -> (the op, the same on one sequence, whether its result has a row per row)
FOLDS = {
    "sum": (ops.sum, lambda s: s.sum(0), False),
    "amin": (ops.amin, lambda s: s.amin(0) if len(s) else None, False),
    "argmax": (ops.argmax, lambda s: s.argmax(0) if len(s) else s.sum(0).long(), False),
    "logsumexp": (ops.logsumexp, lambda s: s.logsumexp(0), False),
    "softmax": (ops.softmax, lambda s: s.softmax(0), True),
    "cumsum": (ops.cumsum, lambda s: s.cumsum(0), True),
    "reverse cumsum": (
        lambda v, o, lengths: reverse_cumsum(v, o, lengths, True),
        lambda s: s.flip(0).cumsum(0).flip(0),
        True,
    ),
    "row ids": (
        lambda v, o, lengths: ops.positions(o, v.shape[0], lengths=lengths),
        lambda s: torch.arange(len(s)),
        True,
    ),
}


def check_folds(names, form, values, compiled):
    results = compiled(values, *form.layout(values.device))
    for name, got in zip(names, results, strict=True):
        _, one, per_row = FOLDS[name]
        parts = [one(rows) for rows in form.split(exact(values))]
        if per_row:
            want = form.join(parts, parts[0])
        else:
            empty = torch.full(got.shape[1:], highest(values.dtype), dtype=exact(values).dtype)
            want = torch.stack([empty if part is None else part for part in parts])
        assert_matches(got, want, values.dtype if got.is_floating_point() else None, f"{name} of {form}")


def run_folds(names):
    return lambda values, offsets, lengths: [
        FOLDS[name][0](values, offsets, lengths=lengths) for name in names
    ]


@pytest.mark.parametrize("trailing", [(3,), (2, 35)], ids=str)
def test_sequences_of_several_tiles(trailing, target):
    """One compilation serves batches of any size. The long sequence has several tiles on every back end."""
    compiled = target.compile(run_folds(FOLDS), dynamic=True)
    long = {(3,): (4300, 40_000), (2, 35): (600, 2500)}[trailing][target.name == "cpu"]
    for sizes in [(4, long, 0, 6, 1), (0, 2, 9) * 4, (long // 2, 0, 0)]:
        form = Form(sizes, trailing, holes=trailing != (3,), margins=True)
        check_folds(FOLDS, form, form.values(device=target.device) / 4, compiled)
    assert len(target.sources) == 1
    assert target.fallbacks() == target.host_syncs() == []


def test_a_single_sequence(target):
    form, names = Form(sizes=(5,), trailing=(), margins=True), ["sum", "cumsum", "row ids"]
    check_folds(names, form, form.values(device=target.device), target.compile(run_folds(names)))


def test_a_result_of_one_element_with_a_fused_consumer(target):
    values, offsets = torch.arange(9.0, device=target.device), torch.tensor([2, 7], device=target.device)

    def fold(values, offsets, scale):
        return ops.sum(values, offsets) * scale + 1, ops.amin(values, offsets), ops.argmax(values, offsets)

    results = target.compile(fold)(values, offsets, torch.tensor(2.0, device=target.device))
    assert [result.tolist() for result in results] == [[41.0], [2.0], [4]]


def test_nan_infinities_and_ties(target):
    form = Form(sizes=(3, 0, 300, 2), trailing=(9,))
    values = form.values().round()
    values[0, 0], values[290, 0], values[[5, 280], 1], values[7, 2] = (
        torch.nan,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    values[:, 3], values[3:280, 4], values[:, 5], values[6, 1] = -torch.inf, -torch.inf, -1e9, torch.nan
    check_folds(FOLDS, form, values.to(target.device), target.compile(run_folds(FOLDS)))


def test_integers_and_bool_stay_exact(target):
    form = Form(sizes=(3, 0, 300), trailing=(5,))
    big = form.values(torch.int64) + 2**54 + 1
    big[0] = lowest(torch.int64) + 2**56
    tensors = [big, form.values(torch.int8), form.values(torch.bool)]

    def reduce(tensors, offsets):
        return [[op(values, offsets) for op in (ops.sum, ops.amax, ops.cumsum)] for values in tensors]

    results = target.compile(reduce)([t.to(target.device) for t in tensors], form.layout(target.device)[0])
    for values, (sums, peaks, scans) in zip(tensors, results):
        parts, empty = form.split(values), torch.full((5,), lowest(values.dtype), dtype=values.dtype)
        assert_matches(sums, torch.stack([part.sum(0) for part in parts]))
        assert_matches(peaks, torch.stack([part.amax(0) if len(part) else empty for part in parts]))
        assert_matches(scans, torch.cat([part.cumsum(0) for part in parts]))
    assert target.fallbacks() == []


def test_half_precision_accumulates_in_float32(target):
    """In bfloat16, 256 + 1 is 256."""
    values = torch.ones(1000, 2, dtype=torch.bfloat16, device=target.device)
    offsets = torch.tensor([0, 1000], device=target.device)

    def run(v, o):
        return ops.sum(v, o), ops.mean(v, o), ops.cumsum(v, o)[-1:], ops.contract(v, v, o)[0, :1]

    for fn in (run, target.compile(run)):
        assert [result.tolist() for result in fn(values, offsets)] == [
            [[n, n]] for n in (1000, 1, 1000, 1000)
        ]


@pytest.mark.targets("cpu", "cuda")
def test_float64(target):
    form, names = Form(sizes=(3, 0, 300)), ["sum", "softmax", "cumsum"]
    check_folds(names, form, form.values(torch.float64, target.device), target.compile(run_folds(names)))


def test_ties_in_a_rounded_producer_share_the_gradient(target):
    """Rounding makes ties that a kernel which kept the product in float32 would not see."""
    offsets = torch.tensor([0, 3], device=target.device)
    x = torch.tensor([1.0, 1.001, 0.5], device=target.device, requires_grad=True)
    target.compile(lambda x: ops.amax((x * 3).bfloat16(), offsets))(x).backward()
    assert x.grad.tolist() == [1.5, 1.5, 0]


@pytest.mark.parametrize(
    "dtype, heads, depth, width",
    [(torch.float32, (2,), 70, 37), (torch.bfloat16, (), 16, 130), (torch.float32, (), 1, 1)],
    ids=str,
)
def test_products(dtype, heads, depth, width, target):
    def products(x, w, y, offsets, lengths):
        return ops.matmul(x, w, offsets, lengths=lengths), ops.contract(x, y, offsets, lengths=lengths)

    compiled = target.compile(products, dynamic=True)
    for sizes in [(3, 0, 1100, 5), (2, 9) * 5]:
        form = Form(sizes, holes=dtype == torch.float32, margins=True)
        x, y = (form.values(dtype, target.device, (*heads, size)) / 4 for size in (depth, width))
        w = random((len(sizes), *heads, width, depth), dtype, target.device).mT
        product, contraction = compiled(x, w, y, *form.layout(target.device))
        lefts, rights = form.split(exact(x)), form.split(exact(y))
        parts = [torch.einsum("n...k,...ke->n...e", rows, matrix) for rows, matrix in zip(lefts, exact(w))]
        assert_matches(product, form.join(parts, parts[0]))
        assert_matches(
            contraction,
            torch.stack([torch.einsum("n...k,n...e->...ke", *pair) for pair in zip(lefts, rights)]),
        )
    assert len(target.sources) == 1
    assert target.fallbacks() == []


def test_products_of_constant_and_expanded_operands(target):
    form = Form()
    x, (offsets, _) = form.values(device=target.device), form.layout(target.device)

    def products(x, row):
        return ops.matmul(x, x.new_ones(5, 6, 3), offsets), ops.contract(row.expand(16, 6), x, offsets)

    sums, outer = target.compile(products)(x, x[0])
    assert_matches(sums, exact(x).sum(1, keepdim=True).expand(16, 3))
    assert_matches(
        outer, torch.stack([torch.outer(exact(x)[0], rows.sum(0)) for rows in form.split(exact(x))])
    )


@pytest.mark.targets("cpu", "cuda", "xpu")
def test_producers_and_consumers_fuse_into_a_reduction(target):
    form = Form(trailing=(8,))
    x, y = (form.values(device=target.device) for _ in range(2))
    q, (offsets, _) = torch.randn(5, 8, device=target.device), form.layout(target.device)

    def pool(x, y, q, offsets):
        return (ops.sum(x * y * ops.broadcast(q, offsets, x.shape[0]), offsets) + q).relu().half()

    got = target.compile(pool)(x, y, q, offsets)
    assert_matches(
        got,
        torch.stack([((rows * q[b]).sum(0) + q[b]).relu() for b, rows in enumerate(form.split(x * y))]).cpu(),
    )
    # Triton folds the later tiles of long sequences in a launch of their own, into one small buffer.
    assert len(target.kernels()) == (1 if target.name == "cpu" else 2)
    assert [buffer.shape for buffer in target.allocations()][-1:] == [(5, 8)]
    assert all(buffer.numel <= 8 for buffer in target.allocations()[:-1])


def test_consumers_of_any_layout_see_the_result(target):
    form = Form(trailing=(2, 4))
    x, (offsets, _) = form.values(device=target.device), form.layout(target.device)

    def consume(x, offsets):
        sums, peaks, means = ops.sum(x, offsets), ops.amax(x.sin(), offsets), ops.mean(x.cos(), offsets)
        doubled = peaks.clamp(min=-1).flatten() * 2
        padded = torch.nn.functional.pad(means, (1, 0))
        return (
            sums,
            sums.permute(2, 0, 1).exp(),
            (sums + 1).transpose(0, 1).contiguous(),
            doubled,
            doubled > 0,
            padded,
        )

    for got, want in zip(target.compile(consume)(x, offsets), consume(exact(x), offsets.cpu()), strict=True):
        assert_matches(got, want)


def test_producers_with_gathers_masks_and_random_numbers(target):
    form = Form(trailing=())
    ids, table = form.values(torch.int64, target.device), torch.randn(7, 4, device=target.device)
    offsets = form.layout(target.device)[0]

    def pool(table, ids, scale):
        rows = torch.nn.functional.pad(table[ids], (1, 2), value=3.0) * scale
        noise = torch.rand_like(rows)
        return ops.sum(rows + torch.arange(7, device=rows.device), offsets), ops.sum(noise, offsets), noise

    sums, noise_sums, noise = target.compile(pool)(table, ids, torch.tensor(2.0))
    rows = torch.nn.functional.pad(exact(table)[ids.cpu()], (1, 2), value=3.0) * 2 + torch.arange(7)
    assert_matches(sums, torch.stack([part.sum(0) for part in form.split(rows)]))
    assert_matches(noise_sums, torch.stack([part.sum(0) for part in form.split(exact(noise))]))


def test_row_ids_are_computed_once_for_each_offsets_tensor(target):
    def gather(q, padded, offsets):
        return ops.broadcast(q, offsets, 16) + ops.from_padded(padded, offsets, 16), ops.row_ids(offsets, 16)

    offsets = Form().layout(target.device)[0]
    target.compile(gather)(
        torch.randn(5, 2, device=target.device), torch.randn(5, 7, 2, device=target.device), offsets
    )
    assert [buffer.dtype for buffer in target.allocations()].count(torch.int32) == 1


def test_offsets_that_change_within_a_graph_are_read_again(target):
    def both(offsets):
        before = ops.row_ids(offsets, 4)
        offsets[1:2].add_(2)
        return before, ops.row_ids(offsets, 4)

    results = target.compile(both)(torch.tensor([0, 1, 4], device=target.device))
    assert [result.tolist() for result in results] == [[0, 1, 1, 1], [0, 0, 0, 1]]


def test_results_do_not_depend_on_the_number_of_threads():
    form = Form(sizes=(5, 30_000, 900), trailing=(16,))
    x, (offsets, _) = form.values(), form.layout()
    compiled, threads = (
        torch.compile(lambda x: ops.sum(x, offsets), options={"cpp.dynamic_threads": True}),
        torch.get_num_threads(),
    )
    try:
        results = []
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(compiled(x))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
