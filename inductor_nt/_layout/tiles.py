"""Sizes that the GPU back ends share. The package's docstring explains slots and tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.utils._sympy.functions import CeilDiv, FloorDiv

Size = Any  # An int, or while compiling a sympy expression.


class Layout(Protocol):
    """B sequences within `total` rows."""

    @property
    def total(self) -> Size: ...
    @property
    def batch(self) -> Size: ...
    @property
    def mean_length(self) -> int: ...


class Rows(Protocol):
    """A tensor that a kernel reads."""

    @property
    def size(self) -> Sequence[Size]: ...
    @property
    def width(self) -> Size: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def bytes_read(self) -> int:
        """To produce one element, at most."""

    @property
    def typical(self) -> Sequence[int]:
        """The size when the graph was traced. For choosing blocks, never for correctness."""


def block(size: int, low: int, high: int) -> int:
    """The power of two that covers `size`, within limits."""
    return max(low, min(high, 1 << (max(size, 1) - 1).bit_length()))


def ceil_div(size: Size, by: int) -> Size:
    return -(-size // by) if isinstance(size, int) else CeilDiv(size, by)


def _floor_div(size: Size, by: int) -> Size:
    return size // by if isinstance(size, int) else FloorDiv(size, by)


def slots(sequences: Layout, tile: int) -> Size:
    return _floor_div(sequences.total, tile) + 1


def tiles(sequences: Layout, tile: int) -> Size:
    return _floor_div(sequences.total, tile) + sequences.batch + 2


def contraction_tiles(depth: int, width: int) -> dict[str, int]:
    """A partial result is a whole matrix. Tiles this tall keep them all near a tenth of the operands."""
    return {"TILE": block(10 * min(depth, width), 256, 16384), "MAX_TILES": 1024}
