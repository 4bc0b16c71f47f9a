"""Sizes that the GPU back ends share. The package's docstring explains slots and tiles."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch.utils._sympy.functions import FloorDiv

from ..builder import Size, typical

if TYPE_CHECKING:
    from ..sequences import Sequences


def block(size: Size, low: int, high: int) -> int:
    """The power of two that covers a typical `size`, within limits."""
    return max(low, min(high, next_power_of_2(max(typical(size), 1))))


def slots(sequences: Sequences, tile: int) -> Size:
    return FloorDiv(sequences.total, tile) + 1


def tiles(sequences: Sequences, tile: int) -> Size:
    return FloorDiv(sequences.total, tile) + sequences.batch + 2


def contraction_tiles(depth: Size, width: Size) -> dict[str, int]:
    """A partial result is a whole matrix. Tiles this tall keep them all near a tenth of the operands."""
    return {"TILE": block(10 * min(typical(depth), typical(width)), 256, 16384), "MAX_TILES": 1024}


def mean_length(sequences: Sequences) -> int:
    return math.ceil(typical(sequences.total) / max(typical(sequences.batch, unknown=64), 1))
