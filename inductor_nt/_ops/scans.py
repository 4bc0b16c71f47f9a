"""Running results along each sequence."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _primitives
from .._layout.dtypes import result_dtype


def cumsum(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (N, ...)"""
    result = result_dtype(torch.cumsum, values, dtype=dtype)
    return _primitives.segment_cumsum(values.to(result), offsets, lengths, False)
