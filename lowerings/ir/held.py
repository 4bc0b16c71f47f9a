"""Tensors that are in no buffer: the kernel that reads one holds its elements in a variable."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import sympy
import torch
from torch._inductor.virtualized import ops

from inductor_nt._layout.dtypes import widened

from .builder import Box, Index, Size, Value, pointwise
from .operand import GraphOperand


class Variable(NamedTuple):
    name: str
    dtype: torch.dtype
    size: Sequence[Size]
    per_row: bool  # Or else it is the same for all rows of a sequence.


_reader: ContextVar[Callable[[Variable, Index], Value] | None] = ContextVar("reader", default=None)


@contextmanager
def read_through(reader: Callable[[Variable, Index], Value]) -> Iterator[None]:
    """For a code generator, around the evaluation of an operand."""
    token = _reader.set(reader)
    try:
        yield
    finally:
        _reader.reset(token)


def held(name: str, dtype: torch.dtype, size: Sequence[Size], offsets: Box, per_row: bool = False) -> Box:
    """Only for elementwise ops, whose result becomes a `Formula`."""
    variable = Variable(name, widened(dtype), size, per_row)

    def body(index: Index) -> Value:
        if (reader := _reader.get()) is not None:
            return ops.to_dtype(reader(variable, index), dtype, src_dtype=variable.dtype)
        # For Inductor's analyses. They would fold a constant into its consumers.
        stand_in = ops.load(offsets.get_name(), sympy.S.Zero)
        return ops.to_dtype(stand_in, dtype, src_dtype=offsets.get_dtype())

    return pointwise(offsets, size, body, dtype)


class Formula(GraphOperand):
    """An operand that reads held tensors."""

    def compute_first(self) -> None:
        raise AssertionError("inductor_nt: a formula exists only inside its kernel")
