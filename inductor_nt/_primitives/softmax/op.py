"""Softmax within each sequence."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._kernels import replay
from ..._kernels.choice import launcher_for
from ..._kernels.launch import Output
from ..._layout.dtypes import accumulator
from ..._layout.rows import take_rows, zero_rows_
from ..._layout.sequences import Sequences
from ..library import is_traced
from ..planned import define_planned
from ..reduce import aten as folds
from ..reduce.op import broadcast, segment_reduce
from ..row_ids.op import fill_outside
from .plan import GRADIENT, SOFTMAX


def _result(sequences: Sequences, values: Tensor, log: bool) -> Output:
    if not values.is_floating_point():
        raise TypeError(f"inductor_nt: softmax needs floating-point values, but got {values.dtype}")
    return Output(values.shape, values.dtype)


def _aten(sequences: Sequences, values: Tensor, log: bool) -> Tensor:
    ids, inside = sequences.owners()
    peak = folds.amax(sequences, values).to(accumulator(values.dtype))
    shifted = take_rows(-peak, ids, inside).add_(values)
    weights = shifted.exp() if log else shifted.exp_()
    sums = folds.sum_(sequences, weights)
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


def _is_watched(*tensors: Tensor) -> bool:
    """Whether a tracer, a function transform or a second derivative has to see the gradient's formula."""
    return torch._C._are_functorch_transforms_active() or any(
        is_traced(x)
        or (torch.is_grad_enabled() and x.requires_grad)
        or forward_ad.unpack_dual(x).tangent is not None
        for x in tensors
    )


def softmax_gradient(
    grad: Tensor, result: Tensor, offsets: Tensor, lengths: Tensor | None, log: bool
) -> Tensor:
    total, wide = result.shape[0], accumulator(result.dtype)
    sequences = Sequences(offsets, lengths, total)
    if not _is_watched(grad, result) and (launch := launcher_for(sequences, grad, result)):
        return replay.run(GRADIENT, launch, sequences, [grad, result], log=log).view(result.shape)

    def sum_of(values: Tensor) -> Tensor:
        return broadcast(segment_reduce(values, offsets, lengths, "sum", wide), offsets, lengths, total)

    grad, output = grad.to(wide), result.to(wide)
    gradient = grad - output.exp() * sum_of(grad) if log else output * (grad - sum_of(grad * output))
    return fill_outside(gradient, offsets, lengths, 0).to(result.dtype)


segment_softmax = define_planned(
    "segment_softmax(Tensor values, Tensor offsets, Tensor? lengths, bool log) -> Tensor",
    result=_result,
    aten=_aten,
    plan=SOFTMAX,
    save=_save,
    backward=_backward,
)
