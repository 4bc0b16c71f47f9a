"""Public functions that take or return an NJT. Dynamo traces these, so they keep to what it supports."""

from __future__ import annotations

import torch
from torch import Tensor

from . import ops
from ._layout.checks import check_indices, check_rank
from ._primitives.offsets.op import offsets_of


def positions(x: Tensor) -> Tensor:
    """Each element's position along the ragged dim of `x`: an int64 NJT of shape (B, j) with the same j."""
    if x.layout != torch.jagged:
        raise TypeError(
            f"inductor_nt.positions: expected a tensor with layout torch.jagged, but got {x.layout}"
        )
    offsets, lengths = x.offsets(), x.lengths()  # type: ignore[attr-defined]
    total = x.values().shape[x._ragged_idx - 1]  # type: ignore[attr-defined]
    # Dynamo can read a hint of an NJT that the graph computed only as a tensor, and never sees the shortest length.
    longest = x._max_seqlen_tensor  # type: ignore[attr-defined]
    return torch.nested.nested_tensor_from_jagged(
        ops.positions(offsets, total, lengths=lengths),
        offsets,
        lengths,
        min_seqlen=None if torch.compiler.is_compiling() else x._maybe_min_seqlen,  # type: ignore[attr-defined]
        max_seqlen=None if longest is None else longest.shape[0],
    )


def from_padded(
    padded: Tensor, lengths: Tensor | None = None, *, mask: Tensor | None = None, total: int | None = None
) -> Tensor:
    """Pack a (B, S, ...) tensor into an NJT of shape (B, j, ...), with a gradient.

    Args:
        padded: The padded batch. The result's ``max_seqlen`` is S, so that padding it restores this shape.
        lengths: (B,) integers. Sequence ``b`` is ``padded[b, : lengths[b]]``.
        mask: In place of `lengths`: (B, S), true or nonzero where a row is kept, in any pattern.
        total: The number of rows kept. Without it, learning the number syncs with the host.
    """
    check_rank("padded", padded, 2)
    batch, width = padded.shape[:2]
    if mask is not None and lengths is None:
        if mask.shape != padded.shape[:2]:
            raise ValueError(
                f"inductor_nt.from_padded: expected a mask of shape {(batch, width)}, but got {tuple(mask.shape)}"
            )
        keep = mask.to(padded.device) != 0
        offsets = offsets_of(keep.sum(1))
        # Each cell is a sequence of one row or of none.
        values = ops.from_padded(padded.flatten(0, 1).unsqueeze(1), offsets_of(keep.flatten()), total)
    elif lengths is not None and mask is None:
        lengths = lengths.to(padded.device)
        check_indices("lengths", lengths, padded.device)
        offsets = offsets_of(lengths)
        torch._assert_async(
            ((lengths >= 0) & (lengths <= width)).all(),
            "inductor_nt.from_padded: lengths must lie between 0 and the padded width",
        )
        values = ops.from_padded(padded, offsets, total)
    else:
        raise ValueError("inductor_nt.from_padded: expected either lengths or mask")
    return torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=width)
