"""Matrix products with a jagged operand. Their gradients are written in one another."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._kernels.launch import Output
from ..._layout.checks import check_dense, check_jagged, check_rank
from ..._layout.sequences import Sequences
from ..planned import define_planned
from . import aten
from .plan import CONTRACT, MATMUL


def _check_operands(left: Tensor, right: Tensor, shapes: list[tuple[int, int]], ranks_match: bool) -> None:
    def message() -> str:
        return f"inductor_nt: cannot multiply operands of shapes {tuple(left.shape)} and {tuple(right.shape)}"

    torch._check_value(ranks_match, message)
    for expected, given in shapes:
        torch._check_value(expected == given, message)
    if left.dtype != right.dtype:
        raise TypeError(
            f"inductor_nt: expected operands of one dtype, but got {left.dtype} and {right.dtype}"
        )


def _matmul_result(sequences: Sequences, values: Tensor, dense: Tensor) -> Output:
    check_rank("values", values, 2)
    check_dense("the dense operand", dense, *sequences[:2], min_dim=3)
    shapes = list(zip(values.shape[1:], dense.shape[1:]))
    _check_operands(values, dense, shapes, dense.dim() == values.dim() + 1)
    return Output([*values.shape[:-1], dense.shape[-1]], values.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    left, right, offsets, lengths = inputs
    ctx.save_for_backward(
        left if right.requires_grad else None, right if left.requires_grad else None, offsets, lengths
    )


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, dense, *layout = ctx.saved_tensors
    return (
        None if dense is None else matmul(grad, dense.mH, *layout),
        None if values is None else contract(values.conj(), grad, *layout),
        None,
        None,
    )


# (N, *heads, K) @ (B, *heads, K, E) -> (N, *heads, E): each row times its sequence's matrix.
matmul = define_planned(
    "matmul(Tensor values, Tensor dense, Tensor offsets, Tensor? lengths) -> Tensor",
    result=_matmul_result,
    aten=aten.matmul,
    plan=MATMUL,
    save=_save,
    backward=_matmul_backward,
)


def _contract_result(sequences: Sequences, left: Tensor, right: Tensor) -> Output:
    check_rank("values", left, 2)
    check_jagged(right, *sequences[:2], min_dim=2)
    _check_operands(left, right, list(zip(left.shape[:-1], right.shape[:-1])), left.dim() == right.dim())
    return Output([sequences.batch, *left.shape[1:], right.shape[-1]], left.dtype)


def _contract_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, *layout = ctx.saved_tensors
    return (
        None if right is None else matmul(right.conj(), grad.mT, *layout),
        None if left is None else matmul(left.conj(), grad, *layout),
        None,
        None,
    )


# (N, *heads, K), (N, *heads, E) -> (B, *heads, K, E): for each sequence, left transposed times right.
contract = define_planned(
    "contract(Tensor left, Tensor right, Tensor offsets, Tensor? lengths) -> Tensor",
    result=_contract_result,
    aten=aten.contract,
    plan=CONTRACT,
    save=_save,
    backward=_contract_backward,
)
