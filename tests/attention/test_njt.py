"""``F.scaled_dot_product_attention`` on NJTs, against dense attention on each sequence in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F
from harness import DeviceAssertion, Target
from torch.nested import nested_tensor_from_jagged
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import inductor_nt
from inductor_nt._primitives.attention import dropout
from inductor_nt._primitives.attention.mods.tracing import trace

from .oracle import Layout, assert_same, loop

sdpa = F.scaled_dot_product_attention


class Batch:
    """An NJT of shape (B, ..., j, D) on a leaf of shape (N, ..., D)."""

    def __init__(self, layout, *shape, device="cpu", like=None, hint=None, dtype=torch.float32):
        self.leaf = layout.values(*shape, device=device, dtype=dtype)
        self.slices = layout.slices
        self.tensors = layout.tensors(device) if like is None else like.tensors
        self.input = nested_tensor_from_jagged(self.leaf, *self.tensors, max_seqlen=hint)

    def sequence(self, b):
        return self.leaf[self.slices[b]].cpu().double().movedim(0, -2)


class Dense:
    def __init__(self, *shape, device):
        self.input = self.leaf = torch.randn(shape, device=device, requires_grad=True)

    def sequence(self, b):
        return self.leaf[b % len(self.leaf)].cpu().double()


def attend(query, key, value, **options):
    def ragged_last_but_one(x):
        for dim in range(1, x.dim() - 2) if x.is_nested else ():
            x = x.transpose(dim, dim + 1)
        return x

    return sdpa(*map(ragged_last_but_one, (query, key, value)), **options)


def check(function, query, key, value, **options):
    out = function(query.input, key.input, value.input, **options)
    if out.is_nested:
        assert out.shape[-2] == query.input.shape[1]
        got = [out.values()[..., rows, :] for rows in query.slices]
    else:
        got = out.unbind()
    want = [sdpa(*(x.sequence(b) for x in (query, key, value)), **options) for b in range(len(got))]
    got, want = (torch.cat([x.flatten() for x in results]) for results in (got, want))
    assert_same(got, want, [x.leaf for x in (query, key, value)])


def self_attention(layout, shapes=((2, 8),) * 3, **options):
    query = Batch(layout, *shapes[0], **options)
    return query, *(Batch(layout, *shape, like=query, **options) for shape in shapes[1:])


def cross_attention(queries, keys, heads=2, **options):
    key = Batch(keys, 2, 8, **options)
    return Batch(queries, heads, 8, **options), key, Batch(keys, 2, 4, like=key, **options)


SOME = Layout([3, 7, 0, 2, 3])
HOLES = Layout([4, 1, 2, 9, 5], before=1, gap=2, after=1)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("layout", [SOME, HOLES], ids=["packed", "holes"])
@pytest.mark.parametrize(
    "shapes, enable_gqa",
    [
        ([(8,), (8,), (3,)], False),
        ([(2, 8)] * 3, False),
        ([(3, 2, 8)] * 3, False),
        ([(4, 8), (1, 8), (1, 8)], False),
        ([(1, 8), (4, 8), (1, 8)], False),
        ([(6, 8), (2, 8), (2, 8)], True),
        ([(6, 8), (2, 8), (3, 8)], True),
        ([(3, 4, 8), (1, 2, 8), (3, 2, 5)], True),
    ],
    ids=str,
)
def test_head_dims(device, layout, shapes, enable_gqa, is_causal):
    check(attend, *self_attention(layout, shapes, device=device), is_causal=is_causal, enable_gqa=enable_gqa)


@pytest.mark.parametrize("is_causal", [False, True])
def test_cross_attention(device, is_causal):
    check(attend, *cross_attention(SOME, HOLES, device=device), is_causal=is_causal, scale=0.9)


def test_values_laid_out_unlike_the_keys(device):
    value = Batch(Layout(HOLES.sizes), 2, 8, device=device)
    check(attend, Batch(SOME, 2, 8, device=device), Batch(HOLES, 2, 8, device=device), value)


@pytest.mark.parametrize("batch", [1, 5])
def test_one_side_dense(device, batch):
    dense = [Dense(batch, 2, 4, 8, device=device) for _ in range(3)]
    query, key, value = self_attention(HOLES, device=device)
    check(attend, dense[0], key, value)
    check(attend, query, *dense[1:], is_causal=True)


@pytest.mark.parametrize("hint", [None, 0, 1, 5, 1000])
def test_max_seqlen_is_only_a_hint(device, hint):
    check(attend, *self_attention(SOME, device=device, hint=hint), is_causal=True)


def test_a_ragged_batch_dim_is_left_to_stock(device):
    x = Batch(SOME, 2, 5, 8, device=device)
    assert_close(sdpa(x.input, x.input, x.input).values(), sdpa(x.leaf, x.leaf, x.leaf))


def test_compiles_once_for_all_batches(target):
    compiled = target.compile(attend, dynamic=True)
    # Sizes that are equal by chance would share a symbol.
    for queries, keys in [([3, 7, 9] * 3, [9, 1, 14] * 3), ([40, 0, 9, 1, 3], [2, 8, 30, 1, 11])]:
        inputs = cross_attention(Layout(queries), Layout(keys), heads=6, device=target.device)
        check(compiled, *inputs, is_causal=True, enable_gqa=True, scale=0.3)
    assert len(target.sources) == 2
    assert target.fallbacks() == target.host_syncs() == []


@pytest.mark.targets("cuda")
@pytest.mark.parametrize("dtype, dropout_p", [(torch.float32, 0.0), (torch.bfloat16, 0.25)], ids=str)
def test_kernels_join_the_graph_when_heads_are_static(dtype, dropout_p, target, monkeypatch):
    """Queries, keys and values are strided views, and the gradient of the result has a producer."""
    seed = torch.tensor([5, 9], dtype=torch.int32, device=target.device)
    monkeypatch.setattr(dropout, "new_seed", lambda device: seed)

    def function(x, y, offsets, key_offsets, key_lengths):
        layout = {"key_offsets": key_offsets, "key_lengths": key_lengths}
        options = {"is_causal": True, "dropout_p": dropout_p}
        return -inductor_nt.ops.attention(x[:, 1:], y[..., :16], y[..., 16:], offsets, **layout, **options)

    def kept(rows, count):
        positions = torch.arange(rows.start, rows.stop)[None]
        return dropout.weights(seed.cpu(), dropout_p, positions, 4, count, torch.float64)[0]

    compiled = target.compile(function)
    for sizes, key_sizes in [([3, 0, 40], [9, 4, 21]), ([2, 7, 1, 5], [0, 33, 2, 3])]:
        queries, keys = Layout(sizes, before=1, after=2), Layout(key_sizes, gap=1)
        x, y = (
            queries.values(5, 16, dtype=dtype, device=target.device),
            keys.values(2, 24, dtype=dtype, device=target.device),
        )
        inputs = x, y, queries.tensors(target.device)[0], *keys.tensors(target.device)
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        want = -loop(x[:, 1:], y[..., :16], y[..., 16:], queries, keys, is_causal=True, kept=kept)
        assert_same(compiled(*inputs), want, [x, y])
    assert len(target.sources) == 2
    assert target.fallbacks() == target.host_syncs() == []


@pytest.mark.targets("cuda")
def test_kernels_in_the_graph_check_the_offsets(target):
    x = torch.randn(9, 1, 16)
    compiled = Target(target.name, emulated=True).compile(
        lambda x, offsets: inductor_nt.ops.attention(x, x, x, offsets)
    )
    with pytest.raises(DeviceAssertion, match="offsets"):
        compiled(x, torch.tensor([0, 7, 3, 10**9]))


def test_plain_tensors_compile(device):
    def function(x, offsets, lengths):
        return inductor_nt.ops.attention(x, x, x, offsets, lengths=lengths, max_seqlen=9, is_causal=True)

    x = HOLES.values(2, 8, device=device)
    got = maybe_compiled(function, "aot_eager")(x, *HOLES.tensors(device))
    assert_same(got, loop(x, x, x, HOLES, HOLES, is_causal=True), [x])


def test_compiled_with_holes_and_dense_queries(device):
    query, key, value = self_attention(HOLES, device=device, hint=9)
    check(maybe_compiled(attend, "aot_eager"), Dense(1, 2, 4, 8, device=device), key, value)

    def values(*inputs):
        return attend(*inputs, is_causal=True).transpose(1, 2).values()

    got = maybe_compiled(values, "aot_eager")(query.input, key.input, value.input)
    leaves = [query.leaf, key.leaf, value.leaf]
    assert_same(got, loop(*leaves, HOLES, HOLES, is_causal=True), leaves)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    "split, merge",
    [
        (lambda x: x.unflatten(-1, (2, -1)), lambda x: x.flatten(-2)),
        (lambda x: x.view(x.shape[0], -1, 2, 8), lambda x: x.reshape((*x.shape[:2], -1))),
    ],
    ids=["flatten", "view"],
)
def test_splitting_heads_keeps_the_holes(backend, split, merge):
    def function(x):
        heads = split(x)
        return (x + merge(attend(heads, heads, heads).transpose(1, 2))).values()

    x = Batch(HOLES, 16)
    heads = x.leaf.unflatten(1, (2, 8))
    want = x.leaf + loop(heads, heads, heads, HOLES, HOLES).flatten(1)
    got = maybe_compiled(function, backend)(x.input)
    assert_same(*(torch.cat([result[rows] for rows in HOLES.slices]) for result in (got, want)), [x.leaf])


def maybe_compiled(function, backend):
    torch._dynamo.reset()
    return function if backend is None else torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_autocast(device, backend):
    def function(query, key, value):
        with torch.autocast(device.type, torch.bfloat16):
            out = attend(query, key.half(), value)
        assert out.dtype == torch.bfloat16
        return out

    check(maybe_compiled(function, backend), *self_attention(SOME, device=device))


def test_inference_mode(device):
    query, key, value = (x.input for x in self_attention(SOME, device=device))
    want = attend(query, key, value).values()
    with torch.inference_mode():
        assert_close(attend(query * 1, key * 1, value * 1).values(), want)


@pytest.mark.parametrize("backend", [None, "inductor"])
@pytest.mark.parametrize("recompute", [False, True])
def test_backward_drops_what_forward_dropped(device, backend, recompute):
    """With the identity as values the output is the dropped weights, and so is the gradient of the values."""

    def function(x, identity):
        call = functools.partial(checkpoint, attend, use_reentrant=False) if recompute else attend
        return call(x, x, identity, dropout_p=0.5).values(), call(x, x, identity, dropout_p=0.5).values()

    x = Batch(Layout([16]), 8, device=device)
    identity = torch.eye(16, device=device, requires_grad=True)
    run = functools.partial(
        maybe_compiled(function, backend), x.input, nested_tensor_from_jagged(identity, x.tensors[0])
    )
    weights, second = run()
    (weights * identity.detach()).sum().backward()
    assert_close(identity.grad, weights.T)
    kept = weights != 0
    assert_close(weights, 2 * kept * (x.leaf @ x.leaf.T / 8**0.5).softmax(-1))
    assert not torch.equal(kept, second != 0)
    assert not torch.equal(kept, run()[0] != 0)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_is_unbiased_and_uncorrelated(device, p):
    sequences, length, heads = 8, 128, 4
    zeros = torch.zeros(sequences * length, heads, 8, device=device)
    identity = torch.eye(length, device=device).repeat(sequences, 1)[:, None].expand(-1, heads, -1)
    offsets = torch.arange(sequences + 1, device=device) * length
    draws = [inductor_nt.ops.attention(zeros, zeros, identity, offsets, dropout_p=p) for _ in range(2)]
    kept = torch.stack(draws).unflatten(1, (sequences, length)) != 0
    noise = (kept.float() - (1 - p)) / (p * (1 - p)) ** 0.5
    five_sigma = 5 * (2 / noise.numel()) ** 0.5
    assert noise.mean().abs() < five_sigma
    for dim in range(noise.dim()):
        for shift in {1, noise.shape[dim] // 2}:
            assert (noise * noise.roll(shift, dim)).mean().abs() < five_sigma


def test_second_derivative_raises(device):
    x = Batch(SOME, 2, 8, device=device)
    out = inductor_nt.ops.attention(x.leaf, x.leaf, x.leaf, x.tensors[0])
    (grad,) = torch.autograd.grad(out.square().sum(), x.leaf, create_graph=True)
    with pytest.raises(RuntimeError, match="has no second derivative"):
        grad.sum().backward()


def test_flops_are_those_of_each_sequence():
    query, key, value = cross_attention(Layout([3, 5]), Layout([7, 2]))
    with FlopCounterMode(display=False) as counter:
        inductor_nt.ops.attention(
            query.leaf, key.leaf, value.leaf, query.tensors[0], key_offsets=key.tensors[0]
        ).sum().backward()
    scores = 2 * (3 * 7 + 5 * 2)
    assert counter.get_total_flops() == 2 * scores * (4 * 8 + 3 * 4)


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_operator_registration(dropout_p):
    query, key, value = cross_attention(SOME, Layout(HOLES.sizes))
    layout = *query.tensors, *key.tensors, torch.tensor([1, 2], dtype=torch.int32), None, None
    arguments = query.leaf, key.leaf, value.leaf, *layout, True, None, dropout_p
    torch.library.opcheck(torch.ops.inductor_nt.attention.default, arguments)
    mask = torch.randn(1, 2, 9, 9, requires_grad=True)
    mods = trace(lambda score, *_: score.tanh(), None, mask, mask.device, mask.dtype)
    arguments = (
        *arguments[:8],
        mods.captured,
        mods.sizes,
        mods.program,
        None,
        None,
        3,
        1,
        True,
        True,
        None,
        dropout_p,
    )
    torch.library.opcheck(torch.ops.inductor_nt.programmable_attention.default, arguments)


def test_the_released_operators():
    """Their lse is 0 for a query with no keys."""
    query, key, value = cross_attention(Layout([3, 2]), Layout([4, 0]))
    leaves = query.leaf, key.leaf, value.leaf
    arguments = *leaves, *query.tensors, *key.tensors, None, None, None, True, 0.3, 0.0
    out, lse = torch.ops.inductor_nt.attention(*arguments)
    want, want_lse = loop(*leaves, Layout([3, 2]), Layout([4, 0]), 0.3, is_causal=True, return_lse=True)
    assert not lse.requires_grad
    assert_close([out, lse], [want.float(), want_lse.float().nan_to_num(neginf=0).T])
    grads = torch.ops.inductor_nt.attention_backward(out, out, lse, *arguments)
    assert_close(grads, torch.autograd.grad(want, leaves, want))


def test_bad_input():
    x, narrow, three = (Batch(SOME, *shape).input for shape in [(2, 8), (2, 4), (3, 8)])
    fewer, flat = Batch(Layout([3, 2]), 2, 8).input, Batch(SOME, 8).input
    for inputs, options, error, message in [
        ((x, x, x), {"attn_mask": torch.ones(1, 1, 1, 7, 7)}, ValueError, "attn_mask that broadcasts"),
        ((x, narrow, narrow), {}, ValueError, "query and key of the same width"),
        ((x, three, three), {}, ValueError, "equal numbers of heads"),
        ((three, x, x), {"enable_gqa": True}, ValueError, "divide the number of query heads"),
        ((x, fewer, fewer), {}, ValueError, "5 sequences of queries but 2 sequences of keys"),
        ((x, flat, flat), {}, ValueError, "same number of dims"),
        ((x, x, torch.ones(5, 2, 7, 8)), {}, ValueError, "both jagged or both dense"),
        ((torch.ones(3, 2, 7, 8), x, x), {}, ValueError, "5 jagged sequences, but a dense batch of 3"),
        ((x, x.double(), x), {}, TypeError, "of one dtype"),
        ((x.long(),) * 3, {}, TypeError, "float16, bfloat16"),
        ((x, x, x), {"dropout_p": 1.5}, ValueError, "dropout_p between 0 and 1"),
    ]:
        with pytest.raises(error, match=message):
            attend(*inputs, **options)


def test_bad_plain_input():
    x, offsets = torch.ones(4, 2, 8), torch.tensor([0, 4])
    for inputs, options, error, message in [
        ((x[0], x[0], x[0], offsets), {}, ValueError, r"\(rows, heads, width\)"),
        ((x, x[:3], x[:3], offsets), {}, ValueError, "unless key_offsets is given"),
        ((x, x, x[:3], offsets), {}, ValueError, "as many keys as values"),
        ((x, x, x, offsets), {"key_lengths": offsets[1:]}, ValueError, "key_offsets along with key_lengths"),
        ((x, x, x, offsets.float()), {}, TypeError, "offsets of dtype int32 or int64"),
        ((x[:0], x[:0], x[:0], offsets), {}, RuntimeError, "pass the end of the values"),
    ]:
        with pytest.raises(error, match=message):
            inductor_nt.ops.attention(*inputs, **options)
