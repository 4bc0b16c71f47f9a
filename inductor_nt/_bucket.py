"""Batches in few sizes, which is what CUDA graphs need."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import ops


def bucket(x: Tensor, *, batch_multiple: int = 1) -> Tensor:
    """The NJT `x` with unused rows added, so that ``mode="reduce-overhead"`` replays a few recordings.

    Call it on each batch, outside the compiled function. Empty sequences are added until B is a multiple of
    `batch_multiple`. The result has no ``min_seqlen`` or ``max_seqlen``: each value would need its own recording.
    """
    if x.layout != torch.jagged:
        raise TypeError(f"inductor_nt.bucket: expected a tensor with layout torch.jagged, but got {x.layout}")
    njt: Any = x
    rows = njt._ragged_idx - 1
    values = x.values().movedim(rows, 0) if rows else x.values()
    values, offsets, *lengths = ops.bucket(
        values, njt.offsets(), lengths=njt.lengths(), batch_multiple=batch_multiple
    )
    values = values.movedim(0, rows) if rows else values
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths[0] if lengths else None, rows + 1)
