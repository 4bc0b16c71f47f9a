"""Run-time errors that do not end the process.

An exception cannot leave an OpenMP region, so on the CPU a failed assertion inside a kernel aborts. There the
condition is computed first and raised from the wrapper. A GPU asserts on the device, without a sync.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V


class _RaiseIf(ir.ExternKernel):
    """Raises from the wrapper if a CPU scalar is true."""

    def __init__(self, failed: Any, error: type[Exception], message: str) -> None:
        inputs = self.unwrap_storage([self.realize_input(failed)])
        super().__init__(None, ir.NoneLayout(device=failed.get_device()), inputs)
        self.error, self.message = error, message
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return False

    def has_side_effects(self) -> bool:
        return True

    def codegen(self, wrapper: Any) -> None:
        failed = self.inputs[0].codegen_reference()
        if V.graph.cpp_wrapper:
            wrapper.codegen_tensor_item(torch.bool, failed, f"{self.name}_failed")
            wrapper.writeline(f'if ({self.name}_failed) throw std::runtime_error("{self.message}");')
        else:
            wrapper.writeline(f"if {failed}: raise {self.error.__name__}({self.message!r})")


def raise_if(failed: Any, error: type[Exception], message: str) -> list[str]:
    """Fail if the boolean scalar `failed` is true. Returns the names to pass to `after`."""
    if failed.get_device().type == "cpu":
        return [_RaiseIf(failed, error, message).get_name()]
    lowering.lowerings[torch.ops.aten._assert_async.msg](lowering.logical_not(failed), message)
    return []


@contextmanager
def after(checks: Sequence[str]) -> Iterator[None]:
    """The kernels made inside run only once `checks` have passed."""
    first = len(V.graph.operations)
    yield
    for operation in V.graph.operations[first:]:
        V.graph.additional_buffer_deps[operation.get_operation_name()].update(checks)
