"""Moving each sequence to other rows."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._layout.checks import check_batch, check_jagged, check_offsets, check_size
from ..._layout.rows import take_rows
from ..._layout.sequences import Sequences
from ..library import define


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
    starts, ends = Sequences(source, lengths, values.shape[0]).bounds()
    ids, position, inside = Sequences(target, lengths, total).locate()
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
