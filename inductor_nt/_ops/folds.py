"""Reductions of each sequence, and what is built on them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _primitives
from .._layout.dtypes import accumulator, result_dtype
from .._layout.sequences import along_rows, lengths_of


def sum(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (B, ...). An empty sequence gives 0."""
    result = result_dtype(torch.sum, values, dtype=dtype)
    return _primitives.segment_reduce(_cast(values, result), offsets, lengths, "sum", result)


def mean(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (B, ...). An empty sequence gives NaN."""
    result = result_dtype(torch.mean, values, dtype=dtype)
    sums = _primitives.segment_reduce(_cast(values, result), offsets, lengths, "sum", accumulator(result))
    return (sums / along_rows(lengths_of(offsets, lengths), sums)).to(result)


def var(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, correction: float = 1) -> Tensor:
    """(N, ...) -> (B, ...). A sequence of no more than `correction` rows gives NaN or infinity."""
    return _variance(values, offsets, lengths, correction).to(_real_dtype(values))


def std(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, correction: float = 1) -> Tensor:
    """The root of `var`."""
    return root(_variance(values, offsets, lengths, correction), 2).to(_real_dtype(values))


def _real_dtype(values: Tensor) -> torch.dtype:
    return values.real.dtype if values.is_complex() else values.dtype


def _variance(values: Tensor, offsets: Tensor, lengths: Tensor | None, correction: float) -> Tensor:
    squares = squared_deviations(values, offsets, lengths)
    counts = lengths_of(offsets, lengths).to(squares.dtype)
    return squares / along_rows((counts - correction).clamp(min=0), squares)


def squared_deviations(
    values: Tensor, offsets: Tensor, lengths: Tensor | None, dims: Sequence[int] = ()
) -> Tensor:
    """Their sum for each sequence, from its mean over the rows and over `dims` of a row, which keep a size of 1."""
    if values.is_complex():
        return squared_deviations(torch.view_as_real(values.resolve_conj()), offsets, lengths, dims).sum(-1)
    squares, means = _primitives.segment_moments(values, offsets, lengths)
    if not dims:
        return squares
    between = (means - means.mean(dims, keepdim=True)).square() * along_rows(
        lengths_of(offsets, lengths), means
    )
    return (squares + between).sum(dims, keepdim=True)


def root(sums: Tensor, order: float) -> Tensor:
    """With a zero gradient at zero, as the dense norm and std have."""
    zero = sums == 0
    safe = sums.masked_fill(zero, 1)
    return (safe.sqrt() if order == 2 else safe.pow(1 / order)).masked_fill(
        zero, 0 if order > 0 else math.inf
    )


def prod(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (B, ...). An empty sequence gives 1."""
    result = result_dtype(torch.prod, values, dtype=dtype)
    return _primitives.segment_reduce(_cast(values, result), offsets, lengths, "prod", result)


def amax(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (B, ...). An empty sequence gives the dtype's lowest finite value."""
    return _primitives.segment_reduce(values, offsets, lengths, "amax", values.dtype)


def amin(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (B, ...). An empty sequence gives the dtype's highest finite value."""
    return _primitives.segment_reduce(values, offsets, lengths, "amin", values.dtype)


def argmax(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (B, ...): the first position of each maximum. An empty sequence gives 0."""
    return _primitives.segment_reduce(values.detach(), offsets, lengths, "argmax", torch.int64)


def argmin(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (B, ...): the first position of each minimum. An empty sequence gives 0."""
    return _primitives.segment_reduce(values.detach(), offsets, lengths, "argmin", torch.int64)


def logsumexp(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (B, ...). An empty sequence gives -inf."""
    result = result_dtype(torch.logsumexp, values)
    # The gradient is computed from the result, so that is kept wide.
    wide = accumulator(result)
    return _primitives.segment_reduce(_cast(values, result), offsets, lengths, "logsumexp", wide).to(result)


def softmax(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (N, ...)"""
    result = result_dtype(torch.softmax, values, dtype=dtype)
    return _primitives.segment_softmax(values.to(result), offsets, lengths, False)


def log_softmax(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (N, ...)"""
    result = result_dtype(torch.log_softmax, values, dtype=dtype)
    return _primitives.segment_softmax(values.to(result), offsets, lengths, True)


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Reductions cast their input first. The kernels widen on their own, which saves a copy."""
    same_kind = accumulator(values.dtype) == accumulator(dtype)
    return values if same_kind and dtype == accumulator(dtype) else values.to(dtype)
