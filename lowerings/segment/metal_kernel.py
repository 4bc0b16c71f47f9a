"""Turns a Metal template into an Inductor node. Producers are inlined through ``fetch``."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.common import KernelArgs
from torch._inductor.codegen.mps import DTYPE_TO_METAL
from torch._inductor.virtualized import V

from inductor_nt._layout.checks import BAD_OFFSETS
from inductor_nt._layout.dtypes import accumulator
from inductor_nt._segment.text import templates_beside

from ..ir.builder import Node, Size
from ..ir.operand import Operand
from ..ir.registry import Decline
from .extern import GeneratedKernel, contiguous_layout
from .metal_scalars import Scalars, expression, literal, report

if TYPE_CHECKING:
    from ..ir.sequences import Sequences

_TEMPLATES = templates_beside(__file__)


class Launch(NamedTuple):
    """A grid of threadgroups. A template sees its own as `item` and `block`, and its thread as `lane`."""

    threads: int
    items: Size
    blocks: Size = 1


def metal_kernel(
    template: str,
    launch: Launch,
    size: Sequence[Size],
    dtype: torch.dtype,
    sequences: Sequences,
    operands: dict[str, Operand],
    constants: dict[str, int],
    **context: Any,
) -> Node:
    """`constants` become compile-time ints. `context` and the operands, by name, are for Jinja."""
    if V.graph.cpp_wrapper:
        raise Decline("the C++ wrapper passes Metal kernels no buffer for errors")
    for needed in (dtype, *(operand.dtype for operand in operands.values())):
        if needed not in DTYPE_TO_METAL:
            raise Decline(f"Inductor generates no Metal code for {needed}")
    wide = accumulator(next(iter(operands.values())).dtype if operands else dtype)
    context = {
        **context,
        **operands,
        "sequences": sequences,
        "constants": {**constants, "THREADS": launch.threads},
    }
    context |= {"wide": wide, "acc": DTYPE_TO_METAL[wide], "element": DTYPE_TO_METAL[dtype]}

    def emit(node: Node) -> None:
        kernel = _Kernel(node, launch)
        kernel.call(kernel.source(template, context))

    layout = contiguous_layout(sequences.device, dtype, size)
    return ir.TensorBox.create(GeneratedKernel(layout, sequences, operands.values(), emit))


class _Kernel:
    def __init__(self, node: Node, launch: Launch) -> None:
        self.node = node
        self.launch = launch
        self.args = KernelArgs()
        self.headers = {"error", "utils"}  # MetalOverrides adds to the current kernel's.

    def value(self, size: Size) -> str:
        return expression(size, self.args)

    def pointer(self, name: str, tensor: Node) -> str:
        offset = tensor.get_layout().offset
        start = self.args.input(tensor.get_name()) + ("" if offset == 0 else f" + {self.value(offset)}")
        return f"device const {DTYPE_TO_METAL[tensor.get_dtype()]}* {name} = {start};"

    def fetch(self, result: str, operand: Operand, *axes: str, sequence: str | None = None) -> str:
        """A statement that sets `result` to one element. The last axis counts through all remaining dims."""
        scalars = Scalars(self.args)
        if len(axes) == len(operand.size):
            index = [scalars.axis(*axis) for axis in zip(axes, operand.size)]
        else:
            index = [scalars.axis(axes[0], operand.size[0])]
            index += operand.unflatten(scalars.axis(axes[1], operand.width))
        known = sequence and scalars.axis(sequence, sympy.Integer(2**31))
        with V.set_kernel_handler(self), V.set_ops_handler(scalars):
            scalars.code.writeline(f"{result} = {operand.load(index, known)};")
        body = textwrap.indent(scalars.code.getvalue(), "    ")
        return f"do {{\n{body}}} while (false);" if scalars.can_fail else f"{{\n{body}}}"

    def source(self, template: str, context: dict[str, Any]) -> str:
        hooks = {"value": self.value, "pointer": self.pointer, "fetch": self.fetch, "literal": literal}
        context = {**context, **hooks, "report_bad_offsets": report(BAD_OFFSETS)}
        body = _TEMPLATES.get_template(template).render(context)  # First, because it finds the arguments.
        integers, floats = self._symbols()
        return _TEMPLATES.get_template("kernel.metal.jinja").render(
            context,
            name=template.partition(".")[0],
            headers=sorted(self.headers),
            inputs=[f"{_pointer_type(outer)} {inner}" for outer, inner in self.args.input_buffers.items()],
            integers=integers.values(),
            floats=floats.values(),
            body=body.strip(),
        )

    def _symbols(self) -> tuple[dict[sympy.Symbol, str], dict[sympy.Symbol, str]]:
        integers = {symbol: name for symbol, name in self.args.sizevars.items() if symbol.is_integer}
        return integers, {
            symbol: name for symbol, name in self.args.sizevars.items() if symbol not in integers
        }

    def call(self, source: str) -> None:
        wrapper = V.graph.wrapper_code
        if source not in wrapper.src_to_kernel:
            name = wrapper.src_to_kernel[source] = f"mps_segment_{wrapper.next_kernel_suffix()}"
            entry = source.partition("kernel void ")[2].partition("(")[0]
            wrapper.define_kernel(name, f"torch.mps.compile_shader('''\n{source}\n''').{entry}", gpu=False)
        for symbol in self.args.sizevars:
            wrapper.ensure_size_computed(symbol)
        # Metal allows 31 buffers, and a scalar counts as one. So scalars travel in lists.
        lists = [f"[{', '.join(map(wrapper.codegen_sizevar, group))}]" for group in self._symbols() if group]
        arguments = [self.node.get_name(), *self.args.input_buffers, *lists]
        threads, items, blocks = self.launch
        grid = ", ".join(wrapper.codegen_sizevar(sympy.Max(extent, 1)) for extent in (blocks, items))
        wrapper.writeline(
            f"{wrapper.src_to_kernel[source]}({', '.join(arguments)}, threads=[{threads}, {grid}], "
            f"group_size=[{threads}, 1, 1], error_buf_idx={len(arguments)})"
        )


def _pointer_type(name: str) -> str:
    dtype = V.graph.get_dtype(name)
    if dtype == torch.float64:  # A Python float, which torch copies from the host as float32.
        return "constant float*"
    return f"device const {DTYPE_TO_METAL[dtype]}*"
