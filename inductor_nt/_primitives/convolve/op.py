"""A depthwise convolution along each sequence, and the correlation that is its weights' gradient.

Both take `values` in one layout and have a row of results for each row of a `target` layout. Position p there
meets, through tap k, position ``(p * stride + k * dilation - padding) / spread`` of the values, if that is a whole
number within the sequence. Weights are (taps + 1, C), and their last row is the bias.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._kernels.choice import launcher_for
from ..._kernels.launch import Decline
from ..._layout.checks import check_batch, check_jagged, check_offsets, check_size
from ..._layout.dtypes import accumulator
from ..._layout.rows import take_rows, zero_rows_
from ..._layout.sequences import Sequences
from ..library import define
from .plan import CONVOLVE, Taps

_LAYOUTS = "Tensor offsets, Tensor? lengths, Tensor target, Tensor? target_lengths"
_STEPS = "int stride, int spread, int dilation, int padding"


def _checked(
    values: Tensor, other: Tensor, layouts: Any, total: int, taps: Taps
) -> tuple[Sequences, Sequences]:
    offsets, lengths, target_offsets, target_lengths = layouts
    source = Sequences(offsets, lengths, values.shape[0])
    target = Sequences(target_offsets, target_lengths, total)
    check_jagged(values, *source[:2])
    check_offsets(*target[:2], values.device)
    check_batch("the target", target.offsets[1:], source.offsets)
    check_size("total", total)
    if values.dim() != 2 or other.dim() != 2 or values.shape[1] != other.shape[1] or min(taps[:4]) < 1:
        raise ValueError(f"inductor_nt: cannot convolve shapes {values.shape} and {other.shape} with {taps}")
    return source, target


def _met(values: Tensor, source: Sequences, target: Sequences, taps: Taps) -> Iterator[Tensor]:
    """For each tap, the row of the values that each row of the target meets, or zeros."""
    ids, position, inside = target.locate()
    if source.batch > 0:
        starts, ends = (bound[ids] for bound in source.bounds())
        for tap in range(taps.count):
            at = position * taps.stride + (tap * taps.dilation - taps.padding)
            rows = starts + at // taps.spread
            yield take_rows(values, rows, inside & (at >= 0) & (at % taps.spread == 0) & (rows < ends))


def _by_kernel(source: Sequences, target: Sequences, taps: Taps, **tensors: Tensor) -> Tensor | None:
    if target.total > 0 and (launch := launcher_for(target, *tensors.values())):
        operands = {name: launch.operand(x) for name, x in tensors.items()}
        try:
            return CONVOLVE(
                launch, target, source=[x.contiguous() for x in source.tensors], taps=taps, **operands
            )
        except Decline:
            pass
    return None


def _convolve_fake(values: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    _checked(values, weight, rest[:4], rest[4], Taps(weight.shape[0] - 1, *rest[5:]))
    return values.new_empty(rest[4], values.shape[1])


def _convolve(values: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    taps = Taps(weight.shape[0] - 1, *rest[5:])
    source, target = _checked(values, weight, rest[:4], rest[4], taps)
    if (result := _by_kernel(source, target, taps, values=values, weight=weight)) is not None:
        return result
    weight = weight.to(accumulator(values.dtype))
    result = weight[-1].repeat(target.total, 1)
    for rows, factor in zip(_met(values, source, target, taps), weight):
        result.addcmul_(rows, factor)
    return zero_rows_(result, target.owners()[1]).to(values.dtype)


def _correlate_fake(values: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    _checked(values, grad, rest[:4], grad.shape[0], Taps(*rest[4:]))
    return values.new_empty(rest[4] + 1, values.shape[1], dtype=accumulator(values.dtype))


def _correlate(values: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    taps = Taps(*rest[4:])
    source, target = _checked(values, grad, rest[:4], grad.shape[0], taps)
    if (parts := _by_kernel(source, target, taps, values=values, grad=grad)) is not None:
        return parts.sum(0)
    grad = zero_rows_(grad.to(accumulator(values.dtype), copy=True), target.owners()[1])
    result = grad.new_zeros(taps.count + 1, grad.shape[1])
    for tap, rows in enumerate(_met(values, source, target, taps)):
        result[tap] = (rows * grad).sum(0)
    result[-1] = grad.sum(0)
    return result


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.steps = inputs[7:]


def _transposed(grad: Tensor, weight: Tensor, layouts: list[Tensor], total: int, steps: Any) -> Tensor:
    """The gradient of the values: the same op from the target back, with the taps in reverse."""
    taps = Taps(weight.shape[0] - 1, *steps)
    weight = torch.cat([weight[:-1].flip(0), torch.zeros_like(weight[-1:])])
    padding = (taps.count - 1) * taps.dilation - taps.padding
    back = *layouts[2:], *layouts[:2]
    return segment_convolve(grad, weight, *back, total, taps.spread, taps.stride, taps.dilation, padding)


def _convolve_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, weight, *layouts = ctx.saved_tensors
    of_values = of_weight = None
    if ctx.needs_input_grad[0]:
        of_values = _transposed(grad, weight.conj(), layouts, values.shape[0], ctx.steps)
    if ctx.needs_input_grad[1]:
        of_weight = segment_correlate(values.conj(), grad, *layouts, weight.shape[0] - 1, *ctx.steps)
    return of_values, of_weight, *[None] * 9


def _correlate_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    values, grad, *layouts = ctx.saved_tensors
    of_values = _transposed(grad.conj(), weight, layouts, values.shape[0], ctx.steps)
    of_grad = segment_convolve(values.conj(), weight, *layouts, grad.shape[0], *ctx.steps)
    return of_values, of_grad, *[None] * 9


# (N, C) -> (total, C). It checks the target, and only keeps within the values whatever their offsets are.
segment_convolve = define(
    f"segment_convolve(Tensor values, Tensor weight, {_LAYOUTS}, SymInt total, {_STEPS}) -> Tensor",
    eager=_convolve,
    fake=_convolve_fake,
    save=_save,
    backward=_convolve_backward,
)
# (N, C) and (total, C) -> (taps + 1, C), in float32 or wider: the sum over all rows of what each weight meets.
segment_correlate = define(
    f"segment_correlate(Tensor values, Tensor grad, {_LAYOUTS}, int taps, {_STEPS}) -> Tensor",
    eager=_correlate,
    fake=_correlate_fake,
    save=_save,
    backward=_correlate_backward,
)
