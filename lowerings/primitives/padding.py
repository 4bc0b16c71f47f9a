"""Jagged to padded and back, as Pointwise IR that fuses with what comes before and after."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch._inductor.virtualized import ops
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from inductor_nt._kernels.launch import Output
from inductor_nt._primitives.padding.op import padding_as, padding_bits
from inductor_nt._primitives.padding.plan import cpp_copy

from ..codegen.launcher import GraphLauncher
from ..ir.builder import (
    Box,
    Index,
    Size,
    Value,
    as_index,
    full,
    in_memory,
    is_empty,
    load_if,
    pointwise,
    scalar,
)
from ..ir.sequences import GraphSequences
from .copies import is_plain_copy


def _bits(padding: Any, dtype: torch.dtype) -> int:
    with _disable_current_modes(), unset_fake_temporarily():
        return padding_bits(padding, dtype) % 2**64


def to_padded(values: Box, offsets: Box, lengths: Box | None, width: Size, padding: Any) -> Box:
    total, *trailing = values.get_size()
    sequences, dtype = GraphSequences(offsets, lengths, total), values.get_dtype()
    if not isinstance(padding, sympy.Expr) or padding.is_number:
        with _disable_current_modes(), unset_fake_temporarily():
            padding = padding_as(int(padding) if isinstance(padding, sympy.Integer) else padding, dtype)
    size = [sequences.batch, width, *trailing]
    if is_empty(*size):
        return full(values, size, 0)
    if not isinstance(padding, sympy.Expr) and not is_empty(total) and is_plain_copy(values):
        launch = GraphLauncher(sequences.device)
        return cpp_copy(
            launch, sequences, in_memory(values), Output(size, dtype), size, _bits(padding, dtype)
        )
    bounds, load = sequences.given_bounds(), values.make_loader()

    def body(index: Index) -> Value:
        sequence, position, *rest = index
        valid, start, end = bounds(sequence)
        if is_empty(total):
            return scalar(padding, dtype)
        row = ops.add(start, scalar(position))
        source = as_index(row, total)
        return load_if(
            ops.logical_and(valid, ops.lt(row, end)), lambda: load([source, *rest]), padding, dtype
        )

    return pointwise(values, size, body)


def from_padded(padded: Box, offsets: Box, lengths: Box | None, total: Size) -> Box:
    batch, width, *trailing = padded.get_size()
    size = [total, *trailing]
    if is_empty(batch, width, *size):
        return full(padded, size, 0)
    sequences = GraphSequences(offsets, lengths, total)
    if is_plain_copy(padded):
        launch, result = GraphLauncher(sequences.device), Output(size, padded.get_dtype())
        return cpp_copy(launch, sequences, in_memory(padded), result, padded.get_size())
    locate, load = sequences.locator(), padded.make_loader()

    def body(index: Index) -> Value:
        row, *rest = index
        inside, sequence = locate(row)
        position = ops.sub(scalar(row), sequences.start(sequence))
        # Both bounds, because bad offsets make any position possible.
        within = ops.logical_and(ops.ge(position, scalar(0)), ops.lt(position, scalar(width)))
        source = as_index(position, width)
        return load_if(
            ops.logical_and(inside, within), lambda: load([sequence, source, *rest]), 0, padded.get_dtype()
        )

    return pointwise(padded, size, body)
