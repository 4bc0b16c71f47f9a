"""Turns a Metal template into an Inductor node. Producers are inlined through ``fetch``."""

from __future__ import annotations

import textwrap
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import KernelArgs
from torch._inductor.virtualized import V

from inductor_nt._kernels import metal_text
from inductor_nt._kernels.launch import Decline, Kernel
from inductor_nt._kernels.text import kernel_name, template

from ..ir.builder import Box, Size
from ..ir.held import read_through
from ..ir.operand import GraphOperand
from . import nodes
from .metal_scalars import Scalars, expression

# Of Metal's 31 buffers, a kernel keeps seven: out, offsets, lengths, partials, errors and two lists of scalars.
_MOST_INLINED_BUFFERS = 24


def add_node(kernel: Kernel) -> list[Box]:
    """A template sees its threadgroup as `item` and `block`, and its thread as `lane`."""
    if V.graph.cpp_wrapper:
        raise Decline("the C++ wrapper passes Metal kernels no buffer for errors")
    context = metal_text.variables(kernel)
    for operand in nodes.inlined(kernel).values():
        if len(operand.buffers()) > _MOST_INLINED_BUFFERS:
            operand.compute_first()

    def emit(node: Box) -> None:
        writer = _Kernel(node, kernel)
        writer.call(writer.source(context | nodes.variables(kernel)))

    return nodes.GeneratedKernel(kernel, emit).results()


class _Kernel:
    def __init__(self, node: Box, kernel: Kernel) -> None:
        self.node = node
        self.kernel = kernel
        self.args = KernelArgs()
        self.headers = {"error", "utils"}  # MetalOverrides adds to the current kernel's.

    def value(self, size: Size) -> str:
        return expression(size, self.args)

    def pointer(self, name: str, tensor: Box) -> str:
        offset = tensor.get_layout().offset
        start = self.args.input(tensor.get_name()) + ("" if offset == 0 else f" + {self.value(offset)}")
        return f"device const {metal_text.TYPES[tensor.get_dtype()]}* {name} = {start};"

    def fetch(self, result: str, operand: GraphOperand, *axes: str, sequence: str | None = None) -> str:
        """A statement that sets `result` to one element. The last axis counts through all remaining dims."""
        scalars = Scalars(self.args)
        if len(axes) == len(operand.size):
            index = [scalars.axis(*axis) for axis in zip(axes, operand.size)]
        else:
            index = [scalars.axis(axes[0], operand.size[0])]
            index += operand.unflatten(scalars.axis(axes[1], operand.width))
        known = sequence and scalars.axis(sequence, sympy.Integer(2**31))
        with V.set_kernel_handler(self), V.set_ops_handler(scalars), read_through(scalars.variable):
            scalars.code.writeline(f"{result} = {operand.load(index, known)};")
        body = textwrap.indent(scalars.code.getvalue(), "    ")
        return f"do {{\n{body}}} while (false);" if scalars.can_fail else f"{{\n{body}}}"

    def source(self, context: dict[str, Any]) -> str:
        body = template(self.kernel.template, "metal").render(  # First, because it finds the arguments.
            context,
            value=self.value,
            pointer=self.pointer,
            stride_of=lambda buffer, dim: self.value(nodes.stride(buffer, dim)),
            fetch=self.fetch,
        )
        inputs = (f"{_pointer_type(outer)} {inner}" for outer, inner in self.args.input_buffers.items())
        integers, floats = self._symbols()
        return metal_text.source(self.kernel, body, inputs, integers.values(), floats.values(), self.headers)

    def _symbols(self) -> tuple[dict[sympy.Symbol, str], dict[sympy.Symbol, str]]:
        integers = {symbol: name for symbol, name in self.args.sizevars.items() if symbol.is_integer}
        return integers, {
            symbol: name for symbol, name in self.args.sizevars.items() if symbol not in integers
        }

    def call(self, source: str) -> None:
        wrapper = V.graph.wrapper_code
        if source not in wrapper.src_to_kernel:
            name = wrapper.src_to_kernel[source] = f"mps_segment_{wrapper.next_kernel_suffix()}"
            entry = kernel_name(self.kernel.template)
            wrapper.define_kernel(name, f"torch.mps.compile_shader('''\n{source}\n''').{entry}", gpu=False)
        for symbol in self.args.sizevars:
            wrapper.ensure_size_computed(symbol)
        lists = [f"[{', '.join(map(wrapper.codegen_sizevar, group))}]" for group in self._symbols() if group]
        arguments = [
            *(x.get_name() for x in (self.node, *self.node.later.values())),
            *self.args.input_buffers,
            *lists,
        ]
        threads, items, blocks = self.kernel.constants["THREADS"], self.kernel.items, self.kernel.blocks
        grid = ", ".join(wrapper.codegen_sizevar(sympy.Max(extent, 1)) for extent in (blocks, items))
        wrapper.writeline(
            f"{wrapper.src_to_kernel[source]}({', '.join(arguments)}, threads=[{threads}, {grid}], "
            f"group_size=[{threads}, 1, 1], error_buf_idx={len(arguments)})"
        )


def _pointer_type(name: str) -> str:
    dtype = V.graph.get_dtype(name)
    if dtype == torch.float64:  # A Python float, which torch copies from the host as float32.
        return "constant float*"
    return f"device const {metal_text.TYPES[dtype]}*"
