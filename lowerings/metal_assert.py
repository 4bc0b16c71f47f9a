"""Our device assertions in Inductor's own Metal kernels, which is how those check offsets.

Torch 2.11 has no assertions in Metal, and 2.13 puts the message in single quotes, which makes it a number.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch._inductor.codegen.mps import MetalKernel
from torch._inductor.virtualized import V

from inductor_nt._patches import Patches

from .builder import Value
from .segment.metal_scalars import report


def install(patches: Patches) -> None:
    stock = MetalKernel.device_assert_async

    def device_assert_async(kernel: Any, condition: Value, message: str) -> None:
        if not message.startswith("inductor_nt"):
            stock(kernel, condition, message)
        elif not V.graph.cpp_wrapper:  # It passes no buffer for errors.
            kernel.headers.add("error")
            kernel.compute.writeline(f"if (!{condition}) {report(message, buffer='error_buf')}")

    if "device_assert_async" in vars(MetalKernel):
        patches.set_attribute(MetalKernel, "device_assert_async", device_assert_async)
    else:
        patches.on_undo(partial(delattr, MetalKernel, "device_assert_async"))
        MetalKernel.device_assert_async = device_assert_async
