"""Reductions of each sequence, and what is built on them."""

from __future__ import annotations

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
    return _first_extreme(values, offsets, lengths, largest=True)


def argmin(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (B, ...): the first position of each minimum. An empty sequence gives 0."""
    return _first_extreme(values, offsets, lengths, largest=False)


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


def _first_extreme(values: Tensor, offsets: Tensor, lengths: Tensor | None, largest: bool) -> Tensor:
    ties = _primitives.segment_ties(values.detach(), offsets, lengths, largest)
    rows = along_rows(torch.arange(values.shape[0], device=values.device), values)
    nowhere = torch.iinfo(torch.int64).max
    first = amin(torch.where(ties > 0, rows, nowhere), offsets, lengths=lengths)
    return torch.where(first == nowhere, 0, first - along_rows(offsets[:-1], first))
