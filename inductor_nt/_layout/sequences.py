"""Which sequence each row belongs to, and where in it."""

from __future__ import annotations

import torch
from torch import Tensor

from . import packed
from .checks import checked_bounds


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


def lengths_of(offsets: Tensor, lengths: Tensor | None) -> Tensor:
    return (offsets[1:] - offsets[:-1] if lengths is None else lengths).long()


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def along_rows(column: Tensor, like: Tensor) -> Tensor:
    """View a 1-D tensor so that it broadcasts along the first dim of `like`."""
    return column.view(column.shape[0], *(1,) * (like.dim() - 1))


def read_size(scalar: Tensor) -> int:
    """Bring a size to the host. This syncs, so it is only for sizes that the user asked for."""
    return scalar.item()  # type: ignore[return-value]
