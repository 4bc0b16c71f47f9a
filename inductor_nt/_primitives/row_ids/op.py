"""Which sequence each row belongs to."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._kernels.choice import launcher_for
from ..._layout.checks import check_offsets, check_size
from ..._layout.sequences import Sequences, along_rows
from ..library import define
from .plan import ROW_IDS


def _fake(offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    check_offsets(offsets, lengths, offsets.device)
    check_size("total", total)
    return offsets.new_empty(total, dtype=torch.int64)


def _eager(offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    check_offsets(offsets, lengths, offsets.device)
    check_size("total", total)
    sequences = Sequences(offsets, lengths, total)
    if total > 0 and (launch := launcher_for(sequences)):
        return ROW_IDS(launch, sequences).long()
    ids, inside = sequences.owners()
    return ids.masked_fill_(~inside, -1)


# The sequence of each of `total` rows, or -1 for a row outside every sequence.
row_ids = define("row_ids(Tensor offsets, Tensor? lengths, SymInt total) -> Tensor", eager=_eager, fake=_fake)


def positions(offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    """Each row's position in its sequence, or 0 for a row outside every sequence."""
    ids = row_ids(offsets, lengths, total)
    rows = torch.arange(total, device=offsets.device)
    return torch.where(ids >= 0, rows - offsets[ids.clamp(min=0)], 0)


def inside(offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    """Whether each row belongs to a sequence."""
    if lengths is not None:
        return row_ids(offsets, lengths, total) >= 0
    rows = torch.arange(total, device=offsets.device)
    return (rows >= offsets[0]) & (rows < offsets[-1])


def fill_outside(values: Tensor, offsets: Tensor, lengths: Tensor | None, fill: float) -> Tensor:
    """Rows outside every sequence may hold anything. A NaN there must reach neither result nor gradient."""
    return values.masked_fill(along_rows(~inside(offsets, lengths, values.shape[0]), values), fill)
