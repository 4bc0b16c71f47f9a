"""Primitives that fill each row from one other row."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._layout.checks import check_batch, check_dense, check_jagged, check_offsets, check_size, checked_bounds
from .._layout.rows import as_bits, take_rows
from .._layout.sequences import locate, owners
from .kernels import kernels_for
from .library import define


def _check_broadcast(dense: Tensor, offsets: Tensor, lengths: Tensor | None, total: int) -> None:
    check_dense("the dense tensor", dense, offsets, lengths, min_dim=1)
    check_size("total", total)


def _broadcast_fake(dense: Tensor, offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    _check_broadcast(dense, offsets, lengths, total)
    return dense.new_empty(total, *dense.shape[1:])


def eager_broadcast(dense: Tensor, offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    _check_broadcast(dense, offsets, lengths, total)
    bits = as_bits(dense)
    if total > 0 and (kernels := kernels_for(offsets, bits)):
        repeated = bits.reshape(dense.shape[0], 1, -1).expand(-1, total, -1)
        rows = kernels.from_padded(repeated, offsets, lengths, total)
        return rows.view(dense.dtype).view(total, *dense.shape[1:])
    ids, inside = owners(offsets, lengths, total)
    return take_rows(dense, ids, inside)


def _broadcast_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _broadcast_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.inductor_nt.segment_reduce(grad, *ctx.saved_tensors, "sum", grad.dtype), None, None, None


# (B, ...) -> (total, ...): each sequence's entry, repeated for each of its rows.
broadcast = define(
    "broadcast(Tensor dense, Tensor offsets, Tensor? lengths, SymInt total) -> Tensor",
    eager=eager_broadcast,
    fake=_broadcast_fake,
    save=_broadcast_save,
    backward=_broadcast_backward,
)


def _check_repack(values: Tensor, source: Tensor, target: Tensor, lengths: Tensor, total: int) -> None:
    check_jagged(values, source, lengths)
    check_offsets(target, None, values.device)
    check_batch("lengths", lengths, target)
    check_size("total", total)


def _repack_fake(
    values: Tensor, source: Tensor, target: Tensor, lengths: Tensor, total: int, reverse: bool
) -> Tensor:
    _check_repack(values, source, target, lengths, total)
    return values.new_empty(total, *values.shape[1:])


def _repack(
    values: Tensor, source: Tensor, target: Tensor, lengths: Tensor, total: int, reverse: bool
) -> Tensor:
    _check_repack(values, source, target, lengths, total)
    starts, ends = checked_bounds(source, lengths, values.shape[0])
    ids, position, inside = locate(target, lengths, total)
    if starts.numel() == 0:
        return values.new_zeros(total, *values.shape[1:])
    return take_rows(values, ends[ids] - 1 - position if reverse else starts[ids] + position, inside)


def _repack_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.total, ctx.reverse = inputs[0].shape[0], inputs[5]


def _repack_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    source, target, lengths = ctx.saved_tensors
    return repack(grad, target, source, lengths, ctx.total, ctx.reverse), None, None, None, None, None


# Move lengths[b] rows from source[b] on to target[b] on, in a new buffer of `total` rows. Both are offsets.
repack = define(
    "repack(Tensor values, Tensor source, Tensor target, Tensor lengths, SymInt total, bool reverse) -> Tensor",
    eager=_repack,
    fake=_repack_fake,
    save=_repack_save,
    backward=_repack_backward,
)
