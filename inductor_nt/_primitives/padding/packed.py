"""Eager conversions for the usual batch on the CPU, whose sequences cover every row."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._layout.rows import plain_rows, select_rows

# A Python loop pays once each turn moves about this many elements.
WORTH_A_TURN = 4096
# Gathering rows is quick. One copy for each sequence beats it only from about this many elements on.
_WORTH_A_COPY = 2**19


def _slots(sizes: Tensor, width: int, total: int) -> Tensor:
    """Each row's place among the B x width rows of the padded form. No sequence is longer than `width`."""
    spare = width - sizes
    before = spare.cumsum(0).sub_(spare)
    return before.repeat_interleave(sizes, output_size=total).add_(torch.arange(total, device="cpu"))


def to_padded(values: Tensor, sizes: Tensor, width: int, fill: complex) -> Tensor:
    padded = values.new_full((sizes.shape[0], width, *values.shape[1:]), fill)
    if values.numel() >= WORTH_A_TURN * sizes.shape[0]:
        for into, rows in zip(padded, values.split(sizes.tolist())):
            into[: rows.shape[0]].copy_(rows)
    else:
        slots = _slots(sizes, width, values.shape[0])
        plain_rows(padded.flatten(0, 1)).index_copy_(0, slots, plain_rows(values))
    return padded


def from_padded(padded: Tensor, sizes: Tensor, total: int) -> Tensor:
    if total * padded[0, 0].numel() < _WORTH_A_COPY * sizes.shape[0]:
        return select_rows(padded.flatten(0, 1), _slots(sizes, padded.shape[1], total))
    values = padded.new_empty(total, *padded.shape[2:])
    for into, rows in zip(values.split(sizes.tolist()), padded):
        into.copy_(rows[: into.shape[0]])
    return values
