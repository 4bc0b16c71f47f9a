"""The Triton segment kernels as Inductor nodes, for CUDA and XPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from inductor_nt._primitives.kernels import HALF_OR_SINGLE
from inductor_nt._segment import blocks, launches
from inductor_nt._segment.folds import Fold

from ..ir.builder import Node
from ..ir.operand import Operand
from ..ir.registry import Decline
from . import autotune
from .triton_kernel import triton_kernel

if TYPE_CHECKING:
    from ..ir.sequences import Sequences


def _add(op: str, sequences: Sequences, *operands: Operand, **options: Any) -> Node:
    chosen = getattr(blocks, op)(sequences, *operands, **options)
    if autotune.is_wanted(sequences.device):
        chosen = autotune.search(op, chosen, sequences, operands, options)
    return getattr(launches, op)(triton_kernel, chosen, sequences, *operands, **options)


def row_ids(sequences: Sequences) -> Node:
    return launches.row_ids(triton_kernel, sequences)


def reduce(values: Operand, sequences: Sequences, fold: Fold, dtype: torch.dtype) -> Node:
    return _add("reduce", sequences, values, fold=fold, dtype=dtype)


def softmax(values: Operand, sequences: Sequences, log: bool) -> Node | None:
    if sequences.mean_length < 32:  # A program for each sequence would spend its time finding it.
        return None
    return _add("softmax", sequences, values, log=log)


def cumsum(values: Operand, sequences: Sequences, reverse: bool) -> Node:
    return _add("cumsum", sequences, values, reverse=reverse)


def _require_dot(dtype: torch.dtype) -> None:
    if dtype not in HALF_OR_SINGLE:
        raise Decline(f"Triton has no matrix product for {dtype} on every device")


def matmul(values: Operand, dense: Operand, sequences: Sequences) -> Node:
    _require_dot(values.dtype)
    return _add("matmul", sequences, values, dense)


def contract(left: Operand, right: Operand, sequences: Sequences) -> Node:
    _require_dot(left.dtype)
    return _add("contract", sequences, left, right)
