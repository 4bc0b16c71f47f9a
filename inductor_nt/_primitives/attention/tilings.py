"""Tile sizes and precision for the Triton attention kernels."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch


class Tiling(NamedTuple):
    TILE: int  # Rows that a program owns.
    STEP: int  # Rows of the other side in one turn of its loop.
    num_warps: int
    num_stages: int


_KERNELS = ("forward", "backward_queries", "backward_keys")
_SHORT = 32
SMALLEST = Tiling(16, 16, 4, 1)

# Bytes per element -> the widest head -> a tiling for each kernel. Rows up to a width of 128, in 2 and 4
# bytes, are the fastest found on an H100. All fit the 99 KB of shared memory of smaller cards.
_TILINGS = {
    2: {
        64: [Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2)],
        128: [Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2)],
        256: [Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 2)],
        512: [Tiling(16, 16, 4, 2)] * 3,
    },
    4: {
        64: [Tiling(32, 32, 2, 1)] * 3,
        128: [Tiling(32, 32, 4, 2)] * 3,
        256: [SMALLEST] * 3,
    },
    8: {128: [SMALLEST] * 3},
}


def choose(name: str, width: int, itemsize: int, mean_owned: int, mean_other: int) -> Tiling:
    """For the kernel `name`, given the wider of the two heads and the mean length on each side."""
    rows = _TILINGS[itemsize]
    tiling = rows[min(widest for widest in rows if widest >= width)][_KERNELS.index(name)]
    # Short sequences would leave most of a large tile empty.
    if max(mean_owned, mean_other) <= _SHORT:
        return Tiling(16, 16, 1 if width * itemsize <= 128 else 4, 1)
    if mean_owned <= _SHORT // 2:
        return tiling._replace(TILE=16)
    return tiling._replace(STEP=16) if mean_other <= _SHORT // 2 else tiling


def precision(device: torch.device, dtype: torch.dtype) -> str:
    """Three TF32 products are as accurate as one in float32, and NVIDIA's matrix units have only TF32."""
    return "tf32x3" if dtype == torch.float32 and nvidia_capability(device) >= (8, 0) else "ieee"


@functools.cache
def nvidia_capability(device: torch.device) -> tuple[int, int]:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)
