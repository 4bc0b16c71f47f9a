"""Running results along each sequence."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _primitives
from .._layout.dtypes import accumulator, result_dtype


def cumsum(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (N, ...)"""
    result = result_dtype(torch.cumsum, values, dtype=dtype)
    return _primitives.segment_cumsum(values.to(result), offsets, lengths, False)


def cumprod(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (N, ...)"""
    result = result_dtype(torch.cumprod, values, dtype=dtype)
    return _primitives.segment_scan(values.to(result), offsets, lengths, "prod")


def logcumsumexp(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (N, ...)"""
    # The gradient is computed from the result, so that is kept wide.
    wide = values.to(accumulator(values.dtype))
    return _primitives.segment_scan(wide, offsets, lengths, "logsumexp").to(values.dtype)


def cummax(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(N, ...) -> (N, ...) twice: the maximum so far, and the last position that had it."""
    positions = _primitives.segment_scan(values.detach(), offsets, lengths, "argmax")
    return _primitives.segment_scan(values, offsets, lengths, "amax"), positions


def cummin(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(N, ...) -> (N, ...) twice: the minimum so far, and the last position that had it."""
    positions = _primitives.segment_scan(values.detach(), offsets, lengths, "argmin")
    return _primitives.segment_scan(values, offsets, lengths, "amin"), positions
