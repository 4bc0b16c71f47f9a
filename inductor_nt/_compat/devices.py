"""Kernels that NJT needs on MPS and XPU. Each is registered only where torch has none."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor

from .._aten import CONVERSIONS
from .._plugin.patches import Patches

_ASSERT_SHADER = """
#include <c10/metal/error.h>
kernel void require(constant bool* holds, device c10::metal::ErrorMessages* errors,
                    uint index [[thread_position_in_grid]]) {
    if (!holds[index]) TORCH_REPORT_ERROR(errors, "%s");
}
"""


@functools.cache
def _assert_kernel(message: str) -> Any:
    printable = re.sub(r'[^ -~]|["\\]', " ", message)
    return torch.mps.compile_shader("#include <metal_stdlib>" + _ASSERT_SHADER % printable).require


def assert_async_on_mps(condition: Tensor, message: str) -> None:
    """How the offsets are checked without a sync. The error is raised by the next one."""
    if condition.numel() != 1:
        raise RuntimeError(f"expected a condition of one element, but got shape {tuple(condition.shape)}")
    _assert_kernel(message)(condition.bool(), threads=1, error_buf_idx=1)


_KERNELS = [
    *((op, device, kernel) for op, kernel in CONVERSIONS.items() for device in ("MPS", "XPU")),
    (torch.ops.aten._assert_async.msg, "MPS", assert_async_on_mps),
]


def install(patches: Patches) -> None:
    library = torch.library.Library("aten", "IMPL")
    patches.on_undo(library._destroy)
    for op, device, kernel in _KERNELS:
        if not op.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, device)):
            library.impl(op, kernel, device)
