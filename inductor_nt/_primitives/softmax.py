"""Softmax within each sequence."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._layout.checks import check_jagged
from .._layout.dtypes import accumulator
from .._layout.rows import take_rows, zero_rows_
from .._layout.sequences import owners
from . import reduce_eager
from .gather import broadcast
from .kernels import kernels_for
from .library import define
from .reduce import segment_reduce
from .row_ids.op import fill_outside


def _check(values: Tensor, offsets: Tensor, lengths: Tensor | None) -> None:
    check_jagged(values, offsets, lengths)
    if not values.is_floating_point():
        raise TypeError(f"inductor_nt: softmax needs floating-point values, but got {values.dtype}")


def _fake(values: Tensor, offsets: Tensor, lengths: Tensor | None, log: bool) -> Tensor:
    _check(values, offsets, lengths)
    return values.new_empty(values.shape)


def _eager(values: Tensor, offsets: Tensor, lengths: Tensor | None, log: bool) -> Tensor:
    _check(values, offsets, lengths)
    if kernels := kernels_for(offsets, values):
        return kernels.softmax(values, offsets, lengths, log)
    ids, inside = owners(offsets, lengths, values.shape[0])
    peak = reduce_eager.amax(values, offsets, lengths).to(accumulator(values.dtype))
    shifted = take_rows(-peak, ids, inside).add_(values)
    weights = shifted.exp() if log else shifted.exp_()
    sums = reduce_eager.sum_(weights, offsets, lengths)
    if log:
        result = shifted.sub_(take_rows(sums.log(), ids, inside))
    else:
        result = weights.div_(take_rows(sums, ids, inside))
    return zero_rows_(result, inside).to(values.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3], output)
    ctx.log = inputs[3]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, lengths, result = ctx.saved_tensors
    return softmax_gradient(grad, result, offsets, lengths, ctx.log), None, None, None


def softmax_gradient(
    grad: Tensor, result: Tensor, offsets: Tensor, lengths: Tensor | None, log: bool
) -> Tensor:
    total, wide = result.shape[0], accumulator(result.dtype)

    def sum_of(values: Tensor) -> Tensor:
        return broadcast(segment_reduce(values, offsets, lengths, "sum", wide), offsets, lengths, total)

    grad, output = grad.to(wide), result.to(wide)
    gradient = grad - output.exp() * sum_of(grad) if log else output * (grad - sum_of(grad * output))
    return fill_outside(gradient, offsets, lengths, 0).to(result.dtype)


segment_softmax = define(
    "segment_softmax(Tensor values, Tensor offsets, Tensor? lengths, bool log) -> Tensor",
    eager=_eager,
    fake=_fake,
    save=_save,
    backward=_backward,
)
