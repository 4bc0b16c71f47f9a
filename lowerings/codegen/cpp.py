"""Turns a C++ template into an Inductor node.

The templates hold the loops over sequences. Inductor's own C++ back end writes, and vectorises, the loops
that evaluate a producer into a block of rows and the loops that apply consumers to a result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.codegen.cpp import CppKernelProxy, KernelGroup, ParallelDepth
from torch._inductor.codegen.cpp_template_kernel import CppTemplateKernel
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP, LocalBufferContext, cexpr_index
from torch._inductor.loop_body import LoopBody
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.utils import (
    Placeholder,
    parallel_num_threads,
    sympy_dot,
    sympy_index_symbol,
    sympy_index_symbol_with_prefix,
)
from torch._inductor.virtualized import V, ops
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._sympy.symbol import SymT

from inductor_nt._kernels.launch import Kernel, Output
from inductor_nt._kernels.text import template
from inductor_nt._layout.dtypes import accumulator

from ..ir.builder import Box, Index, Size, Value
from ..ir.held import Variable, read_through
from ..ir.operand import GraphOperand
from . import nodes

_CPU = torch.device("cpu")


def add_node(kernel: Kernel) -> list[Box]:
    """`wide` is the kernel's first operand's accumulator."""
    threads = config.cpp.threads if config.cpp.threads > 0 else "omp_get_max_threads()"
    wide = next((accumulator(x.dtype) for x in kernel.operands.values()), None)
    context = {"wide": wide, **nodes.variables(kernel), **kernel.constants, "thread_count": threads}

    def make_kernel_render(
        node: Box, flag_template_buffer_has_other_users: bool, epilogue_nodes: list[Box]
    ) -> tuple[Any, Callable[[], str]]:
        writer = _Kernel(node, epilogue_nodes, flag_template_buffer_has_other_users)
        return writer, lambda: writer.source(kernel.template, context)

    def emit(node: Box) -> None:
        with _Kernel(node, [], True) as writer:
            source = writer.source(kernel.template, context)
        with V.set_kernel_handler(writer):
            scheduled = [V.graph.scheduler.name_to_node[node.get_operation_name()]]
            name = V.graph.scheduler.get_backend(_CPU).define_kernel(source, scheduled, writer.args)
        if (raises := kernel.raises) is RuntimeError or V.graph.cpp_wrapper:
            return writer.call_kernel(name, node)
        wrapper = V.graph.wrapper_code
        wrapper.writeline(f"try: {name}({', '.join(map(str, writer.args.python_argdefs()[1]))})")
        found = f"from {raises.__module__} import {raises.__name__} as kind"
        wrapper.writeline(f"except RuntimeError as error: {found}; raise kind(*error.args) from None")

    if not kernel.fuse_consumers:
        return nodes.GeneratedKernel(kernel, emit).results()
    (output,) = kernel.outputs.values()
    node = _Fusable(nodes.contiguous_layout(_CPU, output), *nodes.dependencies(kernel), make_kernel_render)
    return [ir.TensorBox.create(node)]


class _Fusable(ir.CppTemplateBuffer):
    def __init__(
        self, layout: Any, buffers: list[Box], symbols: list[sympy.Expr], make_kernel_render: Any
    ) -> None:
        super().__init__(layout, buffers, make_kernel_render, template=None, choice=None)
        self.symbols = symbols

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> Any:
        find = free_unbacked_symbols if unbacked_only else free_symbols
        return super().get_free_symbol_uses(unbacked_only) | find(self.symbols)


class _Group(KernelGroup):
    def new_kernel(self, *args: Any, **kwargs: Any) -> Any:
        kernel = super().new_kernel(*args, **kwargs)
        stock_check = kernel.check_bounds

        def check_bounds(*args: Any, **kwargs: Any) -> None:
            """Torch 2.11 puts the check among the loads, but may name a variable that is declared after them."""
            with patch.object(kernel, "cse", kernel.cse.clone()):
                stock_check(*args, **kwargs)

        kernel.check_bounds = check_bounds  # Not a subclass: Inductor tells its kernels apart by exact type.
        return kernel


class _Kernel(CppTemplateKernel):
    def __init__(self, node: Box, consumers: list[Box], has_other_users: bool) -> None:
        super().__init__(str(Placeholder.KERNEL_NAME), parallel_num_threads())
        self.node = node
        self.consumers = consumers
        self.has_other_users = has_other_users

    def source(self, name: str, context: dict[str, Any]) -> str:
        hooks = ("value", "pointer", "output", "fetch", "finish", "after")
        context = {
            **context,
            **{hook: getattr(self, hook) for hook in hooks},
            "stride_of": lambda buffer, dim: self.value(nodes.stride(buffer, dim)),
            "ctype": DTYPE_TO_CPP.__getitem__,
            "kernel_name": self.kernel_name,
        }
        text = template(name, "cpp").render(context)
        return text.replace("<ARGUMENTS>", ", ".join(self.args.cpp_argdefs()[0]))

    def value(self, size: Size) -> str:
        return cexpr_index(self.rename_indexing(sympy.sympify(size)))

    def pointer(self, tensor: Box) -> str:
        return f"{self.args.input(tensor.get_name())} + {self.value(tensor.get_layout().offset)}"

    def output(self, name: str | None = None) -> str:
        buffer: Box = getattr(self.node, "later", {}).get(name, self.node)
        return self.args.output(buffer.get_name())

    def loops(
        self,
        size: Sequence[Size],
        body: Callable[[Index], None],
        local: tuple[str, torch.dtype] | None = None,
    ) -> str:
        """A serial loop nest that runs `body`. It may name one array that the template declares."""
        ranges = {
            sympy_index_symbol_with_prefix(SymT.INDEX, dim): sympy.sympify(extent)
            for dim, extent in enumerate(size)
        }
        with LocalBufferContext(self.args) as scope:
            if local:
                scope.add_local_buffer(
                    ir.Buffer(name=local[0], layout=nodes.contiguous_layout(_CPU, Output(size, local[1])))
                )
            traced = LoopBody(
                lambda index, _: body(index), (list(ranges), ()), ranges, list(ranges), ()
            ).merge_loops()
            group = _Group()
            group.args = self.args
            proxy = CppKernelProxy(group)
            proxy.codegen_loop_bodies([traced], [(tuple(traced.sizes[0]), ())])
            serial = ParallelDepth(parallel_depth=0, start_depth=0)
            with patch.object(proxy.loop_nest, "max_parallel_depth", lambda: serial):
                group.finalize_kernel(proxy, [])
            return group.loops_code.getvalue()

    def fetch(self, operand: GraphOperand, dtype: torch.dtype) -> str:
        """The body of a function that returns rows ``first`` to ``first + count`` as a contiguous block.

        That is the tensor's own memory if it has that form, and otherwise ``scratch``.
        """
        first, count, sequence = map(sympy_index_symbol, ("first", "count", "owner"))
        if operand.dtype == dtype and (found := operand.contiguous_buffer()):
            return f"return {self.args.input(found[0])} + {self.value(found[1] + first * operand.width)};"
        size = [count, *operand.size[1:]]

        def body(index: Index) -> None:
            with read_through(_read_array):
                value = operand.load([first + index[0], *index[1:]], sequence)
            ops.store("block_buf", _flat(size, index), ops.to_dtype(value, dtype, src_dtype=operand.dtype))

        return f"auto* block_buf = scratch.reserve(count * {self.value(operand.width)});\n{self.loops(size, body, ('block_buf', dtype))}return block_buf;"

    def finish(self, dtype: torch.dtype) -> str:
        """Code that takes the row of sequence ``owner`` from ``state``, of `dtype`, through the consumers."""
        name, (_, *size) = self.node.get_name(), self.node.get_size()
        inline = self._consumers_are_aligned()
        if inline and self.consumers and not self.has_other_users:
            self.removed_buffers.add(name)

        def body(index: Index) -> None:
            whole = [sympy_index_symbol("owner"), *index]
            address = _flat(self.node.get_size(), whole)
            result = ops.load("state", _flat(size, index))
            known = {name: ops.to_dtype(result, self.node.get_dtype(), src_dtype=dtype)}
            if name not in self.removed_buffers:
                ops.store(name, address, known[name])
            for consumer in self.consumers if inline else ():
                reindex = ir.View.dynamic_reshape_indexer(consumer.get_size(), self.node.get_size())
                with V.set_ops_handler(_Forwarded(V.get_ops_handler(), known)):
                    known[consumer.get_name()] = consumer.data.make_loader()(reindex(whole))
                ops.store(consumer.get_name(), address, known[consumer.get_name()])

        return self.loops(size, body, ("state", dtype))

    def after(self) -> str:
        """Code for the consumers that `finish` could not take."""
        if self._consumers_are_aligned():
            return ""
        return "".join(
            self.loops(node.get_size(), lambda index, node=node: node.get_store_function()(index))  # type: ignore[misc]
            for node in self.consumers
        )

    def _consumers_are_aligned(self) -> bool:
        """Whether each consumer is a plain map that keeps the result's elements in their order."""
        fused = {node.get_name() for node in (self.node, *self.consumers)}
        for node in self.consumers:
            accesses = node.get_read_writes()
            inner = [*accesses.writes, *(read for read in accesses.reads if read.name in fused)]
            if (
                type(node.data) is not ir.Pointwise
                or "masked" in node.data.inner_fn_opcount().used_ops  # Its body is traced apart.
                or not V.graph.sizevars.statically_known_equals(
                    math.prod(node.get_size()), self.node.get_numel()
                )
                or any(
                    sympy.expand(access.index - _flat(access.size, access.var_names)) != 0 for access in inner
                )
            ):
                return False
        return True


def _read_array(held: Variable, index: Index) -> Value:
    """The template's array has one row, or one for each row from ``first`` on."""
    scope = V.local_buffer_context
    if held.name not in scope.local_buffers:
        layout = nodes.contiguous_layout(_CPU, Output(held.size, held.dtype))
        scope.add_local_buffer(ir.Buffer(name=held.name, layout=layout))
    row = index[0] - sympy_index_symbol("first") if held.per_row else 0
    return ops.load(held.name, _flat(held.size, [row, *index[1:]]))


def _flat(size: Sequence[Size], index: Index) -> sympy.Expr:
    return sympy_dot(ir.FlexibleLayout.contiguous_strides(list(size)), list(index))


class _Forwarded(WrapperHandler):
    """Answers loads of buffers whose element was just computed."""

    def __init__(self, inner: Any, known: dict[str, Value]) -> None:
        super().__init__(inner)
        self.known = known

    def load(self, name: str, index: sympy.Expr) -> Value:
        return ops._unwrap(self.known[name]) if name in self.known else self._inner.load(name, index)
