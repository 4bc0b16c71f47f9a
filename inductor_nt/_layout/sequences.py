"""Which sequence each row belongs to, and where in it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .checks import checked_bounds
from .derived import once

Size = Any  # An int, or while compiling a symbolic one.
T = TypeVar("T")


class Sequences(NamedTuple):
    """B sequences within `total` rows.

    Sequence ``b`` is rows ``offsets[b]`` to ``offsets[b + 1]``, or with `lengths` the first ``lengths[b]`` of
    them. Any other row is unused. The methods read and check the offsets in ATen ops, for eager mode.
    """

    offsets: Tensor
    lengths: Tensor | None
    total: Size

    @property
    def batch(self) -> Size:
        return self.offsets.shape[0] - 1

    @property
    def device(self) -> torch.device:
        return self.offsets.device

    @property
    def mean_length(self) -> int:
        """For choosing blocks, never for correctness."""
        return -(-self.total // max(self.batch, 1))

    @property
    def tensors(self) -> list[Tensor]:
        return [self.offsets] if self.lengths is None else [self.offsets, self.lengths]

    def once(self, what: str, make: Callable[[], T]) -> T:
        """`make()`, which on the CPU is kept. It must hold no view of the offsets, and nobody may change it."""
        return once(*self, what, make) if self.offsets.is_cpu else make()

    def _copies(self, what: str, make: Callable[[], Any]) -> Any:
        """`once` for tensors that the caller may change."""
        return tuple(x.clone() for x in once(*self, what, make)) if self.offsets.is_cpu else tuple(make())

    def bounds(self) -> tuple[Tensor, Tensor]:
        """Each sequence's first row and the row after its last, as int64."""
        if not self.offsets.is_cpu:
            return checked_bounds(*self)
        return self._copies("bounds", lambda: [x.clone() for x in checked_bounds(*self)])

    def locate(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each row: its sequence, its position there, and whether it has one.

        Unused rows get a sequence in range, if there is one, and any position.
        """
        return self._copies("places", self._locate)

    def _locate(self) -> tuple[Tensor, Tensor, Tensor]:
        starts, ends = self.bounds()
        rows = torch.arange(self.total, device=self.device)
        if starts.numel() == 0:
            return torch.zeros_like(rows), rows, torch.zeros_like(rows, dtype=torch.bool)
        ids = torch.searchsorted(starts.contiguous(), rows, right=True).sub_(1).clamp_(min=0)
        position = rows - starts.index_select(0, ids)
        return ids, position, (position >= 0) & (rows < ends.index_select(0, ids))

    def owners(self) -> tuple[Tensor, Tensor]:
        """As `locate`, without the positions."""
        return self._copies("owners", self._owners)

    def _owners(self) -> tuple[Tensor, Tensor]:
        if (sizes := self.packed_sizes()) is not None:
            everywhere = self.offsets.new_ones(self.total, dtype=torch.bool)
            return torch.repeat_interleave(sizes, output_size=self.total), everywhere
        ids, _, inside = self.locate()
        return ids, inside

    def packed_sizes(self) -> Tensor | None:
        """The lengths, if they are valid, cover every row, and are on the CPU, where looking costs no sync."""
        if not self.offsets.is_cpu or self.lengths is not None or self.total == 0:
            return None
        return self.once("sizes", self._packed_sizes)

    def _packed_sizes(self) -> Tensor | None:
        offsets = self.offsets.long()
        (lowest, highest), sizes = offsets.aminmax(), offsets.diff()
        is_packed = lowest.item() == 0 and highest.item() == self.total and sizes.min().item() >= 0
        return sizes if is_packed else None


def known(size: Size, otherwise: T) -> int | T:
    """The size, if it is the same on every call."""
    return int(size) if getattr(size, "is_number", True) else otherwise


def lengths_of(offsets: Tensor, lengths: Tensor | None) -> Tensor:
    return (offsets[1:] - offsets[:-1] if lengths is None else lengths).long()


def along_rows(column: Tensor, like: Tensor) -> Tensor:
    """View a 1-D tensor so that it broadcasts along the first dim of `like`."""
    return column.view(column.shape[0], *(1,) * (like.dim() - 1))


def read_size(scalar: Tensor) -> int:
    """Bring a size to the host. This syncs, so it is only for sizes that the user asked for.

    Bad offsets give 0, and are reported by the op that reads them.
    """
    return scalar.clamp(min=0).item()  # type: ignore[return-value]
