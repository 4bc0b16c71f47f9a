"""Tile sizes and precision for the Triton kernels, from the device's limits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..._kernels.launch import Decline
from ..._kernels.limits import KB, Limits
from ..._layout.tiles import block


class Tiling(NamedTuple):
    TILE: int  # Rows that a program owns.
    STEP: int  # Rows of the other side in one turn of its loop.
    WARPS: int
    STAGES: int
    SPLIT: bool = (
        True  # Whether steps that need no mask get a loop of their own, and those that it hides none.
    )
    APART: bool = False  # Whether the gradients of keys and of values each get a loop, to spare registers.


class Shape(NamedTuple):
    width: int  # Of the wider head.
    itemsize: int
    owned: int  # The mean length of the side that programs own.
    others: int  # How many rows of the other side each of those sees.
    has_mods: bool = False
    skips_cheaply: bool = False  # Whether it has a mask whose verdict on a tile takes a few operations.


KERNELS = ("forward", "backward_queries", "backward_keys")
_SHORT, _MEDIUM, _LONG = 32, 256, 1024  # Mean lengths.

# Bytes per element -> the widest head -> a tiling for each kernel. Up to a width of 128, in 2 and 4 bytes, these
# and the tables below are the fastest found on an H100.
_USUAL = {
    2: {
        128: [Tiling(64, 32, 4, 3)] * 3,
        256: [Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 2)],
        512: [Tiling(16, 16, 4, 2)] * 3,
    },
    4: {64: [Tiling(32, 32, 2, 1)] * 3, 128: [Tiling(32, 32, 4, 2)] * 3, 256: [Tiling(16, 16, 4, 1)] * 3},
    8: {128: [Tiling(16, 16, 4, 1)] * 3},
}
# The least mean length -> the same, for 16 bits with 227 KB of shared memory. Mods need the registers themselves.
_LARGE = {
    _LONG: {
        64: [Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3)],
        128: [Tiling(128, 128, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3)],
    },
    _MEDIUM: {
        64: [Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3)],
        128: [Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3)],
    },
}


def padded(width: int) -> int:
    return block(width, 16, 2**30)


def choose(kernel: str, shape: Shape, limits: Limits) -> Tiling:
    """Declines if not even the smallest tiling fits the device."""
    for tiling in _shrinking(_preferred(kernel, shape, limits)):
        if shared_bytes(kernel, shape, tiling) <= limits.shared_bytes:
            return _for_registers(kernel, shape, tiling, limits)
    raise Decline(f"heads {shape.width} wide do not fit {limits.shared_bytes // KB} KB of shared memory")


def _preferred(kernel: str, shape: Shape, limits: Limits) -> Tiling:
    rows = _USUAL[shape.itemsize]
    if shape.width > max(rows):
        raise Decline(f"heads {shape.width} wide do not fit a program's registers")
    # Short sequences would leave most of a large tile empty.
    if max(shape.owned, shape.others) <= _SHORT:
        return Tiling(16, 16, 1 if shape.width * shape.itemsize <= 128 else 4, 1, SPLIT=shape.skips_cheaply)
    if shape.itemsize == 2 and not limits.has_matrix_units:  # Products are then computed in float32.
        rows = rows | _USUAL[4]
    elif shape.itemsize == 2 and limits.shared_bytes >= 227 * KB and not shape.has_mods:
        reached = (large for least, large in _LARGE.items() if min(shape.owned, shape.others) >= least)
        rows = rows | next(reached, {})
    tiling = rows[min(width for width in rows if width >= shape.width)][KERNELS.index(kernel)]
    tiling = tiling._replace(SPLIT=shape.skips_cheaply or shape.others >= _MEDIUM)
    if shape.owned <= _SHORT // 2:
        return tiling._replace(TILE=16)
    return tiling._replace(STEP=16) if shape.others <= _SHORT // 2 else tiling


def _shrinking(tiling: Tiling) -> Iterator[Tiling]:
    yield tiling
    while tiling.STAGES > 1:
        yield (tiling := tiling._replace(STAGES=tiling.STAGES - 1))
    while max(tiling.TILE, tiling.STEP) > 16:
        larger = "STEP" if tiling.STEP >= tiling.TILE else "TILE"
        yield (tiling := tiling._replace(**{larger: getattr(tiling, larger) // 2}))


def shared_bytes(kernel: str, shape: Shape, tiling: Tiling) -> int:
    """At least what Triton allocates: the owned rows, two blocks of the others for each stage, and the scores."""
    row = padded(shape.width) * shape.itemsize
    owned = tiling.TILE * row * (1 if kernel == "forward" else 2)
    scores = tiling.TILE * tiling.STEP * 4 if shape.has_mods else 0
    return owned + 2 * tiling.STAGES * tiling.STEP * row + scores + 2 * KB


def _for_registers(kernel: str, shape: Shape, tiling: Tiling, limits: Limits) -> Tiling:
    """The tables are for warps of 32 KB of registers. These changes spill the least in ``make devices``."""
    if limits.register_bytes >= 32 * KB:
        return tiling
    if shape.itemsize > 2 or not limits.has_matrix_units:  # A thread then holds whole rows of both operands.
        return tiling._replace(TILE=16, STEP=16, WARPS=16, STAGES=1, SPLIT=shape.skips_cheaply)
    if kernel != "backward_keys":
        return tiling._replace(WARPS=16)
    # At a width of 128, a warp's k, v and their gradients would fill 12 KB of its 16.
    is_wide = shape.width > 64
    tile = 16 if is_wide else min(tiling.TILE, 32)
    return tiling._replace(TILE=tile, STEP=16, WARPS=16, STAGES=1, APART=is_wide)


def precision(dtype: torch.dtype, limits: Limits) -> str:
    """Three TF32 products are as accurate as one in float32, and NVIDIA's matrix units have only TF32."""
    has_tf32 = limits.vendor == "nvidia" and limits.has_matrix_units
    return "tf32x3" if dtype == torch.float32 and has_tf32 else "ieee"
