"""Turns a Triton template into an Inductor node. Consumers fuse into it through ``store_output``."""

from __future__ import annotations

import functools
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.triton_utils import should_unwrap_unspec_arg
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.select_algorithm import SymbolicGridFn, TritonTemplateKernel
from torch._inductor.utils import Placeholder, sympy_index_symbol, triton_type
from torch._inductor.virtualized import V, ops
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._ordered_set import OrderedSet
from torch.utils._sympy.symbol import SymT, symbol_is_type

from inductor_nt._kernels.launch import Kernel
from inductor_nt._kernels.text import template
from inductor_nt._layout.checks import BAD_OFFSETS
from inductor_nt._layout.dtypes import accumulator

from ..ir.builder import Box, Size, Value
from ..ir.held import read_through
from ..ir.operand import GraphOperand
from . import nodes


def add_node(kernel: Kernel) -> list[Box]:
    sequences, outputs = kernel.sequences, list(kernel.outputs.values())
    (buffers, symbols), later = nodes.dependencies(kernel), nodes.later_outputs(kernel)
    buffers += later.values()
    # Doubled, because masked lanes count past the end.
    counts = [math.prod(x.size) for x in outputs] + [math.prod(x.size) for x in kernel.operands.values()]
    extent = 2 * sympy.Max(*(() if sequences is None else (sequences.total, sequences.batch)), *counts)
    # A dynamic Python int is passed in the index type too, and it need not be a size.
    numbers = free_symbols(list(map(sympy.sympify, symbols))) - free_symbols(extent)
    backed = [abs(x) for x in numbers if symbol_is_type(x, SymT.SIZE)]
    small = TritonScheduling.can_use_32bit_indexing(sympy.Max(extent, *backed), buffers)
    constants = {**kernel.constants, "INDEX_DTYPE": "tl.int32" if small else "tl.int64"}
    context = {**nodes.variables(kernel), **constants, "bad_offsets": repr(BAD_OFFSETS)}

    def make_kernel_render(node: Box, hint_override: int | None = None) -> tuple[Any, Callable[[], Any]]:
        if later:
            nodes.keep(node)
        writer = _Kernel(node, kernel.items * kernel.blocks, constants)
        hooks = {
            "fetch": writer.fetch,
            "pointer": writer.pointer,
            "stride_of": lambda buffer, dim: writer.text(nodes.stride(buffer, dim)),
            "value": writer.value,
            "output": lambda name=None: writer.pointer(later[name]) if name in later else writer.output(),
        }
        return writer, functools.partial(
            writer.render, template(kernel.template, "triton"), {**context, **hooks}
        )

    layout = nodes.contiguous_layout(nodes.device_of(kernel), outputs[0])
    node = ir.TritonTemplateBuffer(
        layout, buffers, make_kernel_render, mutated_inputs=list(later.values()) or None
    )
    node.subgraph_inps = symbols
    if not kernel.fuse_consumers:
        V.graph.no_fuse_buffer_names.add(node.get_name())
    return [ir.TensorBox.create(node), *later.values()]


@SymbolicGridFn
def _grid(programs: Size, meta: dict[str, Any]) -> tuple[Size, int, int]:
    return programs, 1, 1  # The other two dims stop at 65,535.


class _Kernel(TritonTemplateKernel):
    def __init__(self, node: Box, programs: Size, constants: dict[str, Any]) -> None:
        self._constants = constants
        defines = "".join(f"{name}: tl.constexpr = {value}\n" for name, value in constants.items())
        dtype = node.get_dtype()
        # Consumers are handed the result in this type, whatever the kernel accumulates in.
        handed = triton_type(accumulator(dtype) if dtype.is_floating_point else dtype)
        super().__init__(
            kernel_name=str(Placeholder.KERNEL_NAME),
            input_nodes=(),
            output_node=node,
            defines=defines,
            num_stages=constants.get("STAGES", 1),
            num_warps=constants["WARPS"],
            grid_fn=_grid,
            meta={**constants, "ACC_TYPE": handed},
            call_sizes=[programs],
            epilogue_fn=lambda result: V.ops.to_dtype(result, dtype, src_dtype=result.dtype),
        )

    @property
    def index_dtype(self) -> str:
        return self._constants["INDEX_DTYPE"]

    def store(self, *args: Any, **kwargs: Any) -> Any:
        """Inductor drops the template's mask from a store at a constant index, which is how it addresses a
        result of one element. Idle lanes would overwrite it. The mask for loads is always kept."""
        with self.mask_loads(self.template_mask, 0):
            return super().store(*args, **kwargs)

    def text(self, expression: Size) -> str:
        return self.kexpr(self.rename_indexing(sympy.sympify(expression)))

    def value(self, size: Size) -> str:
        """A size as a Triton scalar."""
        return f"tl.full([], {self.text(size)}, INDEX_DTYPE)"

    def pointer(self, tensor: Box) -> str:
        name, offset = self.args.input(tensor.get_name()), tensor.get_layout().offset
        return name if offset == 0 else f"({name} + {self.text(offset)})"

    def output(self) -> str:
        return self.args.output(self.output_node.get_name())

    def fetch(
        self,
        result: str,
        operand: GraphOperand,
        *axes: tuple[str, str, Sequence[str]],
        sequence: Any = None,
        for_dot: bool = False,
    ) -> str:
        """Lines that set `result` to a block of `operand`. Lanes that are masked off hold anything.

        Each axis is (index variable, mask variable, block shape). With fewer axes than dims, the last one
        counts through all remaining dims. `sequence` is the axis of the rows' sequences. With `for_dot`, the block
        has its full shape and the operand's dtype, and is zero where it is masked off.
        """
        with self.create_subgraph_body(f"fetch {len(self.subgraph_bodies)}"):
            handler = _Inliner(self, widen=not for_dot)
            index = [handler.axis(*axis) for axis in axes]
            if len(index) != len(operand.size):
                handler.ranges[index[1]] = operand.width
                index[1:] = operand.unflatten(index[1])
            axes_read = handler.sources(sum(index))
            with (
                V.set_ops_handler(handler),
                read_through(lambda x, _: handler.emit(x.name, x.dtype, axes_read)),
            ):
                value = ops._unwrap(operand.load(index, sequence and handler.axis(*sequence)))
            masks = [mask for _, mask, _ in axes if mask]
            # Indices drop out along dims of size 1 or stride 0, and a constant is not loaded at all.
            if for_dot and not (value is handler.loaded and set(masks) <= set(value.mask_vars)):
                value = f"tl.where({' & '.join(masks)}, {value}, 0).to({triton_type(operand.dtype)})"
            self.codegen_body()
            self.body.writeline(f"{result} = {value}")
            self.cse.invalidate(OrderedSet())
            return textwrap.dedent(self.body.getvalue()).strip()


class _Inliner(WrapperHandler):
    """Evaluates a Pointwise body on a template's own block. Each load keeps the smallest shape that it can."""

    def __init__(self, kernel: _Kernel, widen: bool) -> None:
        super().__init__(V.get_ops_handler())
        self.kernel = kernel
        self.widen = widen
        self.ranges: dict[sympy.Symbol, Size] = {}
        self.conditions: list[Value] = []
        self.rank = 0
        self.loaded: Value = None

    def axis(self, index: str, mask: str, shape: Sequence[str]) -> sympy.Symbol:
        self.rank = len(shape)
        variable = self.kernel.cse.generate(
            self.kernel.compute, index, dtype=self.index_type, shape=tuple(shape)
        )
        variable.mask_vars.update([mask] if mask else [])
        return sympy_index_symbol(str(variable))

    @property
    def index_type(self) -> torch.dtype:
        return torch.int32 if self.kernel.index_dtype == "tl.int32" else torch.int64

    def sources(self, index: sympy.Expr) -> list[Value]:
        known = self.kernel.cse.varname_map
        return [known[symbol.name] for symbol in sorted(index.free_symbols, key=str) if symbol.name in known]

    def emit(self, code: str, dtype: torch.dtype, sources: Sequence[Value]) -> Value:
        shape = ["1"] * self.rank
        for source in sources:
            for dim, extent in enumerate(reversed(source.shape), 1):
                shape[-dim] = str(extent) if str(extent) != "1" else shape[-dim]
        variable = self.kernel.cse.generate(self.kernel.compute, code, dtype=dtype, shape=tuple(shape))
        variable.mask_vars.update(mask for source in sources for mask in source.mask_vars)
        return variable

    def _mask(self, sources: Sequence[Value]) -> str:
        masks = sorted({mask for source in sources for mask in source.mask_vars})
        return " & ".join([*masks, *map(str, self.conditions)])

    def _block(self, index: Size) -> tuple[str, list[Value]]:
        index = V.graph.sizevars.simplify_with_ranges(sympy.sympify(index), self.ranges)
        sources, text = self.sources(index), self.kernel.text(index)
        return text if sources else f"tl.full({[1] * self.rank}, {text}, INDEX_DTYPE)", sources

    def load(self, name: str, index: sympy.Expr) -> Value:
        dtype, argument = V.graph.get_dtype(name), self.kernel.args.input(name)
        address, sources = self._block(index)
        sources += self.conditions
        if should_unwrap_unspec_arg(name):  # A CPU scalar, passed by value.
            code = f"tl.full({[1] * self.rank}, {argument}, {triton_type(dtype)})"
        else:
            mask = self._mask(sources)
            code = f"tl.load({argument} + ({address}){f', {mask}, other=0.0' if mask else ''})"
        if dtype == torch.bool:
            code += ".to(tl.int1)"
        elif dtype in (torch.float16, torch.bfloat16) and self.widen:
            code, dtype = code + ".to(tl.float32)", torch.float32
        self.loaded = self.emit(code, dtype, sources)
        return self.loaded

    def index_expr(self, index: Size, dtype: torch.dtype) -> Value:
        dtype = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        if not sympy.sympify(index).is_integer and not self.sources(sympy.sympify(index)):
            return self.emit(
                f"tl.full({[1] * self.rank}, {self.kernel.text(index)}, {triton_type(dtype)})", dtype, []
            )
        text, sources = self._block(index)
        return self.emit(f"({text}).to({triton_type(dtype)})", dtype, sources)

    value_expr = index_expr

    def indirect_indexing(
        self, value: Value, size: Size, check: bool = True, wrap_neg: bool = True
    ) -> sympy.Symbol:
        extent = self.kernel.text(size)
        if wrap_neg:
            value = self.emit(f"tl.where({value} < 0, {value} + {extent}, {value})", value.dtype, [value])
        if check:
            self._require(
                f"(0 <= {value}) & ({value} < {extent})",
                [value],
                f"index out of bounds: 0 <= index < {extent}",
            )
        return sympy_index_symbol(str(self.emit(f"{value}.to(INDEX_DTYPE)", self.index_type, [value])))

    def check_bounds(self, index: sympy.Expr, size: Size, lower: bool, upper: bool) -> None:
        text, sources = self._block(index)
        self._require(f"(0 <= {text}) & ({text} < {self.kernel.text(size)})", sources, "index out of bounds")

    def device_assert_async(self, condition: Value, message: str) -> None:
        self._require(str(condition), [condition], message)

    def _require(self, condition: str, sources: list[Value], message: str) -> None:
        mask = self._mask([*sources, *self.conditions])
        self.kernel.compute.writeline(
            f"tl.device_assert(({condition}){f' | ~({mask})' if mask else ''}, {message!r})"
        )

    def masked(self, mask: Value, body: Callable[[], Value], other: Any) -> Value:
        self.conditions.append(mask)
        result = ops._unwrap(body())
        self.conditions.pop()
        return ops._unwrap(ops.where(mask, result, ops.constant(other, result.dtype)))
