"""Functions that the rewritten graphs call. Dynamo traces through them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops

# An added mask hides a score if it is this low and another in the row is above VISIBLE. Old code uses -10,000.
HIDDEN, VISIBLE = -9000.0, -1000.0


class Modes(NamedTuple):
    """Grad mode, and autocast's dtype on the device, if it is on."""

    grad: bool
    device: str
    autocast: torch.dtype | None

    @staticmethod
    def now(device: str) -> Modes:
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return Modes(torch.is_grad_enabled(), device, torch.get_autocast_dtype(device) if is_on else None)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with (
            torch.set_grad_enabled(self.grad),
            torch.autocast(self.device, self.autocast, bool(self.autocast)),
        ):
            yield


@functools.cache  # Equal calls must have one target, to be emitted once.
def in_modes(modes: Modes, function: Callable[..., Any]) -> Callable[..., Any]:
    grad, device, dtype = modes

    def call_in_modes(*args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(grad), torch.autocast(device, dtype, dtype is not None):
            return function(*args, **kwargs)

    return call_in_modes


def index(keep: Tensor) -> tuple[Tensor, Tensor]:
    """The offsets of the kept positions, and all B x S positions in an order that puts those first.

    So any prefix of the order is a set of distinct positions, and rows beyond the kept ones are harmless.
    """
    counts = keep.cumsum(1)
    offsets = F.pad(counts[:, -1].cumsum(0), (1, 0))
    slots = torch.arange(keep.numel(), device=keep.device)
    kept = (counts + offsets[:-1, None]).flatten()
    places = torch.where(keep.flatten(), kept - 1, offsets[-1] + slots - kept)
    return offsets, torch.empty_like(slots).scatter(0, places, slots)


def summary(counts: Sequence[Tensor], flags: Sequence[Tensor]) -> Tensor:
    """All that the host needs to know, in one tensor and so for one sync."""
    return torch.stack([*counts, *(flag.to(counts[0]) for flag in flags)])


def regroup(x: Tensor, old: Sequence[int], new: Sequence[int], groups: Sequence[Sequence[int]]) -> Tensor:
    """Reshape a tensor that stands for its broadcast to `old`, expanding only the groups of dims that vary."""
    before: list[int] = []
    after: list[int] = []
    for old_start, old_stop, new_start, new_stop in groups:
        varies = any(x.shape[dim] != 1 for dim in range(old_start, old_stop))
        before += old[old_start:old_stop] if varies else [1] * (old_stop - old_start)
        after += new[new_start:new_stop] if varies else [1] * (new_stop - new_start)
    return x.expand(before).reshape(after)


def hidden(bias: Tensor, dim: int) -> Tensor:
    return (bias <= HIDDEN) & (bias > VISIBLE).any(dim, keepdim=True)


def with_causal(mask: Tensor | None, queries: Tensor, keys: Tensor, is_causal: bool) -> Tensor:
    """SDPA's two ways of masking as one tensor."""
    if is_causal:
        shape = (1, 1, queries.shape[1], keys.shape[1])
        seen = torch.ones(shape, dtype=torch.bool, device=keys.device).tril()
        return (
            seen if mask is None else mask.masked_fill(~seen, 0 if mask.dtype == torch.bool else -torch.inf)
        )
    return keys.new_ones(1, 1, 1, 1) if mask is None else mask


def judge(mask: Tensor, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether a kept query gives weight to a dropped key; and whether, among the kept, all or all earlier are seen."""
    key = keys[:, None, None, :]
    seen, unbiased = (mask, mask) if mask.dtype == torch.bool else (~(mask <= HIDDEN), mask == 0)
    leaks = (seen & ~key).any(-1)
    if mask.dtype != torch.bool:  # Where a mask is added to every score of a row, all keys share the weight.
        leaks = leaks | ~(mask > VISIBLE).any(-1)
    key_ranks, query_ranks = keys.cumsum(1, dtype=torch.int32), queries.cumsum(1, dtype=torch.int32)
    is_earlier = key_ranks[:, None, None, :] <= query_ranks[:, None, :, None]
    not_full = (key & ~unbiased).any(-1)
    not_causal = (key & ((is_earlier & ~unbiased) | (~is_earlier & seen))).any(-1)
    # One dim at a time. Inductor would give a reduction over all B x S positions to a single program.
    found = [(flags & queries[:, None]).any(-1).any() for flags in (leaks, not_full, not_causal)]
    return found[0], ~found[1], ~found[2]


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
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, *, cap: float | None = None, **options: Any
) -> Tensor:
    if cap is not None:
        options["score_mod"] = lambda score, b, h, q_idx, kv_idx: torch.tanh(score) * cap
    return ops.attention(query, key, value, offsets, **options)


def checkpointed(body: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    def checkpoint(*args: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(body, *args, use_reentrant=False, **options)

    return checkpoint
