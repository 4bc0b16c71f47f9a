"""Finds the kept positions whose keys agree with those of an earlier sequence, all the way back to its start.

Hashes only propose. Every match is then compared exactly.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .runtime import HIDDEN, VISIBLE

_ODD = 0x2545F4914F6CDD1D
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def matches(
    keep: Tensor,
    offsets: Tensor,
    slots: Tensor,
    keys: Sequence[Tensor],
    masks: Sequence[Tensor],
    aheads: Sequence[Any],
) -> tuple[Tensor, ...]:
    """For a graph to call: the offsets of the positions that come first, each row's place among those, and which
    they are. None comes first if a hash has misled.

    Where a query sees ahead, only whole sequences can be alike.
    """
    width, sees_ahead = keep.shape[1], any(ahead != 0 for ahead in aheads)
    sequence, column = slots.div(width, rounding_mode="trunc"), slots % width
    rows = torch.arange(slots.shape[0], device=offsets.device)
    start, last = offsets[sequence], offsets[1:][sequence] - 1
    rank = rows - start
    found = [key.to(rows.device).expand(*keep.shape, -1)[sequence, column] for key in keys]
    is_causal: Any = not sees_ahead
    for mask in masks:
        own, flag = _rows_of_mask(mask.expand(keep.shape[0], -1, width, width), sequence, rank, last - start)
        found.append(own)
        is_causal = flag & is_causal
    bits = torch.cat([rank[:, None], *map(_bits, found)], 1)

    # Inductor would take a product with a plain range for an index, and work it out in 32 bits.
    factors = _mixed(~torch.arange(bits.shape[1], device=rows.device))
    sums = _mixed((bits * factors).sum(1)).cumsum(0)
    hashes = sums - F.pad(sums, (1, 0))[start]
    if is_causal is not True:
        hashes = hashes + _mixed(hashes[last]) * (is_causal == 0)
    ordered, order = hashes.sort(stable=True)
    first = order[torch.searchsorted(ordered, hashes)]

    agrees = (bits == bits[first]).all(1) & ((rank == 0) | (first[rows - 1] == first[first - 1]))
    if is_causal is not True:
        agrees = agrees & ((first[last] == last[first]) | is_causal)
    is_first = first == rows
    places = F.pad(is_first.cumsum(0), (1, 0))
    return places[offsets], places[first], is_first & agrees.all()


def _rows_of_mask(mask: Tensor, sequence: Tensor, rank: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's row, with one value for all that it does not see, and whether no query sees a later key."""
    rows, keys = mask[sequence, :, rank], torch.arange(mask.shape[3], device=mask.device)
    rows = rows.masked_fill(keys > last[:, None, None], 0 if rows.dtype == torch.bool else -torch.inf)
    if rows.dtype == torch.bool:
        is_seen = rows
    else:
        is_seen = ~((rows <= HIDDEN) & (rows > VISIBLE).any(2, keepdim=True))
        rows = rows.masked_fill(~is_seen, -torch.inf)
    return rows.flatten(1), ~(is_seen & (keys > rank[:, None, None])).any()


def _bits(x: Tensor) -> Tensor:
    x = (torch.view_as_real(x).flatten(1) if x.is_complex() else x).contiguous()
    return x.view(_INTEGERS[x.itemsize]).long()


def _mixed(x: Tensor) -> Tensor:
    x = x * _ODD
    return (x ^ (x >> 29)) * _ODD
