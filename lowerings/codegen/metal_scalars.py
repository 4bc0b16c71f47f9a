"""Writes the Metal statements that compute one element of an operand."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import CSEVariable, KernelArgs
from torch._inductor.codegen.mps import MetalExprPrinter, MetalOverrides
from torch._inductor.dtype_propagation import DtypePropagationOpsHandler
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.utils import IndentedBuffer, sympy_index_symbol
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.value_ranges import ValueRanges

from inductor_nt._kernels.metal_text import TYPES, literal, report

from ..ir.builder import Index, Size, Value
from ..ir.held import Variable


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Kernels compute floats in float32. Python's floats arrive as float64, and are passed as float32."""
    return torch.float32 if dtype.is_floating_point else dtype


def expression(size: Size, args: KernelArgs, variables: Any = ()) -> str:
    """`size` as Metal. Its symbols, other than the kernel's own `variables`, become arguments."""
    size = sympy.sympify(size)
    symbols = sorted(size.free_symbols.difference(variables), key=str)
    return MetalExprPrinter().doprint(
        size.xreplace({symbol: sympy.Symbol(args.size(symbol), **symbol.assumptions0) for symbol in symbols})
    )


class Scalars(DefaultHandler):
    """Inductor's own MetalKernel leaves the kernel when a check fails, which would strand the other threads
    of the group at a barrier. These statements `break` instead, so they belong in a ``do ... while (false)``.
    """

    def __init__(self, args: KernelArgs) -> None:
        self.args = args
        self.code = IndentedBuffer()
        self.ranges: dict[sympy.Symbol, Size] = {}
        self.can_fail = False
        self._indices: set[sympy.Symbol] = set()
        self._known: dict[str, Value] = {}
        self._numbers = itertools.count()

    def axis(self, text: str, extent: Size) -> sympy.Symbol:
        symbol = self._index(self._define(text, torch.int64, "const long"))
        self.ranges[symbol] = extent
        return symbol

    def _index(self, variable: Value) -> sympy.Symbol:
        symbol = sympy_index_symbol(str(variable))
        self._indices.add(symbol)
        return symbol

    def _define(self, text: str, dtype: torch.dtype | None, declared: str = "auto") -> Value:
        if (line := f"{declared} {{}} = {text};") not in self._known:
            self._known[line] = self._variable(dtype)
            self.code.writeline(f"{declared} {self._known[line]} = {text};")
        return self._known[line]

    def _variable(self, dtype: torch.dtype | None) -> Value:
        return CSEVariable(f"tmp{next(self._numbers)}", ValueRanges.unknown(), dtype)

    def _text(self, index: Size) -> str:
        index = V.graph.sizevars.simplify_with_ranges(sympy.sympify(index), self.ranges)
        return expression(index, self.args, self._indices)

    def _require(self, condition: str, message: str) -> None:
        self.can_fail = True
        self.code.writeline(f"if (!({condition})) {{ {report(message)} break; }}")

    @contextmanager
    def _scope(self, opening: str) -> Iterator[None]:
        outer = dict(self._known)
        self.code.writeline(f"{opening} {{")
        with self.code.indent():
            yield
        self.code.writeline("}")
        self._known = outer

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = ops._unwrap(getattr(MetalOverrides(), name)(*args, **kwargs))
        if not isinstance(result, str):  # Written in terms of other ops.
            return result
        return self._define(result, getattr(DtypePropagationOpsHandler(), name)(*args, **kwargs))

    def constant(self, value: float, dtype: torch.dtype) -> Value:
        return self._define(literal(value, dtype), compute_dtype(dtype))

    def index_expr(self, index: Size, dtype: torch.dtype) -> Value:
        dtype = compute_dtype(dtype)
        return self._define(f"{TYPES[dtype]}({self._text(index)})", dtype)

    value_expr = index_expr

    def variable(self, held: Variable, index: Index) -> Value:
        return self._define(held.name, held.dtype)

    def load(self, name: str, index: sympy.Expr) -> Value:
        dtype = compute_dtype(V.graph.get_dtype(name))
        return self._define(f"{TYPES[dtype]}({self.args.input(name)}[{self._text(index)}])", dtype)

    def indirect_indexing(self, value: Value, size: Size, check: bool = True, wrap_neg: bool = True) -> Size:
        text = f"{value} < 0 ? {value} + ({self._text(size)}) : {value}" if wrap_neg else str(value)
        index = self._index(self._define(text, torch.int64, "const long"))
        if check:
            self.check_bounds(index, size, lower=True, upper=True)
        return index

    def check_bounds(self, index: sympy.Expr, size: Size, lower: bool, upper: bool) -> None:
        text = self._text(index)
        conditions = [f"0 <= {text}"] * lower + [f"{text} < {self._text(size)}"] * upper
        self._require(" && ".join(conditions) or "true", "index out of bounds")

    def device_assert_async(self, condition: Value, message: str) -> None:
        self._require(str(condition), message)

    def masked(self, mask: Value, body: Callable[[], Value], other: Any) -> Value:
        # The result is declared first, but its dtype is known only once the body has run.
        outer, self.code = self.code, IndentedBuffer()
        with self._scope(f"if ({mask})"):
            value = ops._unwrap(body())
            result = self._variable(compute_dtype(value.dtype))
            self.code.writeline(f"{result} = {value};")
        outer.writeline(f"{TYPES[result.dtype]} {result} = {literal(other, result.dtype)};")
        outer.splice(self.code)
        self.code = outer
        return result
