"""Whether and how eager code can launch Triton kernels."""

from __future__ import annotations

import functools
import importlib
from contextlib import AbstractContextManager

import torch


@functools.cache
def works_on(device: torch.device) -> bool:
    if device.type not in ("cuda", "xpu"):
        return False
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return False
    try:
        importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception:  # No Triton, or no C compiler or headers for its driver. Eager mode must not need them.
        return False
    return True


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.accelerator.device_index(device.index)
