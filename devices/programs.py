"""What is built: the cases of ``python -m inductor_nt check``, and those that strain a GPU's limits at real sizes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from inductor_nt import ops
from inductor_nt._check.batch import SMALL, Case
from inductor_nt._check.cases import cases
from inductor_nt._kernels.limits import KB, LIMITS

# These have kernels that only eager mode launches.
_EAGER = ("pad floats", "diff", "softmax")


class Program(NamedTuple):
    name: str
    case: Case
    eager: bool = False
    precision: str = "ieee"  # Of matrix products in float32.
    on_hopper: bool = False  # Whether attention takes that GPU's own kernels.

    @property
    def is_narrow_half(self) -> bool:
        return self.case.batch.dtype.itemsize == 2 and self.case.batch.width <= 128


def _unproven_index(offsets: Tensor, query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> Tensor:
    """A mod whose index has no known bounds, so that a kernel of its own reports it."""
    return ops.attention(query, key, value, offsets, score_mod=lambda score, b, h, i, j: score + table[i - j])


def programs(device: str) -> Iterator[Program]:
    # The longest rows of which attention's smallest tiling fits this device, in bytes.
    widest = 512 if LIMITS[device].shared_bytes <= 64 * KB else 1024
    sizes = {
        "matmul": [(128, torch.bfloat16), (128, torch.float32)],
        "standardise": [(128, torch.bfloat16)],
        "index_select": [(128, torch.bfloat16)],
        "conv1d of 31 taps": [(128, torch.bfloat16)],
        "causal attention": [
            (64, torch.float16),
            (128, torch.bfloat16),
            (widest // 2, torch.float16),
            (widest // 4, torch.float32),
        ],
    }
    for name, case in cases().items():
        if not case.unpads:  # It launches the kernels of the others.
            yield Program(name, case)
        for width, dtype in sizes.get(name, ()):
            sized = cases(SMALL._replace(width=width, dtype=dtype))[name]
            title = f"{name}, {width} x {str(dtype).removeprefix('torch.')}"
            yield Program(title, sized)
            if name == "standardise":
                yield Program(f"{title}, eager", sized, eager=True)
            if name == "causal attention" and device == "sm_90" and width == 128 and dtype.itemsize == 2:
                yield Program(f"{title}, Hopper's", sized, eager=True, on_hopper=True)
        if name == "matmul":
            yield Program("matmul, tf32", case, precision="tf32")
        if name in _EAGER:
            yield Program(f"{name}, eager", case, eager=True)
        if name == "window attention, learned bias":
            yield Program("attention, checked index", case._replace(program=_unproven_index))
