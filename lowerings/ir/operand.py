"""A tensor that a jagged kernel reads, with its producer inlined.

Inductor's own prologue fusion is for Triton only, and refuses a producer with two large inputs, which is the
usual kind in a backward pass. So a jagged kernel takes a Pointwise node before it has a buffer, and
evaluates it wherever it needs a row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.utils import sympy_index_symbol
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from .builder import Box, Index, Size, Value, typical, view

# These depend on the block structure of Inductor's own kernels.
_NOT_INLINED = {
    "bucketize",
    "load_seed",
    "rand",
    "randn",
    "randint64",
    "rand_eager",
    "inline_asm_elementwise",
}


def _is_scalar(read: Any) -> bool:
    """Whether it is the same element every time."""
    return isinstance(read, MemoryDep) and not read.is_indirect() and not read.index.has(*read.var_names)


class GraphOperand:
    """A `launch.Operand` in Inductor's IR."""

    def __init__(self, tensor: Box, row_ids: str | None = None) -> None:
        """`row_ids` names a buffer that need not be read where the kernel tells `load` the row's sequence."""
        self._tensor = tensor
        self.size = [sympy.sympify(size) for size in tensor.get_size()]
        self.dtype: torch.dtype = tensor.get_dtype()
        self.device: torch.device = tensor.get_device()
        self._row_ids = row_ids
        self._load = tensor.make_loader()
        if _NOT_INLINED.intersection(self._as_pointwise().inner_fn_opcount().used_ops):
            self.compute_first()

    def compute_first(self) -> None:
        """Give the producer a buffer after all."""
        self._tensor.realize()
        self._load = self._tensor.make_loader()

    @property
    def width(self) -> Size:
        """The number of elements in a row."""
        return sympy.sympify(math.prod(self.size[1:]))

    @property
    def typical(self) -> list[int]:
        return [typical(size) for size in self.size]

    @property
    def bytes_read(self) -> int:
        reads = (read for read in self._as_pointwise().get_reads() if not _is_scalar(read))
        return sum(V.graph.get_dtype(read.name).itemsize for read in reads)

    @property
    def streams(self) -> dict[Any, int]:
        names, size = self._as_pointwise().get_read_names(), math.prod(self.typical)
        return {x: V.graph.get_dtype(x).itemsize for x in names if typical(V.graph.get_numel(x)) >= size}

    def as_matrix(self) -> GraphOperand:
        return self  # The code generators split a column into the trailing dims, with `unflatten`.

    def stored(self, size: Sequence[Size]) -> GraphOperand:
        self._tensor.realize()
        return GraphOperand(view(self._tensor, size))

    def buffer(self) -> Box:
        return ir.ExternKernel.realize_input(self._tensor)

    def load(self, index: Index, sequence: Size = None) -> Value:
        if self._row_ids is None or sequence is None:
            return self._load(index)
        return _KnownSequence.run(lambda: self._load(index), self._row_ids, index[0], sequence)

    def unflatten(self, column: Size) -> list[Size]:
        """The index within a row of its element number `column`."""
        index, stride = [], sympy.S.One
        for size in reversed(self.size[2:]):
            index.append(ModularIndexing(column, stride, size))
            stride *= size
        return [FloorDiv(column, stride), *reversed(index)][: len(self.size) - 1]

    def _as_pointwise(self) -> Any:
        return ir.Pointwise(
            device=self.device,
            dtype=self.dtype,
            inner_fn=lambda index: self.load(index, sympy.S.Zero),
            ranges=self.size,
        )

    def buffers(self) -> list[Box]:
        names = self._as_pointwise().get_read_names()
        return [V.graph.graph_inputs_original.get(name) or V.graph.get_buffer(name) for name in names]

    def symbols(self) -> Iterable[sympy.Symbol]:
        return self._as_pointwise().get_free_symbol_uses()

    def contiguous_buffer(self) -> tuple[str, Size] | None:
        """The buffer and offset, if the operand is a contiguous run of one. Ask once layouts are final."""
        index = [
            sympy_index_symbol(f"i{dim}") if size != 1 else sympy.S.Zero for dim, size in enumerate(self.size)
        ]
        with V.set_ops_handler(probe := _Probe()):
            self._load(index)
        if len(probe.calls) != 1 or probe.calls[0][0] != "load":
            return None
        name, address = probe.calls[0][1]
        strides = ir.FlexibleLayout.contiguous_strides(self.size)
        ranges = {symbol: size for symbol, size in zip(index, self.size) if size != 1}
        address = V.graph.sizevars.simplify_with_ranges(address, ranges)
        offset = sympy.expand(address - sum(stride * i for stride, i in zip(strides, index)))
        return None if offset.free_symbols & set(ranges) else (name, offset)


class _Probe(WrapperHandler):
    def __init__(self) -> None:
        super().__init__(V.MockHandler())
        self.calls: list[tuple[str, tuple[Any, ...]]] = []

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls.append((name, args))
        return super()._default(name, args, kwargs)


class _KnownSequence(WrapperHandler):
    """Answers the load of one row's id with the sequence that the kernel is working on."""

    def __init__(self, inner: Any, *known: Any) -> None:
        super().__init__(inner)
        self.known = known

    @staticmethod
    def run(body: Callable[[], Value], *known: Any) -> Value:
        with V.set_ops_handler(_KnownSequence(V.get_ops_handler(), *known)):
            return body()

    def load(self, name: str, index: sympy.Expr) -> Value:
        row_ids, row, sequence = self.known
        if name == row_ids and index == row:
            return ops._unwrap(self._inner.index_expr(sequence, torch.int32))
        return self._inner.load(name, index)

    def masked(self, mask: Value, body: Callable[[], Value], other: Any) -> Value:
        # The body may be traced later, under another handler.
        return self._inner.masked(mask, lambda: self.run(body, *self.known), other)
