"""Eager shortcuts for the usual batch on the CPU, whose sequences cover every row. There, looking costs no sync."""

from __future__ import annotations

import torch
from torch import Tensor

# A Python loop pays once each turn moves about this many elements.
_WORTH_A_TURN = 4096
# Gathering rows is quick. One copy for each sequence beats it only from about this many elements on.
_WORTH_A_COPY = 2**19


def sizes_of(offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor | None:
    """The sequences' lengths, if the offsets are valid and the batch is of that kind."""
    if not offsets.is_cpu or lengths is not None or total == 0:
        return None
    offsets = offsets.long()
    (lowest, highest), sizes = offsets.aminmax(), offsets.diff()
    is_packed = lowest.item() == 0 and highest.item() == total and sizes.min().item() >= 0
    return sizes if is_packed else None


def _slots(sizes: Tensor, width: int, total: int) -> Tensor:
    """Each row's place among the B x width rows of the padded form. No sequence is longer than `width`."""
    spare = width - sizes
    before = spare.cumsum(0).sub_(spare)
    return before.repeat_interleave(sizes, output_size=total).add_(torch.arange(total, device="cpu"))


def _plain_rows(tensor: Tensor) -> Tensor:
    """Rows of one element are indexed several times faster without their dims."""
    return tensor.view(-1) if tensor.numel() == tensor.shape[0] else tensor


def take(source: Tensor, rows: Tensor) -> Tensor:
    return _plain_rows(source).index_select(0, rows).view(-1, *source.shape[1:])


def to_padded(values: Tensor, sizes: Tensor, width: int, fill: complex) -> Tensor:
    padded = values.new_full((sizes.shape[0], width, *values.shape[1:]), fill)
    if values.numel() >= _WORTH_A_TURN * sizes.shape[0]:
        for into, rows in zip(padded, values.split(sizes.tolist())):
            into[: rows.shape[0]].copy_(rows)
    else:
        slots = _slots(sizes, width, values.shape[0])
        _plain_rows(padded.flatten(0, 1)).index_copy_(0, slots, _plain_rows(values))
    return padded


def from_padded(padded: Tensor, sizes: Tensor, total: int) -> Tensor:
    if total * padded[0, 0].numel() < _WORTH_A_COPY * sizes.shape[0]:
        return take(padded.flatten(0, 1), _slots(sizes, padded.shape[1], total))
    values = padded.new_empty(total, *padded.shape[2:])
    for into, rows in zip(values.split(sizes.tolist()), padded):
        into.copy_(rows[: into.shape[0]])
    return values


def matmul(values: Tensor, dense: Tensor, sizes: Tensor) -> Tensor | None:
    """None for many short sequences among a few long ones."""
    total, batch, longest = values.shape[0], sizes.shape[0], int(sizes.max())
    if values.dim() == 2 and total * max(dense.shape[1:]) >= _WORTH_A_TURN * batch:
        result, split = values.new_empty(total, dense.shape[-1]), sizes.tolist()
        for rows, matrix, into in zip(values.split(split), dense, result.split(split)):
            torch.mm(rows, matrix, out=into)
        return result
    if batch * longest <= 3 * total:  # Padding is cheap, and copies no matrix.
        product = to_padded(values, sizes, longest, 0).movedim(1, -2) @ dense
        return from_padded(product.movedim(-2, 1), sizes, total).contiguous()
    return None
