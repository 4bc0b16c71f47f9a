"""Which sequence each row belongs to, and where in it."""

from __future__ import annotations

import torch
from torch import Tensor

from . import packed
from .checks import check_offsets, check_size, checked_bounds
from .kernels import kernels_for
from .library import define


def locate(offsets: Tensor, lengths: Tensor | None, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: its sequence, its position there, and whether it has one. For eager implementations.

    Rows outside every sequence get a sequence in range, if there is one, and any position.
    """
    starts, ends = checked_bounds(offsets, lengths, total)
    rows = torch.arange(total, device=offsets.device)
    if starts.numel() == 0:
        return torch.zeros_like(rows), rows, torch.zeros_like(rows, dtype=torch.bool)
    ids = torch.searchsorted(starts.contiguous(), rows, right=True).sub_(1).clamp_(min=0)
    position = rows - starts.index_select(0, ids)
    return ids, position, (position >= 0) & (rows < ends.index_select(0, ids))


def owners(offsets: Tensor, lengths: Tensor | None, total: int) -> tuple[Tensor, Tensor]:
    """As `locate`, without the positions."""
    if (sizes := packed.sizes_of(offsets, lengths, total)) is not None:
        return torch.repeat_interleave(sizes, output_size=total), offsets.new_ones(total, dtype=torch.bool)
    ids, _, inside = locate(offsets, lengths, total)
    return ids, inside


def _fake(offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    check_offsets(offsets, lengths, offsets.device)
    check_size("total", total)
    return offsets.new_empty(total, dtype=torch.int64)


def _eager(offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    check_offsets(offsets, lengths, offsets.device)
    check_size("total", total)
    if total > 0 and (kernels := kernels_for(offsets)):
        return kernels.row_ids(offsets, lengths, total).long()
    ids, inside = owners(offsets, lengths, total)
    return ids.masked_fill_(~inside, -1)


# The sequence of each of `total` rows, or -1 for a row outside every sequence.
row_ids = define("row_ids(Tensor offsets, Tensor? lengths, SymInt total) -> Tensor", eager=_eager, fake=_fake)


def lengths_of(offsets: Tensor, lengths: Tensor | None) -> Tensor:
    return (offsets[1:] - offsets[:-1] if lengths is None else lengths).long()


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def along_rows(column: Tensor, like: Tensor) -> Tensor:
    """View a 1-D tensor so that it broadcasts along the first dim of `like`."""
    return column.view(column.shape[0], *(1,) * (like.dim() - 1))


def inside(offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    """Whether each row belongs to a sequence."""
    if lengths is not None:
        return row_ids(offsets, lengths, total) >= 0
    rows = torch.arange(total, device=offsets.device)
    return (rows >= offsets[0]) & (rows < offsets[-1])


def fill_outside(values: Tensor, offsets: Tensor, lengths: Tensor | None, fill: float) -> Tensor:
    """Rows outside every sequence may hold anything. A NaN there must reach neither result nor gradient."""
    return values.masked_fill(along_rows(~inside(offsets, lengths, values.shape[0]), values), fill)


def read_size(scalar: Tensor) -> int:
    """Bring a size to the host. This syncs, so it is only for sizes that the user asked for."""
    return scalar.item()  # type: ignore[return-value]
