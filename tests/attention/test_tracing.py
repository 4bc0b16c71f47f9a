"""What a mod may be made of, how it meets Dynamo and export, and its errors. No kernel is involved."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from inductor_nt import ops

from .oracle import Layout, assert_same, loop
from .variants import Case, compare, fixed

SMALL = Layout([5, 0, 9, 2], before=1, gap=1)
CASE = Case(SMALL, dtype=torch.float64)


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def in_place(score, b, h, i, j):
    bias = (i - j).float()
    earlier = bias * 2
    bias *= 0.25
    score += bias
    return score - earlier / 16


def without_gradient(score, b, h, i, j):
    with torch.no_grad():
        factor = score.cos()
    return score * factor + score.detach()


SCORE_MODS = {
    "decomposed": lambda s, b, h, i, j: (
        F.gelu(s) + F.softplus(s) + F.leaky_relu(s) + F.logsigmoid(s) + s.square()
    ),
    "numbers in where": lambda s, b, h, i, j: s + torch.where(i > j, 0.5, -1.0),
    "masked_fill": lambda s, b, h, i, j: s.masked_fill(i == j + 1, -math.inf),
    "factories": lambda s, b, h, i, j: s * torch.full_like(s, 2) + torch.tensor(0.5, device=s.device) * j,
    "casts": lambda s, b, h, i, j: s + (i * 100).to(torch.int8).to(s) / 64 + (j > 2).type_as(s),
    "constant": lambda s, b, h, i, j: 1.0,
    "identity": lambda s, b, h, i, j: s,
    "in place": in_place,
    "no gradient": without_gradient,
}


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "dynamo"])
@pytest.mark.parametrize("name", SCORE_MODS)
def test_python_in_a_mod(name, wrap):
    compare(CASE, [fixed(score_mod=SCORE_MODS[name])], wrap=wrap)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "dynamo"])
def test_ways_to_index(wrap):
    """The oracle cannot run this mod on grids, so it gets the same bias as a mask."""
    x, (offsets, lengths) = SMALL.values(2, 4, dtype=torch.float64), SMALL.tensors("cpu")
    table, rope = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(2, 9, 9), (9, 3)])

    def function(x, table, rope):
        def score_mod(score, b, h, i, j):
            picked = table[h][i][j] + table[0, j, -1] + table[..., i][1, j] + (table * 2)[h, :, j][1:][0]
            return score + picked + torch.dot(rope[i], rope[j]) + (rope[i] - rope[0]).square().sum(-1)

        return ops.attention(x, x, x, offsets, lengths=lengths, score_mod=score_mod)

    bias = table + table[0, :, -1] + table[1].T + 2 * table[:, 1:2] + rope @ rope.T
    bias = bias + (rope - rope[0]).square().sum(-1, keepdim=True)
    assert_same(wrap(function)(x, table, rope), loop(x, x, x, SMALL, SMALL, attn_mask=bias), [x, table, rope])


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(2, 7))

    def keywords(self, times, offsets, longest):
        def score_mod(score, b, h, i, j):
            gap = times[offsets[b] + i] - times[offsets[b] + j]
            return (score + self.table[h, gap.clamp(-3, 3)]) / longest

        return {
            "score_mod": score_mod,
            "mask_mod": lambda b, h, i, j: j <= i + 1,
            "window": (longest // 2, None),
        }

    def forward(self, x, offsets, times, padded):
        return ops.attention(x, x, x, offsets, **self.keywords(times, offsets, padded.shape[0]))

    def check(self, function, sizes):
        layout = Layout(sizes)
        x, offsets, times = layout.values(2, 8), layout.tensors("cpu")[0], torch.randint(9, (sum(sizes),))
        want = loop(x, x, x, layout, layout, **self.keywords(times, offsets, max(sizes)))
        got = function(x, offsets, times, torch.empty(max(sizes)))
        assert_same(got, want, [x])


@torch._dynamo.config.patch(error_on_recompile=True)
def test_new_batches_and_new_values_do_not_recompile():
    model = Biased()
    function = compiled(model, dynamic=True)
    for sizes in [[3, 13, 5], [7, 1, 9, 20], [4, 6]]:
        model.check(function, sizes)
        model.table.data.normal_()


def test_inputs_that_share_memory():
    x, offsets = SMALL.values(3, 2, 4), SMALL.tensors("cpu")[0]
    x.data.nan_to_num_()
    starts, weights = offsets[:-1], x[:, 0, 0, 0]

    def function(query, key, value):
        return ops.attention(
            query,
            key,
            value,
            offsets,
            score_mod=lambda s, b, h, i, j: s * weights[starts[b] + j] + offsets[b],
        )

    assert_close(compiled(function)(*x.unbind(1)), function(*x.unbind(1)))


def test_symbolic_floats_as_options_and_in_a_mod():
    def variant(case):
        gain = 0.5
        return [], lambda: {"score_mod": lambda score, *_: score * gain, "scale": gain}

    compare(CASE, [variant, "stripes"], wrap=lambda f: compiled(f, dynamic=True))
    compare(CASE, ["scale", "dropout", "soft cap"], wrap=lambda f: compiled(f, dynamic=True))


def test_a_changed_mod_recompiles():
    x, offsets = torch.randn(6, 1, 4), torch.tensor([0, 6])

    def function(factor):
        return ops.attention(x, x, x, offsets, score_mod=lambda score, *_: score * factor)

    fast = compiled(function)
    for factor in (0.5, 2.0, 3.0, 1, 4, 5):
        assert_close(fast(factor), ops.attention(x, x, x, offsets, scale=factor / 2))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, rows = Biased(), torch.export.Dim("rows")
    inputs = torch.randn(11, 2, 8), torch.tensor([0, 3, 4, 11]), torch.arange(11), torch.empty(7)
    shapes = {0: rows}, {0: torch.export.Dim.DYNAMIC}, {0: rows}, {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, inputs, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    for loaded in (torch.export.load(file), program.run_decompositions()):
        assert str(loaded.graph).count("inductor_nt.programmable_attention.default") == 1
        model.check(loaded.module(), [9, 0, 21, 4, 2])


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "dynamo"])
def test_checkpointing(wrap):
    def checkpointed(function):
        return wrap(lambda *inputs: checkpoint(function, *inputs, use_reentrant=False))

    compare(CASE, ["relative table", "bool mask"], wrap=checkpointed)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(mode):
    x, offsets, slopes = torch.randn(6, 2, 4), torch.tensor([0, 6]), torch.randn(2)

    def function():
        return ops.attention(
            x, x, x, offsets, score_mod=lambda s, b, h, i, j: F.gelu(s) + slopes[h] * j.float()
        )

    want = function()
    with mode():
        assert_close([function(), compiled(function)()], [want, want])


def test_a_graph_break_in_a_mod():
    def score_mod(score, b, h, i, j):
        torch._dynamo.graph_break()
        return score * j

    compare(CASE, [fixed(score_mod=score_mod), "stripes"], wrap=lambda f: compiled(f, fullgraph=False))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


def test_a_custom_gradient_is_refused_under_dynamo_too():
    with pytest.raises(Exception, match="cannot fuse score_mod"):
        compare(CASE, [fixed(score_mod=lambda s, *_: StraightThrough.apply(s))], wrap=compiled)


TABLE = torch.zeros(4)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"score_mod": lambda s, b, h, i, j: s if i > j else -s}, NotImplementedError, "torch.where"),
        ({"score_mod": lambda s, *_: s + torch.rand_like(s)}, NotImplementedError, "score_mod.*rand_like"),
        ({"score_mod": lambda s, *_: torch.lgamma(s)}, NotImplementedError, "lgamma"),
        ({"score_mod": lambda s, *_: (s + TABLE).sort()[0][0]}, NotImplementedError, "sort"),
        ({"score_mod": lambda s, *_: StraightThrough.apply(s)}, NotImplementedError, "autograd.Function"),
        ({"score_mod": lambda s, *_: s + TABLE}, ValueError, r"one number, but got shape \(4,\)"),
        ({"score_mod": lambda s, *_: None}, TypeError, "score_mod to return a tensor"),
        ({"score_mod": lambda s, b, h, i, j: s + TABLE.to("meta")[i]}, ValueError, "captured tensor on meta"),
        ({"score_mod": lambda s, b, h, i, j: s + TABLE[:0][i]}, RuntimeError, "index out of range"),
        ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "mask_mod to return a bool"),
        ({"attn_mask": torch.ones(6, 6, dtype=torch.int64)}, TypeError, "bool or float"),
        ({"attn_mask": torch.ones(3, 6, 6)}, ValueError, r"broadcasts to \(1, 2, queries, keys\)"),
        ({"attn_mask": torch.ones(6, 5)}, RuntimeError, "attn_mask is too small"),
        ({"window": (-1, 0)}, ValueError, "None to leave it open"),
        ({"window": (1, -1), "is_causal": True}, ValueError, "None to leave it open"),
        ({"window": 3}, TypeError, r"pair \(left, right\)"),
        ({"align": "right"}, ValueError, '"start" or "end"'),
    ],
)
def test_errors(options, error, message):
    x = torch.randn(6, 2, 4)
    with pytest.raises(error, match=message):
        ops.attention(x, x, x, torch.tensor([0, 6]), **options)


@pytest.mark.full
def test_the_compile_caches_hold_mods_and_tell_them_apart():
    x, offsets, table = torch.randn(6, 1, 4), torch.tensor([0, 6]), torch.randn(6)

    def function(x, shift):
        return ops.attention(x, x, x, offsets, score_mod=lambda score, b, h, i, j: score + table[j - shift])

    with fresh_cache(), torch._functorch.config.patch(strict_autograd_cache=True):
        for shift, hits in [(0, 0), (1, 0), (0, 1)]:
            counters.clear()
            assert_close(compiled(function, backend="inductor")(x, shift), function(x, shift))
            assert counters["aot_autograd"]["autograd_cache_hit"] == hits
