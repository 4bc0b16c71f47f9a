"""Eager row moves that work for every dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from .sequences import along_rows

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bits(tensor: Tensor) -> Tensor:
    """Float8 and the wider unsigned integers lack most kernels. Moving their bits needs none of those."""
    if tensor.is_complex():
        return tensor.resolve_conj().resolve_neg()
    return tensor.resolve_neg().view(_SIGNED[tensor.element_size()])


def _is_all(flags: Tensor) -> bool:
    return flags.numel() == 0 or bool(flags.view(torch.uint8).min())  # `all` is not vectorised.


def plain_rows(tensor: Tensor) -> Tensor:
    """Rows of one element are indexed several times faster without their dims."""
    return tensor.view(-1) if tensor.numel() == tensor.shape[0] else tensor


def select_rows(source: Tensor, rows: Tensor) -> Tensor:
    return plain_rows(source).index_select(0, rows).view(-1, *source.shape[1:])


def take_rows(source: Tensor, rows: Tensor, keep: Tensor) -> Tensor:
    """``source[rows]``, with zeros where `keep` is false. There, `rows` may be out of range."""
    if source.shape[0] == 0:
        return source.new_zeros(rows.shape[0], *source.shape[1:])
    if source.is_cpu and source.numel() > 0 and _is_all(keep):
        return select_rows(as_bits(source), rows).view(source.dtype).contiguous()
    taken = as_bits(source).index_select(0, rows.clamp(0, source.shape[0] - 1))
    return zero_rows_(taken, keep).view(source.dtype).contiguous()


def zero_rows_(tensor: Tensor, keep: Tensor) -> Tensor:
    if tensor.is_cpu and _is_all(keep):  # Nearly always, and on the CPU asking costs no sync.
        return tensor
    return tensor.masked_fill_(along_rows(~keep, tensor), 0)
