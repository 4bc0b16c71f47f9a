"""Attention on one dense batch of shape (sequences, heads, length, width).

PyTorch's CPU flash kernel does the work where it can. The rest is matrix products over a bounded block of
scores at a time.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._layout.dtypes import accumulator
from . import dropout
from .problem import Gradients, Problem

aten = torch.ops.aten

_SCORES_PER_BLOCK = 1 << 19


def forward(
    problem: Problem, starts: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    """`starts` holds the first query row of each sequence, on which dropout depends."""
    if _flash_applies(problem, query, value):
        return aten._scaled_dot_product_flash_attention_for_cpu.default(
            query, key, value, 0.0, problem.causal, scale=problem.scale
        )
    out = query.new_empty((*query.shape[:3], value.shape[3]))
    query, key, value = _widen(query, key, value)
    lse = query.new_empty(query.shape[:3])
    for queries, keys in _blocks(problem, query, key):
        scores = _scores(problem, query, key, queries, keys)
        lse[queries] = scores.logsumexp(-1)
        weights = scores.sub_(lse[queries][..., None]).exp_()
        if problem.seed is not None:
            weights *= _kept(problem, starts, queries, weights)
        out[queries] = weights @ value[keys]
    return out, lse


def backward(
    problem: Problem,
    starts: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
) -> Gradients:
    if _flash_applies(problem, query, value):
        return aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            grad_out, query, key, value, out, lse, 0.0, problem.causal, scale=problem.scale
        )
    dtype, key_heads = query.dtype, key.shape[1]
    query, key, value = _widen(query, key, value)
    grad_out = grad_out.to(query.dtype)
    delta = (grad_out * out).sum(-1, keepdim=True)
    grad_query, grad_key, grad_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
    for queries, keys in _blocks(problem, query, key):
        weights = used = _scores(problem, query, key, queries, keys).sub_(lse[queries][..., None]).exp_()
        grad_weights = grad_out[queries] @ value[keys].mT
        if problem.seed is not None:
            kept = _kept(problem, starts, queries, weights)
            grad_weights *= kept
            used = kept.mul_(weights)
        grad_scores = grad_weights.sub_(delta[queries]).mul_(weights).mul_(problem.scale)
        grad_query[queries] = grad_scores @ key[keys]
        grad_key[keys].add_(grad_scores.mT @ query[queries])
        grad_value[keys].add_(used.mT @ grad_out[queries])
    grad_key, grad_value = (x.unflatten(1, (key_heads, -1)).sum(2) for x in (grad_key, grad_value))
    return grad_query.to(dtype), grad_key.to(dtype), grad_value.to(dtype)


def _flash_applies(problem: Problem, query: Tensor, value: Tensor) -> bool:
    # The kernel scales after it has masked with -inf, which only a positive scale leaves intact.
    return query.is_cpu and problem.seed is None and query.shape[3] == value.shape[3] and problem.scale > 0


def _widen(query: Tensor, key: Tensor, value: Tensor) -> Gradients:
    """The inputs in the accumulator's dtype, with one key and value head per query head."""
    dtype, group = accumulator(query.dtype), query.shape[1] // key.shape[1]
    key, value = (x.to(dtype).repeat_interleave(group, 1) for x in (key, value))
    return query.to(dtype).contiguous(), key, value


_Block = tuple[slice, slice, slice]


def _blocks(problem: Problem, query: Tensor, key: Tensor) -> Iterator[tuple[_Block, _Block]]:
    """The index of each block of queries, and of the keys that it can see."""
    sequences, heads, queries, _ = query.shape
    keys = key.shape[2]
    rows = min(queries, max(_SCORES_PER_BLOCK // (heads * keys), 16))
    batch = max(_SCORES_PER_BLOCK // (heads * keys * rows), 1)
    for first in range(0, sequences, batch):
        outer = slice(first, first + batch), slice(None)
        for row in range(0, queries, rows):
            end = min(row + rows, queries)
            yield (*outer, slice(row, end)), (*outer, slice(end if problem.causal else keys))


def _scores(problem: Problem, query: Tensor, key: Tensor, queries: _Block, keys: _Block) -> Tensor:
    scores = (query[queries] * problem.scale) @ key[keys].mT
    if problem.causal:
        future = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu_(queries[2].start + 1)
        scores.masked_fill_(future, -torch.inf)
    return scores


def _kept(problem: Problem, starts: Tensor, queries: _Block, weights: Tensor) -> Tensor:
    assert problem.seed is not None
    rows = starts[queries[0], None] + torch.arange(queries[2].start, queries[2].stop, device=starts.device)
    _, heads, _, keys = weights.shape
    return dropout.weights(problem.seed, problem.dropout_p, rows, heads, keys, weights.dtype)
