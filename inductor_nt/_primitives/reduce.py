"""Reductions over each sequence, and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layout.checks import check_jagged
from .._layout.dtypes import accumulator
from . import reduce_eager
from .gather import broadcast, eager_broadcast
from .kernels import kernels_for
from .library import define, is_traced
from .row_ids.op import fill_outside


class _Saved(NamedTuple):
    """What a gradient formula works with."""

    offsets: Tensor
    lengths: Tensor | None
    total: int
    values: Tensor
    result: Tensor

    def spread(self, dense: Tensor) -> Tensor:
        return broadcast(dense, self.offsets, self.lengths, self.total)

    def reduce(self, values: Tensor, reduction: str) -> Tensor:
        return segment_reduce(values, self.offsets, self.lengths, reduction, accumulator(values.dtype))

    def values_or(self, fill: float) -> Tensor:
        return fill_outside(self.values, self.offsets, self.lengths, fill)


def _extreme_gradient(grad: Tensor, saved: _Saved, largest: bool) -> Tensor:
    """As for dense tensors, ties share the gradient, and a NaN result gives NaN."""
    values, grad = saved.values.detach(), grad.masked_fill(saved.result.isnan(), torch.nan)
    if is_traced(values) or saved.result.dtype != values.dtype:
        ties = segment_ties(values, saved.offsets, saved.lengths, largest)
        return saved.spread(grad) * (ties > 0) / ties.clamp(min=1).to(accumulator(grad.dtype))
    # Eager mode stored both values and result, so comparing them is exact. That takes fewer passes.
    at_peak = saved.spread(saved.result.detach()).eq_(values)
    shares = grad / saved.reduce(at_peak, "sum").clamp_(min=1)
    return saved.spread(shares.to(grad.dtype)).mul_(at_peak)


def _prod_gradient(grad: Tensor, saved: _Saved) -> Tensor:
    """The product of the other rows, without dividing by zero."""
    values = saved.values_or(1)
    is_zero = values == 0
    nonzero = values.masked_fill(is_zero, 1)
    product = saved.spread(saved.reduce(nonzero, "prod")) / nonzero
    other_zeros = saved.spread(saved.reduce(is_zero, "sum")) - is_zero.long()
    # Zero in value, but a lone zero among the other rows carries the second derivative.
    zeros = torch.where(is_zero, values, 0)
    lone_zero = saved.spread(saved.reduce(zeros, "sum")) - zeros
    factor = torch.where(other_zeros == 0, 1, torch.where(other_zeros == 1, lone_zero, 0))
    return saved.spread(grad) * (product * factor).conj()


def _logsumexp_gradient(grad: Tensor, saved: _Saved) -> Tensor:
    return saved.spread(grad) * (saved.values_or(0) - saved.spread(saved.result)).exp()


class _Reduction(NamedTuple):
    eager: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    gradient: Callable[[Tensor, _Saved], Tensor]


_REDUCTIONS = {
    "sum": _Reduction(reduce_eager.sum_, lambda grad, saved: saved.spread(grad)),
    "prod": _Reduction(reduce_eager.prod, _prod_gradient),
    "amax": _Reduction(reduce_eager.amax, partial(_extreme_gradient, largest=True)),
    "amin": _Reduction(reduce_eager.amin, partial(_extreme_gradient, largest=False)),
    "logsumexp": _Reduction(reduce_eager.logsumexp, _logsumexp_gradient),
}


def _check(values: Tensor, offsets: Tensor, lengths: Tensor | None, reduction: str) -> None:
    check_jagged(values, offsets, lengths)
    if reduction not in _REDUCTIONS:
        raise ValueError(
            f"inductor_nt: expected a reduction out of {list(_REDUCTIONS)}, but got {reduction!r}"
        )
    if reduction == "logsumexp" and not values.is_floating_point():
        raise TypeError(f"inductor_nt: logsumexp needs floating-point values, but got {values.dtype}")
    if reduction in ("amax", "amin") and values.is_complex():
        raise TypeError(f"inductor_nt: {reduction} needs real values, but got {values.dtype}")


def _fake(
    values: Tensor, offsets: Tensor, lengths: Tensor | None, reduction: str, dtype: torch.dtype
) -> Tensor:
    _check(values, offsets, lengths, reduction)
    return values.new_empty(offsets.shape[0] - 1, *values.shape[1:], dtype=dtype)


def _eager(
    values: Tensor, offsets: Tensor, lengths: Tensor | None, reduction: str, dtype: torch.dtype
) -> Tensor:
    _check(values, offsets, lengths, reduction)
    if kernels := kernels_for(offsets, values):
        wide = accumulator(values.dtype)
        if reduction == "logsumexp":
            peak, weight = kernels.reduce(values, offsets, lengths, "softmax", wide)
            return torch.where(peak.isinf(), peak, peak + weight.log()).to(dtype)
        stored = dtype if dtype == values.dtype else wide
        return kernels.reduce(values, offsets, lengths, reduction, stored).to(dtype)
    return _REDUCTIONS[reduction].eager(values, offsets, lengths).to(dtype).contiguous()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, offsets, lengths, ctx.reduction, _ = inputs
    ctx.total, ctx.dtype = values.shape[0], values.dtype
    ctx.save_for_backward(offsets, lengths, *((None, None) if ctx.reduction == "sum" else (values, output)))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, lengths, values, result = ctx.saved_tensors
    if ctx.reduction == "sum":
        grad = grad.to(ctx.dtype)  # While it is still small.
    gradient = _REDUCTIONS[ctx.reduction].gradient(grad, _Saved(offsets, lengths, ctx.total, values, result))
    return gradient.to(ctx.dtype), None, None, None, None


# (N, ...) -> (B, ...), accumulated in float32 or wider and returned as `dtype`. An empty sequence gives the
# reduction's identity; for amax and amin that is the lowest or highest finite value of the values' dtype.
segment_reduce = define(
    "segment_reduce(Tensor values, Tensor offsets, Tensor? lengths, str reduction, ScalarType dtype) -> Tensor",
    eager=_eager,
    fake=_fake,
    save=_save,
    backward=_backward,
)


def _ties_fake(values: Tensor, offsets: Tensor, lengths: Tensor | None, largest: bool) -> Tensor:
    _check(values, offsets, lengths, "amax")
    return values.new_empty(values.shape, dtype=torch.int32)


def _ties(values: Tensor, offsets: Tensor, lengths: Tensor | None, largest: bool) -> Tensor:
    peak = _eager(values, offsets, lengths, "amax" if largest else "amin", values.dtype)
    at_peak = (values == eager_broadcast(peak, offsets, lengths, values.shape[0])) | values.isnan()
    counts = _eager(at_peak, offsets, lengths, "sum", torch.int32)
    return eager_broadcast(counts, offsets, lengths, values.shape[0]).mul_(at_peak)


# For an element that is the extreme of its sequence (NaN beats any number): how many are. For the others, 0.
# One op, because comparing with a result from another kernel fails when that kernel rounded differently.
segment_ties = define(
    "segment_ties(Tensor values, Tensor offsets, Tensor? lengths, bool largest) -> Tensor",
    eager=_ties,
    fake=_ties_fake,
)
