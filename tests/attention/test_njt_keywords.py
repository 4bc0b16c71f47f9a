"""``attn_mask`` in ``F.scaled_dot_product_attention`` on NJTs, and ``inductor_nt.attention``."""

import pytest
import torch
import torch.nn.functional as F
from torch.nested import nested_tensor_from_jagged
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from inductor_nt import attention

from .oracle import Layout, assert_same, loop
from .test_njt import maybe_compiled

QUERIES, KEYS = Layout([3, 7, 0, 2]), Layout([5, 7, 1, 1], before=1, gap=2)
pytestmark = pytest.mark.parametrize("backend", [None, "aot_eager"])


def heads_first(values, layout):
    x = nested_tensor_from_jagged(values, *layout.tensors(values.device))
    for dim in range(1, x.dim() - 2):
        x = x.transpose(dim, dim + 1)
    return x


def rows_first(x, dim=-2):
    return x.values().movedim(dim, 0)


@pytest.mark.parametrize(
    "heads, shape",
    [((2,), (7, 8)), ((2,), (4, 1, 1, 7)), ((), (4, 7, 7)), ((2, 3), (3, 7, 7)), ((2, 3), (4, 1, 1, 7, 7))],
    ids=str,
)
def test_masks_broadcast(device, backend, heads, shape):
    q, k = QUERIES.values(*heads, 8, device=device), KEYS.values(*heads, 8, device=device)
    mask = torch.randn(shape, device=device, requires_grad=True)
    function = maybe_compiled(lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask), backend)
    got = rows_first(function(heads_first(q, QUERIES), heads_first(k, KEYS), mask))
    flat = [x.reshape(len(x), -1, 8) for x in (q, k, k)]
    whole = mask.expand(4, *heads, 7, shape[-1]).reshape(4, -1, 7, shape[-1])
    assert_same(got, loop(*flat, QUERIES, KEYS, attn_mask=whole).view(got.shape), [q, k, mask])


@pytest.mark.parametrize("make, align", [(causal_lower_right, "end"), (causal_upper_left, "start")])
def test_causal_biases_align_each_sequence(device, backend, make, align):
    """The bias is square, which in dense attention makes the two the same."""
    q, k, bias = QUERIES.values(2, 8, device=device), KEYS.values(2, 8, device=device), make(7, 7)
    function = maybe_compiled(lambda q, k: F.scaled_dot_product_attention(q, k, k, attn_mask=bias), backend)
    got = rows_first(function(heads_first(q, QUERIES), heads_first(k, KEYS)))
    assert_same(got, loop(q, k, k, QUERIES, KEYS, is_causal=True, align=align), [q, k])


def keywords(table):
    return {
        "score_mod": lambda score, b, h, i, j: score + table[h, j - i],
        "mask_mod": lambda b, h, i, j: i + j != b,
        "window": (3, 1),
        "align": "end",
        "return_lse": True,
    }


def test_every_keyword(device, backend):
    q, k = QUERIES.values(4, 8, device=device), KEYS.values(2, 8, device=device)
    table, mask = torch.randn(4, 7, device=device, requires_grad=True), torch.rand(7, 7, device=device) > 0.2

    def function(q, k):
        out, lse = attention(q, k, k, mask, enable_gqa=True, **keywords(table))
        return out.transpose(1, 2).values(), lse.transpose(1, 2).values()

    got = maybe_compiled(function, backend)(heads_first(q, QUERIES), heads_first(k, KEYS))
    assert_same(got, loop(q, k, k, QUERIES, KEYS, attn_mask=mask, **keywords(table.cpu())), [q, k, table])


def test_dense_queries(device, backend):
    queries = Layout([3] * 4)
    q, k = queries.values(4, 8, device=device), KEYS.values(4, 8, device=device)
    table = torch.randn(4, 7, device=device, requires_grad=True)
    function = maybe_compiled(lambda q, k: attention(q, k, k, **keywords(table)), backend)
    results = function(q.unflatten(0, (4, 3)).transpose(1, 2), heads_first(k, KEYS))
    got = [x.transpose(1, 2).flatten(0, 1) for x in results]
    assert_same(got, loop(q, k, k, queries, KEYS, **keywords(table.cpu())), [q, k, table])
