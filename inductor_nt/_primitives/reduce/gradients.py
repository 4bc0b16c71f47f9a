"""The gradient of each fold."""

from __future__ import annotations

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ..._layout.sequences import Sequences
from ..library import is_traced
from .against import against, launcher_unless_watched


class Saved(Protocol):
    """What a gradient formula works with: the fold's input and result, and ops over the same sequences."""

    @property
    def sequences(self) -> Sequences: ...
    @property
    def values(self) -> Tensor: ...
    @property
    def result(self) -> Tensor: ...
    def spread(self, dense: Tensor) -> Tensor: ...
    def reduce(self, values: Tensor, reduction: str) -> Tensor: ...
    def shares(self, largest: bool) -> Tensor: ...
    def values_or(self, fill: float) -> Tensor: ...


def of_sum(grad: Tensor, saved: Saved) -> Tensor:
    return saved.spread(grad)


def of_extreme(grad: Tensor, saved: Saved, largest: bool) -> Tensor:
    """As for dense tensors, ties share the gradient, and a NaN result gives NaN."""
    values, grad = saved.values.detach(), grad.masked_fill(saved.result.isnan(), torch.nan)
    if is_traced(values) or saved.result.dtype != values.dtype:
        return saved.spread(grad) * saved.shares(largest)
    # Eager mode stored both values and result, so comparing them is exact. That takes fewer passes.
    if launch := launcher_unless_watched(saved.sequences, values, grad):
        at_peak_times = partial(against, launch, saved.sequences, values, saved.result, compares=True)
        return at_peak_times(grad / saved.reduce(at_peak_times(torch.ones_like(grad)), "sum").clamp_(min=1))
    at_peak = saved.spread(saved.result.detach()).eq_(values)
    shares = grad / saved.reduce(at_peak, "sum").clamp_(min=1)
    return saved.spread(shares.to(grad.dtype)).mul_(at_peak)


def of_prod(grad: Tensor, saved: Saved) -> Tensor:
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


def of_logsumexp(grad: Tensor, saved: Saved) -> Tensor:
    return saved.spread(grad) * (saved.values_or(0) - saved.spread(saved.result)).exp()
