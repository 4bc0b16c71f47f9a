"""What the nodes of all three code generators share: their inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from inductor_nt._kernels.launch import Kernel, Output

from ..ir.builder import Box, Size


def contiguous_layout(device: torch.device, output: Output) -> Any:
    return ir.FixedLayout(device, output.dtype, [sympy.sympify(extent) for extent in output.size])


def device_of(kernel: Kernel) -> torch.device:
    return (kernel.sequences or next(iter(inlined(kernel).values()))).device


def inlined(kernel: Kernel) -> dict[str, Any]:
    """Its operands, which while compiling are `GraphOperand`s."""
    return dict(kernel.operands)


def dependencies(kernel: Kernel) -> tuple[list[Box], list[sympy.Expr]]:
    """The buffers and the size symbols that must exist before a kernel runs."""
    sequences = kernel.sequences
    buffers, symbols = (
        ([], []) if sequences is None else (sequences.tensors, [sequences.total, sequences.batch])
    )
    for operand in inlined(kernel).values():
        buffers += operand.buffers()
        symbols += operand.symbols()
    buffers += (buffer for buffer in kernel.buffers.values() if buffer is not None)
    return buffers, [*symbols, *map(sympy.sympify, kernel.scalars.values())]


def variables(kernel: Kernel) -> dict[str, Any]:
    """What a template sees, but for its hooks and constants."""
    return {
        **kernel.context,
        **kernel.operands,
        **kernel.buffers,
        **kernel.scalars,
        "sequences": kernel.sequences,
    }


def later_outputs(kernel: Kernel) -> dict[str, Box]:
    """A node is its first output. To Inductor the others are empty buffers, which it mutates."""
    return {
        name: lowering.empty_strided(
            list(size), ir.FlexibleLayout.contiguous_strides(size), dtype=dtype, device=device_of(kernel)
        )
        for name, (size, dtype) in list(kernel.outputs.items())[1:]
    } | dict(kernel.updates)


def keep(node: Box) -> None:
    """Inductor drops a first output that nothing reads, though the kernel that writes it runs for the others."""
    V.graph.removed_buffers.discard(node.get_name())


def stride(buffer: Box, dim: int) -> Size:
    return buffer.get_stride()[dim]


class GeneratedKernel(ir.ExternKernel):
    """A kernel that nothing fuses into. `emit(node)` defines and calls it, once layouts are final."""

    def __init__(self, kernel: Kernel, emit: Callable[[Any], None]) -> None:
        device, first = device_of(kernel), next(iter(kernel.outputs.values()), None)
        layout = ir.NoneLayout(device=device) if first is None else contiguous_layout(device, first)
        (buffers, symbols), self.later = dependencies(kernel), later_outputs(kernel)
        inputs = self.unwrap_storage([*buffers, *self.later.values()])
        super().__init__(None, layout, inputs, constant_args=symbols)
        self.emit = emit
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        nowhere = ir.NoneLayout(device=device)
        self.mutation_outputs = [ir.MutationOutput(nowhere, x, self) for x in self.later.values()]

    def results(self) -> list[Box]:
        """With no output, the node itself, so that others can wait for it."""
        return [ir.TensorBox.create(self), *self.later.values()] if self.should_allocate() else [self]

    def should_allocate(self) -> bool:
        return not isinstance(self.layout, ir.NoneLayout)

    def has_side_effects(self) -> bool:
        return not self.should_allocate()

    def codegen(self, wrapper: Any) -> None:
        if self.later and self.should_allocate():
            keep(self)
            wrapper.codegen_allocation(self)
        self.emit(self)
