"""The primitives' eager implementations in Triton. No tensor is empty, and there is at least one sequence."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._layout.tiles import block, ceil_div
from . import blocks, launches
from .eager_kernel import Operand, Sequences, kernel
from .folds import FOLDS


def _sequences(offsets: Tensor, lengths: Tensor | None, total: int) -> Sequences:
    return Sequences(offsets.contiguous(), None if lengths is None else lengths.contiguous(), total)


def _run(op: str, offsets: Tensor, lengths: Tensor | None, *tensors: Tensor, **options: Any) -> Tensor:
    arguments = _sequences(offsets, lengths, tensors[0].shape[0]), *map(Operand, tensors)
    return getattr(launches, op)(kernel, getattr(blocks, op)(*arguments, **options), *arguments, **options)


def _matrix(values: Tensor) -> Tensor:
    return values if values.dim() == 2 else values.reshape(values.shape[0], -1)


def row_ids(offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    return launches.row_ids(kernel, _sequences(offsets, lengths, total))


def reduce(values: Tensor, offsets: Tensor, lengths: Tensor | None, fold: str, dtype: torch.dtype) -> Tensor:
    result = _run("reduce", offsets, lengths, _matrix(values), fold=FOLDS[fold], dtype=dtype)
    return result.view(*result.shape[:-1], *values.shape[1:])


def softmax(values: Tensor, offsets: Tensor, lengths: Tensor | None, log: bool) -> Tensor:
    return _run("softmax", offsets, lengths, _matrix(values), log=log).view(values.shape)


def cumsum(values: Tensor, offsets: Tensor, lengths: Tensor | None, reverse: bool) -> Tensor:
    return _run("cumsum", offsets, lengths, _matrix(values), reverse=reverse).view(values.shape)


def _one_head_dim(tensor: Tensor, matrix_dims: int) -> Tensor:
    return tensor.reshape(tensor.shape[0], -1, *tensor.shape[-matrix_dims:])


def matmul(values: Tensor, dense: Tensor, offsets: Tensor, lengths: Tensor | None) -> Tensor:
    result = _run("matmul", offsets, lengths, _one_head_dim(values, 1), _one_head_dim(dense, 2))
    return result.view(*values.shape[:-1], dense.shape[-1])


def contract(left: Tensor, right: Tensor, offsets: Tensor, lengths: Tensor | None) -> Tensor:
    result = _run("contract", offsets, lengths, _one_head_dim(left, 1), _one_head_dim(right, 1))
    return result.view(-1, *left.shape[1:], right.shape[-1])


def _as_words(bits: Tensor) -> Tensor:
    """Rows in the widest integers that divide them. Triton widens loads only for multiples of 16 elements."""
    if bits.stride(-1) == 1:
        counts = (bits.shape[-1], bits.storage_offset(), *bits.stride()[:-1])
        for dtype in (torch.int64, torch.int32, torch.int16):
            ratio = dtype.itemsize // bits.element_size()
            if ratio > 1 and not any(count % ratio for count in counts):
                return bits.view(dtype)
    return bits


def _move(template: str, height: int, words: Tensor, sequences: Sequences, **operands: Any) -> Tensor:
    width = words.shape[-1]
    elements = 8192 // max(words.element_size(), 4)
    columns = block(width, 1, 128)
    constants = {"ROWS": min(elements // columns, 512), "COLUMNS": columns, "WARPS": 4}
    programs = ceil_div(height, constants["ROWS"]) * ceil_div(width, columns)
    return kernel(template, programs, [height, width], words.dtype, sequences, operands, constants)


def from_padded(bits: Tensor, offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    """(B, S, width) integers -> (total, width)"""
    sequences, words = _sequences(offsets, lengths, total), _as_words(bits)
    ids = launches.row_ids(kernel, sequences)
    return _move("take.triton.jinja", total, words, sequences, padded=words, ids=ids).view(bits.dtype)


def to_padded(bits: Tensor, offsets: Tensor, lengths: Tensor | None, longest: int, fill: int) -> Tensor:
    """(N, width) integers -> (B * longest, width)"""
    sequences, words = _sequences(offsets, lengths, bits.shape[0]), _as_words(bits)
    filled = fill.to_bytes(bits.element_size(), "little", signed=True) * (words.itemsize // bits.itemsize)
    operands = {"values": words, "longest": longest, "fill": int.from_bytes(filled, "little", signed=True)}
    return _move("pad.triton.jinja", sequences.batch * longest, words, sequences, **operands).view(bits.dtype)
