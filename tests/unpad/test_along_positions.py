"""Scans, convolutions and joins along S."""

import pytest
import torch
import torch.nn.functional as F

from . import zoo
from .oracle import Pair, cases, make_mask
from .test_rules import D, Model, keys, run, written_out

SIDES = "right", "left", "gaps"


def scan(m, x):
    """It reads every position, in both directions."""
    return m.second(x + (x.sigmoid() @ x.mT).tanh() @ x)


def padded_products(rest, side):
    pair, mask = Pair(Model(rest)), make_mask(side)
    inputs = torch.randn(*mask.shape, D, requires_grad=True), mask
    pair.check(inputs, {}, lambda y: y[mask.bool()])
    work = pair.observe(inputs, {})[1].plans[0].work()
    return {node.target.overloadpacket.__name__ for node, _, is_packed in work if not is_packed}


PROJECTED = {
    "with a bias": lambda m, h, mask: scan(m, m.second(h * mask[..., None])),
    "twice": lambda m, h, mask: scan(
        m, m.second(F.linear(h.masked_fill(mask[..., None] == 0, 0), m.qkv.weight).chunk(3, -1)[1] * 2)
    ),
    "flattened": lambda m, h, mask: scan(m, m.second((h * mask[..., None]).flatten(0, 1)).view_as(h)),
}


@pytest.mark.parametrize("name", cases(PROJECTED, ["twice"]))
def test_what_is_projected_from_masked_rows_reaches_a_scan_packed(name):
    assert [padded_products(PROJECTED[name], side) for side in SIDES] == [{"matmul"}] * 3


def test_a_product_with_another_mask_makes_no_padding_zero():
    assert "linear" in padded_products(
        lambda m, h, mask: scan(m, m.second(h * (1 - mask[..., None]))), "gaps"
    )


@pytest.mark.parametrize("dynamic", cases([True, False], [False]))
def test_positions_that_were_cut_into_chunks_are_packed_again(dynamic):
    def rest(m, h, mask):
        chunks = (h * mask[..., None]).unflatten(1, (-1, 4)).cumsum(2)
        return written_out(m, h + m.second(chunks.flatten(1, 2) * h), mask)

    assert run(None, "gaps", Pair(Model(rest), dynamic=dynamic), width=12) == (1, [])


def recurrence(m, h, mask):
    out, state = torch.zeros_like(h), 0
    for at in range(11):
        state = state * 0.5 + h[:, at]
        out[:, at] = state
    m.state = state
    return m.second(out * h)


def test_a_loop_over_positions_reads_no_padding_on_the_right():
    pair = Pair(Model(recurrence))
    assert run(None, "right", pair) == (1, [])
    with pytest.warns(UserWarning, match="padded positions of an output are read"):
        torch.testing.assert_close(pair.ours.state + 0, pair.padded.state)
    assert run(None, "left", Pair(Model(recurrence))).share < 1


def subsampled(m, h, mask):
    """Kept results read padded positions, which are then kept too."""
    x = F.conv1d(m.second(h).mT, m.conv.weight, m.conv.bias, stride=2, padding=1).tanh()
    x = F.conv2d(x[:, None].mT, m.table[:, None, :3, :2], stride=(2, 1), padding=(1, 0))[:, 0]
    return (m.second(F.pad(x, (0, 1))) * mask[:, ::4, None]).sum(1)


def masked(h, mask):
    return (h * mask[..., None]).mT


CONVOLUTIONS = {
    "centred": lambda m, h, mask: m.second(m.conv(masked(m.conv(masked(h, mask)).mT.tanh(), mask)).mT),
    "dilated": lambda m, h, mask: (
        F.conv1d(masked(h, mask), m.conv.weight[..., :2], padding="same", dilation=3).mT
    ),
    "a value at padding": lambda m, h, mask: m.conv(h.masked_fill(mask[..., None] == 0, 3).mT).mT,
    "two dims": lambda m, h, mask: (
        F.conv2d(masked(h, mask)[:, None], m.table[:, None, :2, :4], padding="same").sum(1).mT
    ),
    "subsampled": subsampled,
}
CAUSAL = {
    "padded first": lambda m, h, mask: m.second(F.conv1d(F.pad(h.mT, (2, 0)), m.conv.weight).mT),
    "cut afterwards": lambda m, h, mask: m.second(F.conv1d(h.mT, m.conv.weight, padding=2)[..., :-2].mT),
}


@pytest.mark.parametrize("name", cases(CONVOLUTIONS, ["subsampled"]))
def test_a_convolution_runs_on_kept_positions(name):
    pair = Pair(Model(CONVOLUTIONS[name]))
    assert [run(None, side, pair) for side in SIDES] == [(1, [])] * 3


@pytest.mark.full
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def test_convolutions_under_inductor(device):
    assert run(None, "gaps", Pair(Model(subsampled).to(device), backend="inductor")) == (1, [])


@pytest.mark.parametrize("name", cases(CAUSAL, ["cut afterwards"]))
def test_a_causal_convolution_keeps_only_the_padding_before_real_positions(name):
    pair = Pair(Model(CAUSAL[name]))
    assert run(None, "right", pair) == (1, []) and kept(pair) == [26]
    assert run(None, "left", pair) == (1, []) and kept(pair) == [26, 34]
    assert run(None, "gaps", pair) == (1, [])


def kept(pair):
    """The numbers of rows in the last call."""
    return sorted({one.kept for verdict, _ in pair.last_call._runs for one in verdict.layouts.values()})


def centred(m, h):
    return h + m.conv(m.second(h).mT).mT.tanh()


def depthwise(m, h):
    return h + F.conv1d(m.second(h).mT, m.table[0, :D, None, :5], padding=2, groups=D).mT


def attended(m, h, mask):
    return h + m.merge(F.scaled_dot_product_attention(*m.heads(h), keys(mask)))


def side_by_side(m, h, mask):
    wide = F.conv1d(h.mT, m.conv.weight, padding="same", dilation=2)
    return m.second((wide + m.conv(h.mT)).mT).masked_fill(mask[..., None] == 0, -1e9).amax(1)


# With the rows of each layout under right padding. Four of the five sequences have room for a halo.
UNMASKED = {
    "two deep": (lambda m, h, mask: m.second(centred(m, centred(m, h))), [26, 30, 34]),
    "side by side": (side_by_side, [26, 30, 34]),
    "around attention": (lambda m, h, mask: centred(m, attended(m, centred(m, h), mask)), [26, 30, 34]),
    "written-out attention": (lambda m, h, mask: centred(m, h + written_out(m, h, mask)), [26, 30]),
}


@pytest.mark.parametrize("name", cases(UNMASKED, ["two deep"]))
def test_a_centred_convolution_keeps_a_halo(name):
    rest, rows = UNMASKED[name]
    pair = Pair(Model(rest))
    assert run(None, "right", pair) == (1, []) and kept(pair) == rows
    assert [run(None, side, pair) for side in SIDES[1:]] == [(1, [])] * 2


@pytest.mark.parametrize("side", cases(SIDES, ["left"]))
def test_only_a_depthwise_convolution_itself_runs_padded(side):
    assert padded_products(lambda m, h, mask: m.second(depthwise(m, depthwise(m, h))), side) == {"conv1d"}


@pytest.mark.full
def test_a_mean_over_all_positions_still_gets_them():
    share, reasons = run(lambda m, h, mask: centred(m, h).mean(1), "right")
    assert share == 0 and "mean" in reasons[0]


@pytest.mark.full
def test_halos_under_inductor():
    assert run(None, "gaps", Pair(Model(UNMASKED["around attention"][0]), backend="inductor")) == (1, [])


def with_prefix(x, prefix, dim=1):
    return torch.cat([prefix.expand(len(x), *prefix.shape), x], dim)


def class_token(m, h, mask):
    heads = m.heads(with_prefix(h, m.table[0, :1, :D]))
    return m.merge(F.scaled_dot_product_attention(*heads, keys(F.pad(mask, (1, 0), value=1))))[:, 1:]


def learnt_keys(m, h, mask):
    q, k, v = m.heads(h)
    k, v = (with_prefix(x, m.table[:, :3, :4], 2) for x in (k, v))
    return m.merge(F.scaled_dot_product_attention(q, k, v, keys(with_prefix(mask, mask.new_ones(3)))))


def two_halves(m, h, mask):
    heads = m.heads(torch.cat([h, m.second(h)], 1))
    return m.merge(F.scaled_dot_product_attention(*heads, keys(torch.cat([mask, mask], 1))))[:, 11:]


@pytest.mark.parametrize(
    "rest", [learnt_keys, *(pytest.param(x, marks=pytest.mark.full) for x in (class_token, two_halves))]
)
def test_positions_that_are_joined(rest):
    pair = Pair(Model(rest))
    assert [run(None, side, pair) for side in SIDES] == [(1, [])] * 3


@pytest.mark.full
@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig", "PromptEncoderConfig"])
@pytest.mark.parametrize(
    "family, head, task",
    [("llama", "ForCausalLM", "CAUSAL_LM"), ("bert", "ForSequenceClassification", "SEQ_CLS")],
)
def test_learnt_prompts(method, family, head, task):
    peft = pytest.importorskip("peft")
    config = getattr(peft, method)(task_type=task, num_virtual_tokens=3)
    pair = Pair(peft.get_peft_model(zoo.build(family, head), config).eval())
    for side in SIDES:
        assert pair.check((), zoo.batch(side, head), lambda out: out.loss) == (1, [])
