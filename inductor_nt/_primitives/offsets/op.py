"""From lengths to offsets, and from offsets to positions. Compiled, both have kernels of their own."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._layout.checks import check_indices, check_size
from ..library import define, is_traced
from ..row_ids.op import positions


def _totals(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts, (1, 0)).cumsum(0)


# (B,) integers or bool -> (B + 1,) int64: the sum of the counts before each.
running_totals = define(
    "running_totals(Tensor counts) -> Tensor",
    eager=_totals,
    fake=lambda counts: counts.new_empty(counts.shape[0] + 1, dtype=torch.int64),
)


def offsets_of(lengths: Tensor) -> Tensor:
    return running_totals(lengths) if is_traced(lengths) else _totals(lengths)


def _positions_fake(starts: Tensor, total: int) -> Tensor:
    check_indices("offsets", starts, starts.device)
    check_size("total", total)
    return starts.new_empty(total)


def _positions(starts: Tensor, total: int) -> Tensor:
    return positions(torch.cat([starts, starts.new_full((1,), total)]), None, total).to(starts.dtype)


# Each row's position, in the dtype of the (B,) `starts`. The last sequence ends with the rows.
row_positions = define(
    "row_positions(Tensor starts, SymInt total) -> Tensor", eager=_positions, fake=_positions_fake
)
