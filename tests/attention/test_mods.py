"""Mods in each back end's kernels: every operation, indices out of range, and other people's mods."""

import itertools

import pytest
import torch
from harness import Target
from torch.testing import assert_close

from inductor_nt import ops
from inductor_nt._primitives.attention.mods.bounds import verdict_of
from inductor_nt._primitives.attention.mods.evaluate import Evaluator
from inductor_nt._primitives.attention.mods.formula import Limits, formula_of
from inductor_nt._primitives.attention.mods.operations import OPERATIONS
from inductor_nt._primitives.attention.mods.program import parse
from inductor_nt._primitives.attention.mods.terms import in_order
from inductor_nt._primitives.attention.mods.tracing import trace

from .oracle import Layout
from .test_keywords import eager, full
from .variants import Case, compare, fixed

SMALL = Case(Layout([19, 0, 6], before=1, gap=1), heads=(2, 1))


def every_operation(score, b, h, i, j):
    """Step functions get exact arguments, or float32 and float64 could fall on either side of a step."""
    x, y, d, far = torch.sigmoid(score) + 0.25, (j + 1) / 4, i - j, (i.long() << 33) - j
    smooth = [
        x.exp(),
        x.exp2(),
        x.expm1(),
        x.log(),
        x.log2(),
        x.log10(),
        x.log1p(),
        x.sqrt(),
        x.rsqrt(),
        x.sin(),
    ]
    smooth += [
        x.cos(),
        x.atan(),
        x.tanh(),
        x.erf(),
        x ** y.clamp(max=2),
        1.5**x,
        x**3,
        -y / x,
        x.detach() * x,
    ]
    kinks = [score.abs(), score.relu(), score.clamp(-0.5, 0.5), score.maximum(y), score.minimum(-y), x % 2]
    steps = [
        (d / 4).floor(),
        (d / 4).ceil(),
        (d / 4).trunc(),
        (d / 4).round(),
        (d / 4) // 0.75,
        (d / 4) % 0.75,
    ]
    whole = [d // 3, d % -3, d.fmod(j + 1), d.div(3, rounding_mode="trunc"), d.sign(), d.abs() ** (h + 1) % 5]
    whole += [(i ^ j) & 7 | 8, ~d, d >> 1, (far >> 33) + far % 7, d.clamp(-2, 3), (d / 4).int()]
    flags = [
        i < j,
        i <= j,
        i == j,
        (i != j) ^ (j > 3),
        ~(i >= j),
        (d > 0) == (j > 2),
        d.bool().logical_and(b > 0),
    ]
    return (
        sum(smooth + kinks) / 8
        + sum(steps + whole) / 16
        + sum(flag * (n + 1) for n, flag in enumerate(flags)) / 8
    )


def test_that_mod_has_every_operation():
    program = parse(trace(every_operation, None, None, torch.device("cpu"), torch.float32).program)
    assert {term.op for term in in_order(program)} >= set(OPERATIONS)


@eager
def test_every_operation(kernels):
    compare(SMALL, [fixed(score_mod=every_operation, softmax=False)], kernels)


@full
def test_every_operation_compiled(target):
    compare(SMALL, [fixed(score_mod=every_operation, softmax=False)], target.device, target.compile)
    assert target.fallbacks() == []


def every_dtype(case):
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16]
    tables = [
        (torch.randint(-99, 99, (19,)) * (torch.rand(19) > 0.5)).to(x) for x in [*dtypes, torch.bfloat16]
    ]
    return tables, lambda *tables: {
        "score_mod": lambda s, b, h, i, j: s + sum(x[i - j].float() for x in tables) / 256
    }


@full
@pytest.mark.parametrize("is_compiled", [False, True])
def test_captured_tensors_of_every_dtype(target, request, is_compiled):
    if is_compiled:
        compare(SMALL, [every_dtype], target.device, target.compile)
    else:
        compare(SMALL, [every_dtype], request.getfixturevalue("kernels"))


@eager
def test_positions_that_do_not_count_may_index_out_of_range(kernels):
    """Past a sequence, outside the window and under the mask. The emulators reject any read outside a tensor."""

    def variant(case):
        return [case.random(4), case.random(19)], lambda near, rows: {
            "score_mod": lambda score, b, h, i, j: score + near[i - j] * rows[i] + 8 // (1 + i - j),
            "mask_mod": lambda b, h, i, j: j <= i,
            "window": (3, None),
        }

    compare(SMALL, [variant], kernels)


FAULTS = {
    "score": lambda x: {"score_mod": lambda score, b, h, i, j: score + x[i - j - 2]},
    "no softmax": lambda x: {"score_mod": lambda score, b, h, i, j: score + x[i + 1], "softmax": False},
    "hidden by itself": lambda x: {"mask_mod": lambda b, h, i, j: x[j + 1] > 0},
    "division": lambda x: {"score_mod": lambda score, b, h, i, j: score + i // j},
    "small mask": lambda x: {"attn_mask": x[:4, None].expand(4, 5)},
}


@pytest.mark.targets("cpu", "cuda", "mps")
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=full)])
@pytest.mark.parametrize("name", FAULTS)
def test_an_index_out_of_range_is_reported(target, request, name, is_compiled):
    if not target.emulated and target.name != "cpu" and not is_compiled:
        pytest.skip("a device assertion ends the process; test_cuda.py trips one in another")

    def function(x, table, offsets):
        return ops.attention(x, x, x, offsets, **FAULTS[name](table))

    if is_compiled:
        function = Target(target.name, emulated=True).compile(function)
    else:
        request.getfixturevalue("kernels")
    with pytest.raises(RuntimeError, match="read outside a tensor"):
        function(torch.randn(7, 1, 16), torch.zeros(5), torch.tensor([0, 2, 7]))


@pytest.mark.parametrize("hiding", ["mask_mod", "window"])
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=full)])
def test_tiles_in_which_nothing_is_seen_are_skipped(target, request, hiding, is_compiled):
    """A weight of 0 times a NaN would be NaN."""
    if target.name == "cpu" and hiding == "mask_mod" and not is_compiled:
        pytest.skip("the ATen form has no tiles")
    device = target.device if is_compiled else request.getfixturevalue("kernels")
    query, key = torch.randn(20, 1, 16, device=device), torch.randn(400, 1, 16, device=device)
    key[192:384] = torch.nan  # No tile of any back end holds both one of these and a key that is seen.
    options = (
        {"mask_mod": lambda b, h, i, j: (j < 100) | (j >= 390)}
        if hiding == "mask_mod"
        else {"window": (None, 50)}
    )

    def function(query, key, offsets, key_offsets):
        return ops.attention(query, key, key, offsets, key_offsets=key_offsets, **options)

    offsets = [torch.tensor([0, len(x)], device=device) for x in (query, key)]
    out = (target.compile(function) if is_compiled else function)(query.requires_grad_(), key, *offsets)
    assert out.isfinite().all() and torch.autograd.grad(out.sum(), query)[0].isfinite().all()


@pytest.mark.targets("cuda")
def test_deterministic_mode_uses_no_atomics(kernels, monkeypatch):
    monkeypatch.setattr("inductor_nt._primitives.attention.plan.backward", None)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        compare(SMALL, ["relative table"], kernels)
    finally:
        torch.use_deterministic_algorithms(False)


def gym_keywords(name, device, *captured):
    from attn_gym import masks, mods

    return {
        "alibi": lambda: {"score_mod": mods.generate_alibi_bias(2), "mask_mod": masks.causal_mask},
        "soft cap": lambda: {
            "score_mod": mods.generate_tanh_softcap(3),
            "mask_mod": masks.generate_sliding_window(5),
        },
        "sandwich": lambda: {
            "score_mod": mods.generate_sandwich_bias(2, 19, 8, device),
            "mask_mod": masks.generate_prefix_lm_mask(4),
        },
        "graphormer": lambda: {
            "score_mod": mods.generate_graphormer_spatial_bias(*captured),
            "mask_mod": masks.generate_dilated_sliding_window(8, 2),
        },
        "activation": lambda: {
            "score_mod": mods.generate_activation_score_mod(),
            "mask_mod": masks.generate_natten(5, 4, 3, 3),
        },
    }[name]()


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=full)])
@pytest.mark.parametrize(
    "name",
    ["graphormer", *(pytest.param(x, marks=full) for x in ("alibi", "soft cap", "sandwich", "activation"))],
)
def test_mods_of_attention_gym(target, request, name, is_compiled):
    pytest.importorskip("attn_gym")
    device = target.device if is_compiled else request.getfixturevalue("kernels")
    tensors = [SMALL.random(2, 5), torch.randint(5, (3, 19, 19))]
    # Its factories rename the functions that they make, which Dynamo cannot trace.
    made = {
        where: gym_keywords(name, where, *(x.to(where) for x in tensors)) for where in (device.type, "cpu")
    }
    compare(
        SMALL,
        [lambda case: (tensors, lambda x, _: made[x.device.type])],
        device,
        *[target.compile] * is_compiled,
    )


def test_a_mod_of_attention_gym_that_sums_over_a_dim():
    mods = pytest.importorskip("attn_gym.mods")
    x, offsets = torch.randn(9, 2, 8), torch.tensor([0, 9])
    query_rope, key_rope = torch.randn(1, 2, 9, 4), torch.randn(1, 1, 9, 4)
    got = ops.attention(x, x, x, offsets, score_mod=mods.generate_mla_rope_score_mod(query_rope, key_rope, 2))
    assert_close(got, ops.attention(x, x, x, offsets, attn_mask=query_rope @ key_rope.mT))


LIMITS = torch.tensor([2**63 - 1, 5, -(2**63), 40] * 64)
BOUNDED = {
    "window": lambda b, h, i, j: (i - j).abs() <= 40,
    "blocks": lambda b, h, i, j: (i // 70 == j // 70) ^ (j - i > 150),
    "chosen": lambda b, h, i, j: torch.where(i > 2 * j, j - i, (i + j) // 100) != 1,
    "products": lambda b, h, i, j: ((i - 60) * (j - 90)).clamp(-900, 900) >= -(i + j) % 5,
    "keys alone": lambda b, h, i, j: j % 128 > 90,
    "wrapping int32": lambda b, h, i, j: (i + j) * 2**24 > 0,
    "wrapping int64": lambda b, h, i, j: LIMITS.to(i.device)[i] + j - i > 0,
}


@pytest.mark.parametrize("name", BOUNDED)
def test_the_verdict_on_a_tile_is_safe_and_some_use(name):
    """On the host, for every tile of 16 x 16."""
    mods = trace(None, BOUNDED[name], None, torch.device("cpu"), torch.float32)
    mask = formula_of(mods.program, Limits(tuple(mods.sizes), 1, 1, 256, 256)).mask

    class OnTile(Evaluator):
        def _compute(self, term, args):
            fold = {"lowest": torch.amin, "highest": torch.amax}.get(term.op)
            return fold(args[0]) if fold else super()._compute(term, args)

    decided = 0
    for i, j in itertools.product(range(0, 256, 16), repeat=2):
        evaluate = OnTile(mods, torch.zeros(1), 1, slice(i, i + 16), slice(j, j + 16))
        seen, (may_see, sees_all) = evaluate(mask), map(evaluate, verdict_of(mask))
        assert may_see >= seen.any() and sees_all <= seen.all()
        decided += bool(sees_all or not may_see)
    assert decided > 50 or name.startswith("wrapping")


@full
@pytest.mark.targets("cuda")
@pytest.mark.parametrize("name", BOUNDED)
def test_masks_with_a_verdict(kernels, name):
    compare(
        Case(Layout([256, 3]), heads=(1, 1)), [fixed(mask_mod=BOUNDED[name], window=(200, None))], kernels
    )
