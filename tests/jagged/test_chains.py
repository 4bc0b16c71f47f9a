"""Ops over the same sequences that the compiler joins into one pass, against the loop over the sequences."""

import os
import random as random_numbers
import re

import pytest
import torch

from inductor_nt import _primitives, ops
from inductor_nt._kernels.text import hoisted

from .batches import Form, assert_matches, exact, random
from .kernel_checks import nan_infinities_and_ties


class Ragged:
    """A program calls these. Each reduction gives a value for each sequence, and `spread` one for each row."""

    def __init__(self, offsets, lengths, total):
        self.layout, self.total = (offsets, lengths), total

    def __getattr__(self, name):
        offsets, lengths = self.layout
        return lambda *tensors: getattr(ops, name)(*tensors, offsets, lengths=lengths)

    def spread(self, dense):
        return _primitives.broadcast(dense, *self.layout, self.total)

    def squares(self, x):
        return _primitives.segment_moments(x, *self.layout)[0].to(x.dtype)

    def used(self, x):
        return _primitives.fill_outside(x, *self.layout, 0)


class Loop:
    """The same on one sequence, as a batch of one."""

    def __init__(self, length):
        self.length = length

    def __getattr__(self, name):
        return lambda x: getattr(x, name)(0) if "softmax" in name else getattr(x, name)(0, keepdim=True)

    def spread(self, dense):
        return dense.expand(self.length, *dense.shape[1:])

    def squares(self, x):
        return (x - x.mean(0)).square().sum(0, keepdim=True)

    def used(self, x):
        return x

    def matmul(self, x, dense):
        return x @ dense[0]

    def contract(self, left, right):
        return (left.mT @ right)[None]


def standardise(s, x, q):
    x = s.used(x)
    return s.used((x - s.spread(s.mean(x))) * s.spread((s.squares(x) + 1).rsqrt() * q))


def heads(s, x, q):
    x = s.used(x).unflatten(1, (2, -1))
    scores = ((x * s.spread(q.unflatten(1, (2, -1)))).sum(-1) * 0.5).tanh()
    return s.sum(s.softmax(scores).unsqueeze(-1) * x.sin())


# name -> (the program, which results have a row for each row)
PROGRAMS = {
    "statistics": (lambda s, x, q: (s.mean(x), s.amax(x) * q, s.squares(x).add(1).sqrt(), s.argmin(x)), ()),
    "producers": (lambda s, x, q: s.mean(s.used(x) * s.used(x).sin()) + s.amin(x) + s.logsumexp(x), ()),
    "standardise": (standardise, (0,)),
    "softmax and mean": (lambda s, x, q: (s.log_softmax(x) * 2, s.sum(x), s.softmax(x)), (0, 2)),
    "pooling": (lambda s, x, q: s.sum(s.used(x) * s.softmax((s.used(x) * s.spread(q)).sum(-1, True))), ()),
    "pooling by heads": (heads, ()),
    "pooling by products": (lambda s, x, q: s.contract(s.softmax(s.matmul(x, q[..., None])), x), ()),
}
# Long enough for several tiles on every back end, and with a mean length at which rows are read from the cache.
LONG = Form((4, 1100, 1, 0, 6), (2, 35), holes=True, margins=True, index_dtype=torch.int32)


def listed(results):
    return list(results) if isinstance(results, (tuple, list)) else [results]


def compiled(target, program, **options):
    def run(x, q, offsets, lengths):
        return listed(program(Ragged(offsets, lengths, x.shape[0]), x, q))

    return target.compile(run, **options)


def check(run, program, per_row, form, x, q):
    """Empty sequences are left out of the comparison: the dense ops refuse them."""
    got = run(x, q, *form.layout(x.device))
    full, leaves = [b for b, size in enumerate(form.sizes) if size], (exact(x), exact(q))
    rows = form.split(leaves[0])
    each = [listed(program(Loop(len(rows[b])), rows[b], leaves[1][b : b + 1])) for b in full]
    losses = [0, 0]
    for number, (result, parts) in enumerate(zip(got, zip(*each), strict=True)):
        if number in per_row:
            assert not result[~form.inside()].any()
        result, want = result[form.inside() if number in per_row else full], torch.cat(parts)
        assert_matches(result, want, x.dtype, f"result {number}")
        if result.requires_grad:
            weights = random(want.shape, x.dtype)
            losses = [loss + (y * weights.to(y)).sum() for loss, y in zip(losses, (result, want))]
    if x.requires_grad:
        both = (torch.autograd.grad(*pair, materialize_grads=True) for pair in zip(losses, ((x, q), leaves)))
        for name, result, want in zip("xq", *both):
            assert_matches(
                result if name == "x" else result[full], want if name == "x" else want[full], x.dtype, name
            )


def inputs(form, device, dtype=torch.float32, grad=False):
    x = form.values(dtype, device).flatten(1)
    return x.requires_grad_(grad), (random((len(form.sizes), x.shape[1]), dtype, device) / 4).requires_grad_(
        grad
    )


def passes(target):
    """The kernels of ours that end a pass over the rows, in each graph."""
    ends = r"team\.each\(sequences\.batch|team\.each_tile\(sequences, tile, \[&\]\(Span span, int64_t skipped\) \{\s+const int64_t first|void (chain|fold_sequences)\(|(?<=\s)(longest|own) = |sequence = item\b(?! \*)"
    return sum(bool(re.search(ends, kernel)) for kernel in target.kernels())


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_pass(name, target):
    check(compiled(target, PROGRAMS[name][0]), *PROGRAMS[name], LONG, *inputs(LONG, target.device))
    assert passes(target) == 1
    assert target.fallbacks() == []
    rows = [x for x in target.allocations() if x.numel >= LONG.total * 70]
    assert len(rows) == len(PROGRAMS[name][1])


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("standardise", "pooling") else pytest.param(name, marks=pytest.mark.full)
        for name in PROGRAMS
    ],
)
@pytest.mark.targets("cpu", "cuda", "mps")
def test_gradients(name, target):
    form = Form((4, 300, 1, 6), (6,), holes=True, margins=True)
    check(compiled(target, PROGRAMS[name][0]), *PROGRAMS[name], form, *inputs(form, target.device, grad=True))


@pytest.mark.full
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.targets("cpu", "cuda", "mps")
def test_half_precision_and_other_batches(name, target):
    run = compiled(target, PROGRAMS[name][0], dynamic=True)
    for form in (Form((70, 3, 50), (8,)), Form((2, 0, 600, 9), (8,), margins=True)):
        x, q = inputs(form, target.device, torch.float16)
        check(run, *PROGRAMS[name], form, x / 4, q)
    assert len(target.sources) == 1


@pytest.mark.full
@pytest.mark.parametrize("name", ["statistics", "standardise", "softmax and mean"])
@pytest.mark.targets("cuda")
def test_wide_rows_of_half_precision_have_blocks_of_their_own(name, target):
    x, q = inputs(LONG, target.device, torch.float16)
    check(compiled(target, PROGRAMS[name][0]), *PROGRAMS[name], LONG, x / 4, q)
    assert any("whole = " in kernel for kernel in target.kernels()) == (name != "softmax and mean")


@pytest.mark.targets("cuda")
def test_pooling_merges_many_tiles(target):
    """A pass takes 32 partial results of 128 rows each."""
    form, program = Form((3, 4500, 200), (64,), holes=True), PROGRAMS["pooling"]
    x, q = inputs(form, target.device)
    check(compiled(target, program[0]), *program, form, x, q / 8)


@pytest.mark.full
@pytest.mark.targets("cuda")
def test_a_sine_stays_out_of_a_kernel_that_writes_rows(target):
    def program(s, x, q):
        return s.used((x - s.spread(s.mean(x))) * x.sin())

    check(compiled(target, program), program, (0,), LONG, *inputs(LONG, target.device))
    assert [kernel for kernel in target.kernels() if ".sin(" in kernel and "UNROLL" in kernel] == []


def test_only_what_no_row_changes_leaves_the_loop():
    ahead = ["tmp1 = column", "tl.device_assert(tmp1 < 9)", "tmp2 = tl.load(p + tmp1)"]
    inside = [
        "row0 = first + 1",
        "tmp10 = row0",
        "tl.device_assert(tmp10 < 9)",
        "y = tmp2",
        "tmp3 = y + tmp1",
    ]
    body = "\n".join([*inside[:2], *ahead, *inside[2:]])
    assert hoisted(body, "first") == ("\n".join(ahead), "\n".join(inside))


def test_nan_infinities_and_ties(target):
    def program(s, x, q):
        return s.argmax(x), s.amin(x), s.squares(x)

    form, x = nan_infinities_and_ties(1100)
    check(
        compiled(target, program),
        program,
        (),
        form,
        x.to(target.device),
        torch.ones(4, 9, device=target.device),
    )


@pytest.mark.parametrize("is_compiled", [False, True])
def test_variance_keeps_its_precision(is_compiled, target):
    """With a large mean, and with a first row far from all others."""
    form = Form((2000, 300), (17,))
    x = form.values()
    x[:2000] += 3e4
    x[2000] = 3e4
    run = target.compile(_primitives.segment_moments) if is_compiled else _primitives.segment_moments
    squares, mean = run(x.to(target.device), *form.layout(target.device))
    for b, rows in enumerate(form.split(x.double())):
        torch.testing.assert_close(
            squares[b].cpu().double(), rows.var(0) * (len(rows) - 1), rtol=2e-5, atol=0
        )
        torch.testing.assert_close(mean[b].cpu().double(), rows.mean(0), rtol=2e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("name", ["var", "std"])
def test_var_and_std(name, dtype, device):
    form = Form((3, 2, 7), (2,), holes=True, margins=True)
    x, (offsets, lengths) = form.values(dtype, device).requires_grad_(), form.layout(device)
    for correction in (0, 1):
        got = getattr(ops, name)(x, offsets, lengths=lengths, correction=correction)
        want = torch.stack([getattr(rows, name)(0, correction=correction) for rows in form.split(x)])
        torch.testing.assert_close(got, want)
    finite = x.detach().nan_to_num().requires_grad_()
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: getattr(ops, name)(x, offsets, lengths=lengths), finite, fast_mode=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_of_var_in_place_is_the_differentiable_one(dtype, device):
    form = Form((3, 2, 7), (5,), holes=True, margins=True)
    x, (offsets, lengths) = form.values(dtype, device).requires_grad_(), form.layout(device)
    variance, seeds = ops.var(x, offsets, lengths=lengths), torch.randn(2, 3, 5, dtype=dtype, device=device)
    plain, tracked = (
        torch.autograd.grad(variance, x, seeds[0], retain_graph=True, create_graph=track)[0]
        for track in (False, True)
    )
    assert torch.equal(plain, tracked) and plain.isfinite().all()
    assert torch.equal(torch.autograd.grad(variance, x, seeds, is_grads_batched=True)[0][0], plain)


@pytest.mark.targets("cpu", "cuda", "mps")
def test_a_chain_gives_unused_rows_what_eager_mode_does(target):
    def program(s, x, q):
        ids = _primitives.row_ids(*s.layout, s.total)[:, None]
        return x + s.spread(s.sum(x) + q).exp().clamp(max=9) + ids, s.mean(x)

    form = Form((90, 0, 40), (3,), holes=True, margins=True)
    x, q, layout = (
        random((form.total, 3), torch.float32, target.device),
        torch.ones(3, 3, device=target.device),
        form.layout(target.device),
    )
    got = compiled(target, program)(x, q, *layout)
    torch.testing.assert_close(
        got, listed(program(Ragged(*layout, form.total), x, q)), rtol=1e-4, atol=1e-4, equal_nan=True
    )
    assert passes(target) == 1


@pytest.mark.targets("cpu")
def test_what_follows_a_fold_may_be_random_or_wait_for_another_fold(target):
    def program(s, x, q):
        centred = x - s.spread(s.mean(x))
        return centred * s.spread(s.sum(centred * centred).add(1).rsqrt()) * (torch.rand_like(x) + 1).floor()

    form = Form((90, 40), (3,))
    check(compiled(target, program), program, (0,), form, *inputs(form, target.device))
    assert passes(target) == 2


def draw_program(draw):
    """Random steps, each of which adds a value for each row or for each sequence."""
    unary = [
        torch.tanh,
        torch.abs,
        lambda x: x.clamp(min=0.1),
        lambda x: x.unsqueeze(1).squeeze(1),
        lambda x: x.flip(1),
    ]
    unary += [
        lambda x: x.roll(1, 0),
        lambda x: (x > 0).to(x.dtype),
        lambda x: x.sum(1, keepdim=True).expand_as(x),
    ]
    binary = [
        torch.add,
        torch.mul,
        torch.maximum,
        lambda a, b: torch.where(a > 0, b, -1),
        lambda a, b: a / (1 + b * b),
    ]
    kinds = [
        "sum",
        "mean",
        "amax",
        "squares",
        "spread",
        "spread",
        "spread",
        "softmax",
        "unary",
        "binary",
        "binary",
        "binary",
    ]
    steps = [
        (
            draw.choice(kinds),
            draw.randrange(2),
            draw.choice(unary),
            draw.choice(binary),
            draw.choice((1, 1, 2, 3, 99)),
            draw.randrange(4),
        )
        for _ in range(14)
    ]

    def program(s, x, q):
        made = [[x], [q]]
        for kind, side, one, two, back, other in steps:
            side = 1 if kind == "spread" else side if kind in ("unary", "binary") else 0
            a, b = made[side][-min(back, len(made[side]))], made[side][-1 - other % len(made[side])]
            result = one(a) if kind == "unary" else two(a, b) if kind == "binary" else getattr(s, kind)(a)
            made[side if kind in ("unary", "binary", "softmax") else 1 - side].append(
                result.clamp(-9, 9) if kind == "amax" else result
            )
        return [*made[0][1:][-2:], *made[1][1:][-2:]]

    return program


@pytest.mark.parametrize("seed", range(int(os.environ.get("INDUCTOR_NT_PROGRAMS", 2))))
@pytest.mark.targets("cpu", "cuda", "mps")
@pytest.mark.quick("cuda")
def test_random_chains_match_eager_mode(seed, target):
    """Which the tests above compare with the loop. Unused rows hold numbers here, so every element counts."""
    draw = random_numbers.Random(seed + int(os.environ.get("INDUCTOR_NT_SEED", 0)))
    form = Form(
        (draw.randint(90, 120), 0, 40), (draw.choice((1, 3, 20)),), holes=draw.random() < 0.5, margins=True
    )
    program, layout = draw_program(draw), form.layout(target.device)
    x, q = (random((rows, *form.trailing), torch.float32, target.device) / 4 for rows in (form.total, 3))
    got = compiled(target, program, dynamic=draw.random() < 0.3)(x, q, *layout)
    torch.testing.assert_close(
        got, program(Ragged(*layout, form.total), x, q), rtol=1e-4, atol=1e-4, equal_nan=True
    )
