"""The segment kernels of each back end, through inductor_nt.ops: tiles, dtypes, fusion and dynamic sizes."""

import pytest
import torch
from harness import full_but

from inductor_nt import ops

from .batches import Form, assert_matches, exact, random
from .kernel_checks import FOLDS, check_folds, check_products, nan_infinities_and_ties, products, run_folds
from .op_table import lowest


@pytest.mark.quick("cpu", "mps")
@pytest.mark.parametrize("trailing", full_but([(3,), (2, 35)], (2, 35)), ids=str)
def test_sequences_of_several_tiles(trailing, target):
    """One compilation serves batches of any size. The long sequence has several tiles on every back end."""
    compiled = target.compile(run_folds(FOLDS), dynamic=True)
    long = {(3,): (4300, 40_000), (2, 35): (600, 2500)}[trailing][target.name == "cpu"]
    for sizes in [(4, long, 0, 6, 1), (0, 2, 9) * 4, (long // 2, 0, 0)]:
        form = Form(sizes, trailing, holes=trailing != (3,), margins=True)
        check_folds(FOLDS, form, form.values(device=target.device) / 4, compiled)
    assert len(target.sources) == 1
    assert target.fallbacks() == target.host_syncs() == []


@pytest.mark.parametrize("dtype", full_but([torch.float32, torch.bfloat16], torch.bfloat16), ids=str)
def test_softmax_of_a_producer_with_and_without_a_consumer(dtype, target):
    """A result that is returned has a kernel of its own. One that is only read is never stored."""
    form = Form(sizes=(3, 0, 1100, 40), trailing=(20,), holes=True, margins=True)
    x, q = form.values(dtype, target.device), random((4, 20), dtype, target.device)

    def both(x, q, offsets, lengths):
        scores = x + ops.broadcast(q, offsets, x.shape[0], lengths=lengths)
        weights = ops.softmax(-scores, offsets, lengths=lengths)
        return ops.softmax(scores, offsets, lengths=lengths), ops.amax(weights, offsets, lengths=lengths)

    weights, peaks = target.compile(both)(x, q, *form.layout(target.device))
    scores = [rows + row for rows, row in zip(form.split(exact(x)), exact(q))]
    sizes = torch.tensor(form.sizes)  # Weights near 1 / size would pass any absolute tolerance.
    scaled = [rows.softmax(0) * len(rows) for rows in scores]
    assert_matches(weights.cpu() * form.join([*sizes], sizes)[:, None], form.join(scaled, scaled[0]))
    for b in (0, 2, 3):
        assert_matches(peaks[b] * form.sizes[b], (-scores[b]).softmax(0).amax(0) * form.sizes[b])
    assert [buffer.shape for buffer in target.allocations()].count(x.shape) == 1


@pytest.mark.quick("cuda")
def test_a_single_sequence(target):
    form, names = Form(sizes=(5,), trailing=(), margins=True), ["sum", "cumsum", "row ids"]
    check_folds(names, form, form.values(device=target.device), target.compile(run_folds(names)))


@pytest.mark.quick("cuda")
def test_a_fused_consumer_is_handed_whole_numbers(target):
    values = torch.tensor([1.0, 5, 2, 0, 3, 9, 4], device=target.device)
    offsets = torch.tensor([0, 3, 7], device=target.device)

    def folds(values, offsets):
        peaks = values[ops.argmax(values, offsets) + offsets[:-1]]
        return peaks, ops.argmin(values, offsets) + (2**40 + 1), ~ops.amax(values > 5, offsets)

    found = target.compile(folds)(values, offsets)
    assert [x.tolist() for x in found] == [[5, 9], [2**40 + 1] * 2, [True, False]]


@pytest.mark.quick("cuda")
def test_a_result_of_one_element_with_a_fused_consumer(target):
    values, offsets = torch.arange(9.0, device=target.device), torch.tensor([2, 7], device=target.device)

    def fold(values, offsets, scale):
        return ops.sum(values, offsets) * scale + 1, ops.amin(values, offsets), ops.argmax(values, offsets)

    results = target.compile(fold)(values, offsets, torch.tensor(2.0, device=target.device))
    assert [result.tolist() for result in results] == [[41.0], [2.0], [4]]


@pytest.mark.quick("cpu", "mps")
def test_nan_infinities_and_ties(target):
    form, values = nan_infinities_and_ties(long=600)
    check_folds(FOLDS, form, values.to(target.device), target.compile(run_folds(FOLDS)))


@pytest.mark.quick("cpu", "cuda")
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


@pytest.mark.quick("cuda", "mps")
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


@pytest.mark.quick("cpu")
@pytest.mark.targets("cpu", "cuda")
def test_float64(target):
    form, names = Form(sizes=(3, 0, 300)), ["sum", "softmax", "cumsum"]
    check_folds(names, form, form.values(torch.float64, target.device), target.compile(run_folds(names)))


@pytest.mark.quick("cuda")
def test_ties_in_a_rounded_producer_share_the_gradient(target):
    """Rounding makes ties that a kernel which kept the product in float32 would not see."""
    offsets = torch.tensor([0, 3], device=target.device)
    x = torch.tensor([1.0, 1.001, 0.5], device=target.device, requires_grad=True)
    target.compile(lambda x: ops.amax((x * 3).bfloat16(), offsets))(x).backward()
    assert x.grad.tolist() == [1.5, 1.5, 0]


@pytest.mark.parametrize(
    "dtype, heads, depth, width",
    [
        (torch.float32, (2,), 70, 37),
        pytest.param(torch.bfloat16, (), 16, 130, marks=pytest.mark.quick("cpu")),
        pytest.param(torch.float32, (), 1, 1, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_products(dtype, heads, depth, width, target):
    compiled = target.compile(products, dynamic=True)
    for sizes in [(3, 0, 1100, 5), (2, 9) * 5]:
        form = Form(sizes, holes=dtype == torch.float32, margins=True)
        check_products(compiled, form, dtype, target.device, heads, depth, width)
    assert len(target.sources) == 1
    assert target.fallbacks() == []


@pytest.mark.quick("cuda")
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


@pytest.mark.quick("cuda")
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


@pytest.mark.quick("mps")
def test_row_ids_are_computed_once_for_each_offsets_tensor(target):
    def gather(q, padded, offsets):
        return ops.broadcast(q, offsets, 16) + ops.from_padded(padded, offsets, 16), ops.row_ids(offsets, 16)

    offsets = Form().layout(target.device)[0]
    target.compile(gather)(
        torch.randn(5, 2, device=target.device), torch.randn(5, 7, 2, device=target.device), offsets
    )
    assert [buffer.dtype for buffer in target.allocations()].count(torch.int32) == 1


@pytest.mark.quick("mps")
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
