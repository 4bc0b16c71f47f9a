"""Functions that the graphs call for attention. `queries` and `keys` say which positions are kept."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from .... import ops
from ...emit.runtime import HIDDEN, VISIBLE, hidden

_TILE = 1 << 22  # Scores that an uncompiled check looks at together.


class Verdict(NamedTuple):
    """Whether a kept query gives weight to a skipped key, and what the mask amounts to among the kept."""

    leaks: Tensor
    is_full: Tensor
    is_causal: Tensor
    is_window: Tensor
    left: Tensor
    right: Tensor


def judge_terms(
    thin: Sequence[Tensor],
    diagonals: Sequence[Tensor],
    queries: Tensor,
    keys: Tensor,
    is_causal: bool,
    is_added: bool,
) -> tuple[Tensor, ...]:
    """For a mask that `structure` has taken apart. Each thin term is (B, heads, Sq, 1) or (B, heads, 1, Sk), compact.

    It often runs uncompiled, so it takes as few ops as the terms allow.
    """
    height, width, device = queries.shape[1], keys.shape[1], keys.device
    by_key = _total([term[:, :, 0] for term in thin if term.shape[2] == 1], device).expand(-1, -1, width)
    by_query = _total([term[..., 0] for term in thin if term.shape[2] != 1], device)
    offsets = torch.arange(1 - height, width, device=device)
    ahead = [torch.where(offsets > 0, -1e30, 0.0)] if is_causal else []
    by_offset = _total([*diagonals, *ahead], device).flatten().expand(offsets.shape)
    # A score is hidden whatever the other terms add, which is nothing unless they come from numbers.
    peaks: list[Any] = [x.amax().clamp(min=0) if is_added else 0 for x in (by_key, by_query, by_offset)]
    hides_key, hides_query, hides_offset = (
        x <= HIDDEN - sum(peaks[:at] + peaks[at + 1 :]) for at, x in enumerate((by_key, by_query, by_offset))
    )

    # Query q sees at most the keys from q + lowest to q + highest.
    lowest, highest = (
        offsets.masked_fill(hides_offset, width).amin(),
        offsets.masked_fill(hides_offset, -height).amax(),
    )
    is_between = (offsets >= lowest) & (offsets <= highest)
    ends = (
        torch.stack([lowest, torch.maximum(lowest, highest + 1)])[:, None]
        + torch.arange(height, device=device)
    ).clamp(0, width)
    kept = keys[:, None]
    counted = [kept, ~(hides_key | kept), *([by_key > VISIBLE / 3] if is_added else [])]
    totals = F.pad(torch.stack(torch.broadcast_tensors(*counted)).cumsum(-1), (1, 0))
    before = totals[..., ends]  # Of each kind of key, how many come before each end of each query's band.
    is_in_band = before[..., 0, :] < before[..., 1, :]

    leaks = is_in_band[1] & ~hides_query
    if is_added:  # Where a mask is added to every score of a row, all keys share the weight.
        is_near = by_offset > VISIBLE / 3
        sees_itself = F.pad(counted[2], (0, height))[..., :height] & is_near[height - 1]
        sees_any = (is_in_band[2] & (is_near | ~is_between).all()) | sees_itself
        leaks = leaks | ~(sees_any & (by_query > VISIBLE / 3))

    is_biased = (kept & (by_key != 0)).any(-1, keepdim=True) | (by_query != 0)
    is_biased = is_biased | (is_between & (by_offset != 0)).any()
    far, count = height + width, totals[0, ..., -1:]
    left = (-lowest).masked_fill(lowest <= 1 - height, far).clamp(min=0)
    right = highest.masked_fill(highest >= width - 1, far).clamp(min=0)
    # Both ends of the full, the causal and the window's band, from a query's rank plus one.
    whole, none = torch.full_like(left, far), torch.zeros_like(left)
    reach = torch.stack([-1 - whole, whole, -1 - whole, none, -1 - left, right]).view(3, 1, 1, 2, 1)
    wanted = (queries.cumsum(1)[:, None, None] + reach).clamp(min=0).minimum(count[..., None])
    differs = (before[0] != wanted).any(-2) | is_biased
    # One dim at a time. Inductor would give a reduction over all B x S positions to a single program.
    found = (
        (torch.cat([leaks.expand_as(differs[0])[None], differs]) & queries[:, None]).any(-1).flatten(1).any(1)
    )
    is_full, is_causal_band, is_window = ~found[1:]
    return tuple(Verdict(found[0], is_full, is_causal_band, is_window, left, right))


def judge_usual(
    thin: Sequence[Tensor], diagonals: Sequence[Tensor], queries: Tensor, keys: Tensor, is_causal: bool
) -> tuple[Tensor, ...]:
    """As `judge_terms` in a fifth of the ops, for a bool mask that shows the kept keys, perhaps causally.

    One more result says whether it is such a mask. The others hold only then.
    """
    width, device = keys.shape[1], keys.device
    by_key = _total([term[:, :, 0] for term in thin if term.shape[2] == 1], device)
    flags = [((by_key == 0) == keys[:, None]).all(), *(~term.any() for term in thin if term.shape[2] != 1)]
    far = torch.full((), queries.shape[1] + width, device=device)
    no = torch.zeros((), dtype=torch.bool, device=device)
    if diagonals:
        is_ahead = torch.arange(1 - width, width, device=device) > 0
        is_hidden = _total(diagonals, device) != 0
        flags.append(((is_hidden | is_ahead if is_causal else is_hidden) == is_ahead).all())
    is_usual = functools.reduce(operator.and_, flags)
    if diagonals or is_causal:
        return *Verdict(no, no, is_usual, is_usual, far, no), is_usual
    return *Verdict(no, is_usual, no, is_usual, far, far), is_usual


def _total(terms: Sequence[Tensor], device: torch.device) -> Tensor:
    return sum(terms[1:], terms[0]) if terms else torch.zeros(1, 1, 1, device=device)


def judge(mask: Tensor, queries: Tensor, keys: Tensor) -> tuple[Tensor, ...]:
    """For any mask of shape (B, heads, Sq, Sk), compact. Compiled, it is one pass that stores nothing."""
    ranks = queries.cumsum(1, dtype=torch.int32)
    if is_fake(mask):
        found = _judge_rows(mask, queries, ranks, keys)
    else:
        mask = mask.expand(len(queries), -1, queries.shape[1], -1)
        found = keys.new_zeros(3)
        for tile in queries.nonzero().split(max(_TILE // (mask.shape[1] * keys.shape[1]), 1)):
            b, q = tile.unbind(1)
            found |= _judge_rows(mask[b, :, q, None], queries[b, q, None], ranks[b, q, None], keys[b])
    nothing = ranks.new_zeros(())
    return tuple(Verdict(found[0], ~found[1], ~found[2], nothing.bool(), nothing, nothing))


def _judge_rows(mask: Tensor, queries: Tensor, ranks: Tensor, keys: Tensor) -> Tensor:
    key = keys[:, None, None, :]
    seen, unbiased = (mask, mask) if mask.dtype == torch.bool else (~(mask <= HIDDEN), mask == 0)
    leaks = (seen & ~key).any(-1)
    if mask.dtype != torch.bool:
        leaks = leaks | ~(mask > VISIBLE).any(-1)
    is_earlier = keys.cumsum(1, dtype=torch.int32)[:, None, None, :] <= ranks[:, None, :, None]
    not_full = (key & ~unbiased).any(-1)
    not_causal = (key & ((is_earlier & ~unbiased) | (~is_earlier & seen))).any(-1)
    return torch.stack([(flags & queries[:, None]).any(-1).any() for flags in (leaks, not_full, not_causal)])


def with_causal(mask: Tensor | None, queries: Tensor, keys: Tensor, is_causal: bool) -> Tensor:
    """SDPA's two ways of masking as one tensor."""
    if is_causal:
        shape = (1, 1, queries.shape[1], keys.shape[1])
        seen = torch.ones(shape, dtype=torch.bool, device=keys.device).tril()
        return (
            seen if mask is None else mask.masked_fill(~seen, 0 if mask.dtype == torch.bool else -torch.inf)
        )
    return keys.new_ones(1, 1, 1, 1) if mask is None else mask


def seen(mask: Tensor, is_causal: bool) -> Tensor:
    """The keys that may get weight."""
    if mask.dtype == torch.bool:
        return mask
    return mask != -torch.inf if is_causal else ~hidden(mask, [-1])


def seen_keys(masks: Sequence[Tensor], keys: Tensor) -> Tensor:
    for mask in masks:
        keys = keys & (mask if mask.dtype == torch.bool else ~(mask <= HIDDEN)).any(2).any(1)
    return keys


def columns(keep: Tensor, offsets: Tensor, slots: Tensor) -> Tensor:
    """(B, S): the position of each sequence's first, second, ... row. Beyond its last, any position."""
    rows = offsets[:-1, None] + torch.arange(keep.shape[1], device=keep.device)
    return slots[rows.clamp(max=slots.shape[0] - 1)] % keep.shape[1]


def by_rank(x: Tensor, queries: Tensor | None, keys: Tensor | None) -> Tensor:
    """From (B, heads, Sq, Sk) by position to the same by rank among the kept. Any dim may be 1."""
    indices = [
        torch.arange(size, device=x.device).view(-1, *(1,) * (3 - dim)) for dim, size in enumerate(x.shape)
    ]
    if queries is not None and x.shape[2] != 1:
        indices[2] = queries[:, None, :, None]
    if keys is not None and x.shape[3] != 1:
        indices[3] = keys[:, None, None, :]
    return x[tuple(indices)]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    *,
    cap: float | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> Tensor:
    if cap is not None:
        options["score_mod"] = lambda score, b, h, q_idx, kv_idx: torch.tanh(score) * cap
    if sinks is None:
        return ops.attention(query, key, value, offsets, **options)
    out, lse = ops.attention(query, key, value, offsets, return_lse=True, **options)
    return out * torch.sigmoid(lse[..., None] - sinks)


def spoils(marks: Tensor, queries: Tensor, keys: Tensor | None) -> Tensor:
    """Whether a NaN of (B, heads, Sq, Sk), compact, lies at a kept query, and at a kept key if `keys` are given."""
    flags = marks.isnan() if keys is None else marks.isnan() & keys[:, None, None]
    return (flags.any(-1) & queries[:, None]).any(-1).any()
