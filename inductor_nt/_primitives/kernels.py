"""Chooses between Triton kernels and plain ATen ops for a primitive in eager mode."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._kernels import triton_device
from .._plugin.patches import import_feature

# Triton has no matrix product of other dtypes on every device.
HALF_OR_SINGLE = frozenset({torch.float16, torch.bfloat16, torch.float32})
_NUMBERS = HALF_OR_SINGLE | {
    torch.float64,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
}


def _has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and triton_device.works_on(device)


@functools.cache
def _module() -> Any:
    return import_feature("inductor_nt._segment.eager")


def kernels_for(offsets: Tensor, *tensors: Tensor, dtypes: frozenset[torch.dtype] = _NUMBERS) -> Any:
    """The module ``_segment.eager`` if it can take these tensors, or else None."""
    if not _has_kernels(offsets.device) or offsets.shape[0] < 2:
        return None
    return _module() if all(x.dtype in dtypes and x.numel() > 0 for x in tensors) else None
