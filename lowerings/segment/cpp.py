"""The C++ segment kernels, for the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from inductor_nt._layout.dtypes import accumulator
from inductor_nt._segment.folds import Fold

from ..ir.builder import Node, Size, in_memory, view
from ..ir.operand import Operand
from .cpp_kernel import cpp_kernel

if TYPE_CHECKING:
    from ..ir.sequences import Sequences


def check(sequences: Sequences) -> None:
    cpp_kernel("check.cpp.jinja", None, torch.int32, sequences, {})


def check_indices(index: Node, lowest: Size, size: Size) -> str:
    """Raises IndexError for an element outside `lowest` to `size`. Returns the name of the check."""
    operands = {"index": Operand(view(index, [index.get_numel()]))}
    context: dict[str, Any] = {"lowest": lowest, "limit": size, "wide": torch.int64}
    return cpp_kernel(
        "check_indices.cpp.jinja", None, torch.int64, None, operands, raises=IndexError, **context
    ).get_name()


def row_ids(sequences: Sequences) -> Node:
    return cpp_kernel("row_ids.cpp.jinja", [sequences.total], torch.int32, sequences, {})


def copy(source: Node, size: Sequence[Size], sequences: Sequences, padding_bits: int | None = None) -> Node:
    """``to_padded`` if there is a padding, else ``from_padded``, of a contiguous buffer."""
    buffer = in_memory(source)
    _, width, *trailing = size if padding_bits is not None else source.get_size()
    return cpp_kernel(
        "copy.cpp.jinja",
        size,
        source.get_dtype(),
        sequences,
        {},
        reads=[buffer],
        width=width,
        row_size=math.prod(trailing),
        padding=padding_bits,
    )


def reduce(values: Operand, sequences: Sequences, fold: Fold, dtype: torch.dtype) -> Node:
    empty = fold.empty(values.dtype)
    return cpp_kernel(
        "reduce.cpp.jinja",
        [*([2] if fold.paired else []), sequences.batch, *values.size[1:]],
        dtype,
        sequences,
        {"values": values},
        fuse_consumers=not fold.paired,
        fold=fold,
        wide=accumulator(values.dtype),
        # The lowest int64 has no literal.
        empty=f"{empty + 1}LL - 1" if isinstance(empty, int) and empty < 0 else repr(empty),
    )


def softmax(values: Operand, sequences: Sequences, log: bool) -> Node:
    wide = accumulator(values.dtype)
    return cpp_kernel(
        "softmax.cpp.jinja", values.size, values.dtype, sequences, {"values": values}, wide=wide, log=log
    )


def cumsum(values: Operand, sequences: Sequences, reverse: bool) -> Node:
    wide = accumulator(values.dtype)
    return cpp_kernel(
        "cumsum.cpp.jinja",
        values.size,
        values.dtype,
        sequences,
        {"values": values},
        wide=wide,
        reverse=reverse,
    )


def matmul(values: Operand, dense: Operand, sequences: Sequences) -> Node:
    size, operands = [*values.size[:2], dense.size[3]], {"values": values, "dense": dense}
    return cpp_kernel(
        "matmul.cpp.jinja", size, values.dtype, sequences, operands, wide=accumulator(values.dtype)
    )


def contract(left: Operand, right: Operand, sequences: Sequences) -> Node:
    size, operands = [sequences.batch, *left.size[1:], right.size[2]], {"left": left, "right": right}
    return cpp_kernel(
        "contract.cpp.jinja", size, left.dtype, sequences, operands, wide=accumulator(left.dtype)
    )
