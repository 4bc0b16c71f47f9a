"""Small models, one for each way of reading across positions."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .oracle import Pair, cases, make_mask

D = 8


class Model(nn.Module):
    """A linear layer, then `rest(self, hidden, mask)`."""

    def __init__(self, rest):
        super().__init__()
        self.rest = rest
        self.first, self.second, self.qkv, self.score = (nn.Linear(D, n) for n in (D, D, 3 * D, 1))
        self.conv, self.norm = nn.Conv1d(D, D, 3, padding=1), nn.BatchNorm1d(D)
        self.table = nn.Parameter(torch.randn(2, 16, 16))

    def forward(self, x, attention_mask):
        return self.rest(self, self.first(x).tanh(), attention_mask)

    def heads(self, h):
        return self.qkv(h).unflatten(-1, (3, 2, D // 2)).permute(2, 0, 3, 1, 4).unbind()

    def merge(self, h):
        return self.second(h.transpose(1, 2).flatten(2))


def run(rest, side, pair=None, **shape):
    pair = pair or Pair(Model(rest))
    mask = make_mask(side, **shape).to(next(pair.padded.parameters()).device)
    x = torch.randn(*mask.shape, D, requires_grad=True, device=mask.device)
    return pair.check((x, mask), {}, lambda y: y[mask.bool()] if y.shape == x.shape else y)


def keys(mask):
    return mask.bool()[:, None, None]


def additive(mask, low=-1e4):
    return (1.0 - mask[:, None, None].float()) * low


def written_out(m, h, mask):
    q, k, v = m.heads(h)
    scores = (q @ k.transpose(-1, -2) / math.sqrt(D)).masked_fill(~keys(mask), -math.inf)
    return m.merge(scores.softmax(-1) @ v)


def by_einsum(m, h, mask):
    q, k, v = m.heads(h)
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k) * 0.3 + additive(mask)
    return m.merge(torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v))


def by_bmm(m, h, mask):
    q, k, v = (x.flatten(0, 1) for x in m.heads(h))
    scores = torch.bmm(q, k.mT).unflatten(0, (-1, 2))
    scores += additive(mask)
    return m.merge(torch.bmm(scores.flatten(0, 1).softmax(-1), v).unflatten(0, (-1, 2)))


def learnt_bias(m, h, mask):
    bias = m.table[:, : h.shape[1], : h.shape[1]] + additive(mask)
    return m.merge(F.scaled_dot_product_attention(*m.heads(h), bias))


def window(m, h, mask):
    at = torch.arange(h.shape[1], device=h.device)
    return m.merge(F.scaled_dot_product_attention(*m.heads(h), keys(mask) & ((at - at[:, None]).abs() < 3)))


def capped(m, h, mask):
    q, k, v = m.heads(h)
    return m.merge((torch.tanh(q @ k.mT / 0.5) * 3 + additive(mask)).softmax(-1) @ v)


def with_sinks(m, h, mask):
    q, k, v = m.heads(h)
    scores = torch.cat([q @ k.mT + additive(mask), m.table[:, :1, :1].expand(*q.shape[:-1], 1)], -1)
    return m.merge((scores - scores.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ v)


def relative_positions(m, h, mask):
    q, k, v = m.heads(h)
    at = torch.arange(h.shape[1])
    bias = torch.einsum("bhqd,qkd->bhqk", q, m.table[0, :, :4][(at - at[:, None]).clamp(-3, 3)])
    return m.merge(((q @ k.mT + bias) / 2 + additive(mask)).softmax(-1) @ v)


def bias_from_keys(m, h, mask):
    return m.merge(F.scaled_dot_product_attention(*m.heads(h), m.score(h).mT[:, None] + additive(mask)))


def top_keys(m, h, mask, hides_padding=True):
    scores = m.second(h).mT[:, :2]
    scores = scores.masked_fill(mask[:, None] == 0, -math.inf) if hides_padding else m.table[None, 0, :2, :11]
    chosen = torch.zeros(len(h), 2, h.shape[1], dtype=torch.bool)
    chosen = chosen.scatter(-1, scores.expand(chosen.shape).topk(2).indices, True)
    return m.merge(F.scaled_dot_product_attention(*m.heads(h), chosen[:, :, None]))


def learnt_queries(m, h, mask):
    _, k, v = m.heads(h)
    return F.scaled_dot_product_attention(
        m.table[None, :, :3, :4].expand(len(h), -1, -1, -1), k, v, keys(mask)
    )


def weighted_pool(m, h, mask):
    weights = m.score(h).squeeze(-1).masked_fill(mask == 0, -1e9).softmax(1)
    return (weights[..., None] * h).sum(1)


def last_token(m, h, mask):
    return m.second(h[torch.arange(len(h)), (mask * torch.arange(mask.shape[1])).argmax(1)])


def in_place(m, h, mask):
    g = m.second(h)
    g += h
    return F.relu(g.mul_(mask[..., None]), inplace=True)


def assembled(m, h, mask):
    q, k, v = m.heads(h)
    joined = k.new_empty(k.shape)
    joined[..., :1].copy_(k[:, :1, :, -1:])
    joined[:, :, :, 1:] = k[..., :-1].double()
    return m.merge(F.scaled_dot_product_attention(q, joined, v, keys(mask)))


def updated_in_part(m, h, mask):
    g = m.second(h)
    g[..., ::2] += h[..., 1::2]
    g[..., 1] = 3
    g[..., 2:6][..., 1:3].zero_()
    g[..., 6:] = m.table[0, 0, :2]
    return m.second(g)


def powers_in_place(m, h, mask):
    return m.second(m.second(h).pow_(2) + h.sigmoid().clone().pow_(h) + (h * 2).mT.transpose_(1, 2))


def token_loss(m, h, mask, **options):
    return F.cross_entropy(
        h.flatten(0, 1), mask.cumsum(1).remainder(D).where(mask == 1, -100).flatten(), **options
    )


def without_gradients(m, h, mask):
    with torch.no_grad():
        gate = m.second(F.dropout(h.float().contiguous(), training=False)).sigmoid() + h.flatten(
            0, 1
        ).view_as(h)
        bias = m.table[:, : h.shape[1], : h.shape[1]] + additive(mask)
    return m.merge(F.scaled_dot_product_attention(*m.heads(h * gate), bias))


def several_results_without_gradients(m, h, mask):
    with torch.no_grad():
        largest, _ = h.max(-1, keepdim=True)
        gate = largest.expand(-1, -1, h.shape[2] // 2 * 2) / (h.shape[1] + 1)
        mixed = F.scaled_dot_product_attention(*m.heads(h), keys(mask))
    return m.second(h * gate) + m.merge(mixed)


def bool_as_a_bias(m, h, mask):
    q, k, v = m.heads(h)
    return m.merge((q @ k.mT + keys(mask)).softmax(-1) @ v)


FREE_OF_PADDING = {
    "a halo": lambda m, h, mask: m.conv(h.mT).mT,
    "mask unused": lambda m, h, mask: m.second(h),
    "sdpa": lambda m, h, mask: m.merge(F.scaled_dot_product_attention(*m.heads(h), keys(mask))),
    "written out": written_out,
    "written out, on masked rows": lambda m, h, mask: written_out(m, h * mask[..., None], mask),
    "einsum": by_einsum,
    "bmm": by_bmm,
    "learnt bias": learnt_bias,
    "window": window,
    "soft cap": capped,
    "learnt queries": learnt_queries,
    "sinks": with_sinks,
    "a bias from the keys": bias_from_keys,
    "top keys": top_keys,
    "mean": lambda m, h, mask: (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "max": lambda m, h, mask: h.masked_fill(mask[..., None] == 0, -math.inf).max(1).values,
    "weighted pool": weighted_pool,
    "last token": last_token,
    "pooled and broadcast": lambda m, h, mask: m.second(h - (h * mask[..., None]).sum(1, keepdim=True)),
    "log, then the mask": lambda m, h, mask: ((h[:, 1:] ** 2).log() * mask[:, 1:, None]).sum(),
    "in place": in_place,
    "powers in place": powers_in_place,
    "assembled by assignment": assembled,
    "updated in part": updated_in_part,
    "token loss": lambda m, h, mask: token_loss(m, h, mask, label_smoothing=0.1),
    "token losses, summed": lambda m, h, mask: token_loss(m, h, mask, reduction="none").sum(),
    "no_grad inside": without_gradients,
    "a tuple and attention under no_grad": several_results_without_gradients,
}


@pytest.mark.parametrize(
    "name",
    cases(
        FREE_OF_PADDING,
        (
            "written out",
            "learnt bias",
            "soft cap",
            "sinks",
            "top keys",
            "weighted pool",
            "last token",
            "powers in place",
            "assembled by assignment",
            "updated in part",
            "token loss",
            "no_grad inside",
            "a tuple and attention under no_grad",
        ),
    ),
)
def test_free_of_padding(name):
    pair = Pair(Model(FREE_OF_PADDING[name]))
    for side in ("right", "left", "gaps"):
        assert run(None, side, pair) == (1, [])


def slice_assignment(m, h, mask):
    g = m.second(h)
    view = g[:, :, :2]
    g[:, 1:, 0] += h[:, :-1, 1]
    return g * view.sum(-1, keepdim=True) * mask[..., None]


def shift_by_assignment(m, h, mask):
    g = m.second(h)
    g[:, 2:] = h[:, :-2] + h[:, 2:].flip(1)
    return g


LEAKS = {
    "mean": (lambda m, h, mask: h.mean(1), "mean"),
    "centring": (lambda m, h, mask: m.second(h - h.mean(1, keepdim=True)), "mean"),
    "max after a product": (lambda m, h, mask: (h + (mask[..., None] - 1)).amax(1), "amax"),
    "convolution": (
        lambda m, h, mask: F.conv_transpose1d(h.mT, m.conv.weight, padding=1).mT,
        "conv_transpose1d",
    ),
    "batch norm": (lambda m, h, mask: m.norm(h.flatten(0, 1)).view_as(h), "batch_norm"),
    "cumsum from both ends": (lambda m, h, mask: h.cumsum(1) + h.flip(1).cumsum(1).flip(1), "padded"),
    "shift": (lambda m, h, mask: m.second(h + h.roll(2, 1)), "roll"),
    "across the batch": (lambda m, h, mask: h * h.flip(0), "flip"),
    "last column": (lambda m, h, mask: h[:, -1] + h[:, 3], "select"),
    "no mask in attention": (
        lambda m, h, mask: m.merge(F.scaled_dot_product_attention(*m.heads(h))),
        "attention",
    ),
    "a weak mask": (
        lambda m, h, mask: m.merge(F.scaled_dot_product_attention(*m.heads(h), additive(mask, -3.0))),
        "attention",
    ),
    "top keys among padding": (lambda m, h, mask: top_keys(m, h, mask, False), "attention"),
    "a bias from padding": (
        lambda m, h, mask: m.merge(
            F.scaled_dot_product_attention(*m.heads(h), m.score(h).flip(1).mT[:, None] + additive(mask))
        ),
        "attention",
    ),
    "a bool added to the scores": (bool_as_a_bias, "attention"),
    "labels on padding": (lambda m, h, mask: F.cross_entropy(h.mT, mask), "label"),
    "slice assignment": (slice_assignment, "read across"),
    "a shift by assignment": (shift_by_assignment, "padded"),
}


@pytest.mark.full
@pytest.mark.parametrize("rest", [assembled, updated_in_part, with_sinks, top_keys])
def test_under_inductor(rest):
    assert run(None, "gaps", Pair(Model(rest), backend="inductor")) == (1, [])


@pytest.mark.parametrize(
    "name",
    cases(
        LEAKS,
        (
            "mean",
            "convolution",
            "batch norm",
            "shift",
            "a weak mask",
            "top keys among padding",
            "labels on padding",
        ),
    ),
)
def test_padding_that_reaches_a_result_stays(name):
    rest, cause = LEAKS[name]
    pair = Pair(Model(rest))
    for side in ("right", "left"):
        outcome = run(None, side, pair)
        assert outcome.share < 1
        assert cause in outcome.reasons[0]
    torch.testing.assert_close(pair.ours.state_dict(), pair.padded.state_dict())


@pytest.mark.full
def test_attention_runs_packed_beside_an_einsum_of_relative_positions():
    pair = Pair(Model(relative_positions))
    for side in ("right", "left", "gaps"):
        assert run(None, side, pair).reasons == ["no rule leads to a packed form of einsum"]


def test_only_what_comes_before_a_leak_stays_padded():
    outcome = run(lambda m, h, mask: written_out(m, h - h.mean(1, keepdim=True), mask), "right")
    assert 0.5 < outcome.share < 1
    assert "mean" in outcome.reasons[0]


def test_a_convolution_of_masked_rows_needs_no_padded_row_before_it():
    outcome = run(lambda m, h, mask: m.conv((h * mask[..., None]).mT).mT, "gaps")
    assert outcome == (1, [])


def test_a_call_that_fails_a_check_does_not_slow_the_next():
    pair = Pair(
        Model(lambda m, h, mask: m.merge(F.scaled_dot_product_attention(*m.heads(h), is_causal=True)))
    )
    assert [run(None, side, pair).share == 1 for side in ("right", "left", "right")] == [True, False, True]


@pytest.mark.full
@pytest.mark.parametrize(
    "shape",
    [
        {"lengths": (0, 5, 0, 2)},
        {"lengths": (3,), "width": 7},
        {"lengths": (4, 4, 4)},
        {"lengths": (0, 1), "width": 3},
        {"lengths": (0, 0), "width": 3},
        {"lengths": (1, 1)},
        {"lengths": (2, 3, 1)},
    ],
    ids=str,
)
def test_odd_batches(shape):
    run(FREE_OF_PADDING["sdpa"], "right", **shape)


def test_an_empty_row_under_an_additive_mask_reads_all_its_padding():
    def pooled(m, h, mask):
        return by_einsum(m, h, mask)[:, 0]

    assert run(pooled, "right", lengths=(3, 0, 5, 2)).share == 0
    assert run(pooled, "left") == (1, [])


def test_two_streams_of_equal_length_do_not_share_a_mask():
    def cross(m, h, mask, other):
        q = m.heads(other + m.table[0, :11, :D])[0]
        _, k, v = m.heads(h + m.table[0, :11, :D])
        return m.merge(F.scaled_dot_product_attention(q, k, v, keys(mask)))

    class Cross(Model):
        def forward(self, other, x, attention_mask):
            return cross(self, self.first(x), attention_mask, other)

    args = torch.randn(5, 11, D), torch.randn(5, 11, D), make_mask("right")
    assert Pair(Cross(None), dynamic=False).check(args, {}, lambda y: y).reasons == []


@pytest.mark.parametrize("batch_first", cases([True, False], [False]))
@pytest.mark.parametrize("training", cases([True, False], [False]))
def test_transformer_encoder(batch_first, training):
    layer = nn.TransformerEncoderLayer(D, 2, 16, 0.0, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=batch_first).train(training)
    pair = Pair(model, lambda src_key_padding_mask: ~src_key_padding_mask)
    for side, lengths in (("left", (1, 4, 2, 3)), ("right", (3, 6, 2))):
        mask = make_mask(side, lengths).bool()
        keep = mask if batch_first else mask.T
        with torch.set_grad_enabled(training):
            inputs = (torch.randn(*keep.shape, D),), {"src_key_padding_mask": ~mask}
            assert pair.check(*inputs, lambda y, keep=keep: y[keep]) == (1, [])
