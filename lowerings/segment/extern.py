"""A node for a kernel that we generate whole, and that nothing fuses into."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from ..ir.builder import Node, Size

if TYPE_CHECKING:
    from ..ir.operand import Operand
    from ..ir.sequences import Sequences


def contiguous_layout(device: torch.device, dtype: torch.dtype, size: Sequence[Size]) -> Any:
    return ir.FixedLayout(device, dtype, [sympy.sympify(extent) for extent in size])


def dependencies(
    sequences: Sequences | None, operands: Iterable[Operand]
) -> tuple[list[Node], list[sympy.Expr]]:
    """The buffers and the size symbols that must exist before a kernel runs."""
    buffers, symbols = (
        (list(sequences.tensors), [sequences.total, sequences.batch]) if sequences else ([], [])
    )
    for operand in operands:
        buffers += operand.buffers()
        symbols += operand.symbols()
    return buffers, symbols


class GeneratedKernel(ir.ExternKernel):
    """`emit(node)` defines and calls the kernel, once layouts are final. A NoneLayout means no output."""

    def __init__(
        self,
        layout: Any,
        sequences: Sequences | None,
        operands: Iterable[Operand],
        emit: Callable[[Any], None],
        reads: Sequence[Node] = (),
        sizes: Sequence[Size] = (),
    ) -> None:
        buffers, symbols = dependencies(sequences, operands)
        buffers += reads
        super().__init__(None, layout, self.unwrap_storage(buffers), constant_args=[*symbols, *sizes])
        self.emit = emit
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return not isinstance(self.layout, ir.NoneLayout)

    def has_side_effects(self) -> bool:
        return not self.should_allocate()

    def codegen(self, wrapper: Any) -> None:
        self.emit(self)
