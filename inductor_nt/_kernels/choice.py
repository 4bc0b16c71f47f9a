"""Chooses between a primitive's kernels and its ATen form, in eager mode."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._layout.sequences import Sequences
from .._plugin.patches import import_feature
from . import triton_device
from .launch import Language, Launcher

_NUMBERS = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
)


def _has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and triton_device.works_on(device)


@functools.cache
def eager_launcher(language: Language) -> Launcher | None:
    module = import_feature(f"{__package__}.eager_{language}")
    return None if module is None else module.Launcher()


def launcher_for(sequences: Sequences, *tensors: Tensor) -> Launcher | None:
    """None where the ATen form must run."""
    if not _has_kernels(sequences.device) or sequences.batch < 1:
        return None
    return eager_launcher("triton") if all(x.dtype in _NUMBERS and x.numel() > 0 for x in tensors) else None
