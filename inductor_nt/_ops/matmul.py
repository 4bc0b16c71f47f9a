"""A matrix product for each sequence."""

from __future__ import annotations

from torch import Tensor

from .. import _primitives
from .._layout.dtypes import autocast_operand


def matmul(values: Tensor, dense: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, *heads, K) and (B, *heads, K, E) -> (N, *heads, E): ``sequence @ dense[b]``."""
    return _primitives.matmul(autocast_operand(values), autocast_operand(dense), offsets, lengths)


def contract(left: Tensor, right: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, *heads, K) and (N, *heads, E) -> (B, *heads, K, E): ``left.T @ right`` for each sequence."""
    return _primitives.contract(autocast_operand(left), autocast_operand(right), offsets, lengths)
