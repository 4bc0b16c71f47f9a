"""The offsets and lengths of a jagged tensor, as lowerings use them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import sympy
import torch
from torch._inductor.virtualized import V, ops

from inductor_nt._layout.checks import BAD_OFFSETS, check_batch_limit
from inductor_nt._layout.sequences import Sequences
from inductor_nt._primitives.row_ids.plan import CHECK, ROW_IDS

from ..codegen.launcher import run
from .builder import Box, Index, Size, Value, as_index, full, in_memory, is_empty, scalar, typical
from .cache import per_graph
from .operand import GraphOperand

T = TypeVar("T")


def reads_row_ids(loops: Any) -> bool:
    ids = {node.get_name() for (what, _), node in per_graph("sequences").items() if what == "row ids"}
    return bool(ids) and not ids.isdisjoint(loops.get_read_names())


def _loader(tensor: Box) -> Callable[[Index], Value]:
    """Always a load. Inductor's own loader inlines an ``arange``, which no mask would stop at the batch's end."""
    name, offset = tensor.get_name(), tensor.get_layout().offset
    return lambda index: ops.load(name, offset + index[0])


class GraphSequences(Sequences):
    """`Sequences` in Inductor's IR. `offsets` and `lengths` are contiguous buffers.

    Nothing here trusts their contents: no kernel leaves its buffers, whatever they hold.
    """

    offsets: Box
    lengths: Box | None

    def __new__(cls, offsets: Box, lengths: Box | None, total: Size) -> GraphSequences:
        check_batch_limit(typical(offsets.get_size()[0] - 1))
        stored = in_memory(offsets), None if lengths is None else in_memory(lengths)
        return super().__new__(cls, *stored, sympy.sympify(total))

    @property
    def batch(self) -> Size:
        return sympy.sympify(self.offsets.get_size()[0] - 1)

    @property
    def device(self) -> torch.device:
        return self.offsets.get_device()

    @property
    def tensors(self) -> list[Box]:
        return super().tensors

    @property
    def mean_length(self) -> int:
        """When the graph was traced."""
        return math.ceil(typical(self.total) / max(typical(self.batch, unknown=64), 1))

    def _cache(self) -> tuple[dict[Any, Any], Any]:
        names = [tensor.get_name() for tensor in self.tensors]
        if any(name in V.graph.mutated_buffers for name in names):
            return {}, None
        key = (*names, *(tensor.get_layout().offset for tensor in self.tensors), self.batch, self.total)
        return per_graph("sequences"), key

    def _once(self, what: str, make: Callable[[], T]) -> T:
        cache, key = self._cache()
        if (what, key) not in cache:
            cache[what, key] = make()
        return cache[what, key]

    def row_ids(self) -> Box:
        """Each row's sequence, or -1, as int32. The kernel that computes them checks the offsets too."""
        if is_empty(self.batch, self.total):
            return full(self.offsets, [self.total], -1, torch.int32)
        return self._once("row ids", lambda: run(ROW_IDS, self))

    def row_ids_name(self) -> str | None:
        """The buffer that holds the row ids, if some op has asked for them."""
        cache, key = self._cache()
        return cache["row ids", key].get_name() if ("row ids", key) in cache else None

    def operand(self, tensor: Box) -> GraphOperand:
        """`tensor`, which has a row for each row, for a kernel that knows which sequence it is working on."""
        return GraphOperand(tensor, self.row_ids_name())

    def start(self, sequence: Size) -> Value:
        """As given, so only for a sequence that `row_ids` named."""
        return ops.to_dtype(_loader(self.offsets)([sequence]), torch.int64)

    def locator(self) -> Callable[[Size], tuple[Value, sympy.Expr]]:
        """For a kernel body: row -> (whether it has a sequence, that sequence or else 0)."""
        load = self.row_ids().make_loader()

        def locate(row: Size) -> tuple[Value, sympy.Expr]:
            sequence, zero = load([row]), scalar(0, torch.int32)
            # Widened, or its product with a stride would wrap in a tensor of more than 2**31 elements.
            index = ops.to_dtype(ops.maximum(sequence, zero), torch.int64)
            return ops.ge(sequence, zero), as_index(index, self.batch)

        return locate

    def checked_bounds(self) -> Callable[[Size], tuple[Value, Value]]:
        """For a kernel body: sequence -> (its first row, the row after its last), both 0 if they are bad."""
        given = self.given_bounds()

        def bounds(sequence: Size) -> tuple[Value, Value]:
            valid, start, end = given(sequence)
            return ops.where(valid, start, scalar(0)), ops.where(valid, end, scalar(0))

        return bounds

    def given_bounds(self) -> Callable[[Size], tuple[Value, Value, Value]]:
        """The same, but sequence -> (whether they are good, the two rows as they were given)."""
        # An exception inside an OpenMP region ends the process, so the CPU checks in a call of its own.
        in_kernel = self.device.type != "cpu"
        if not in_kernel:
            self._once("check", lambda: run(CHECK, self))

        def bounds(sequence: Size) -> tuple[Value, Value, Value]:
            zero, total = scalar(0), scalar(self.total)

            def read(tensor: Box, at: Size) -> Value:
                load = _loader(tensor)
                if not in_kernel:
                    return ops.to_dtype(load([at]), torch.int64)
                # Lanes past the end of a kernel reach the assertion too, and only a masked load is 0 in them.
                always = ops.eq(self.start(sequence), self.start(sequence))
                return ops.to_dtype(ops.masked(always, lambda: load([at]), 0), torch.int64)

            start, limit = read(self.offsets, sequence), read(self.offsets, sequence + 1)
            end = limit
            valid = ops.logical_and(ops.ge(start, zero), ops.le(limit, total))
            if self.lengths is not None:
                end = ops.add(start, read(self.lengths, sequence))
                valid = ops.logical_and(valid, ops.le(end, limit))
            valid = ops.logical_and(valid, ops.le(start, end))
            if in_kernel:
                ops.device_assert_async(valid, BAD_OFFSETS)
            return valid, start, end

        return bounds
