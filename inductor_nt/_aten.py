"""ATen's two jagged conversions in terms of ours, which gives them gradients, every dtype and every rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._layout.sequences import read_size
from ._primitives.padding.op import from_padded, to_padded


def jagged_to_padded(
    values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: float = 0.0
) -> Tensor:
    if not offsets or len(offsets) != len(max_lengths):
        raise ValueError(
            "inductor_nt: expected one offsets tensor and one maximum length for each jagged dim, "
            f"but got {len(offsets)} and {len(max_lengths)}"
        )
    for level, width in zip(reversed(offsets), reversed(max_lengths)):
        values = to_padded(values, level, None, width, padding_value)
    return values


def padded_to_jagged(dense: Tensor, offsets: Sequence[Tensor], total_L: int | None = None) -> Tensor:
    if not offsets:
        raise ValueError("inductor_nt: expected one offsets tensor for each jagged dim, but got none")
    if total_L is None:
        total_L = read_size(offsets[-1][-1])
    totals = [level.shape[0] - 1 for level in offsets[1:]]
    for level, total in zip(offsets, [*totals, total_L]):
        dense = from_padded(dense, level, None, total)
    return dense


CONVERSIONS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten._jagged_to_padded_dense_forward.default: jagged_to_padded,
    torch.ops.aten._padded_dense_to_jagged_forward.default: padded_to_jagged,
}
