"""Kernels for ATen's operators. Each is registered only where torch has none."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor

from .._aten import CONVERSIONS
from .._plugin.changes import add_kernels
from .._plugin.patches import Patch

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


def _conversions(*keys: str) -> list[tuple[Any, str, Any]]:
    return [(op, key, kernel) for op, kernel in CONVERSIONS.items() for key in keys]


FEATURES = {
    "gradients of ATen's conversions": [
        Patch(
            "torch.ops.aten",
            # The per-device keys are free. The plain Autograd key holds ATen's "not implemented" kernel.
            add_kernels(_conversions("AutogradCPU", "AutogradCUDA", "AutogradXPU", "AutogradMPS")),
            "Its two jagged conversions lack gradients, and most dtypes and ranks.",
        )
    ],
    "NJTs on MPS and XPU": [
        Patch(
            "torch.ops.aten",
            add_kernels(
                [*_conversions("MPS", "XPU"), (torch.ops.aten._assert_async.msg, "MPS", assert_async_on_mps)]
            ),
            "The conversions, and `_assert_async` on MPS, get a kernel where torch has none.",
        )
    ],
}
