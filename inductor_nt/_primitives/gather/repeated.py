"""A gather of whole sequences, some of which repeat. Its gradient sorts the sequences, where a gather's sorts rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..library import define, is_traced
from ..offsets.op import offsets_of
from ..reduce.op import segment_reduce
from ..row_ids.op import row_ids
from .op import gather_rows, group


def _forward(values: Tensor, rows: Tensor, *layouts: Tensor) -> Tensor:
    return gather_rows(values, rows, False)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.total = inputs[0].shape[0]
    ctx.save_for_backward(*inputs[2:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    starts, sizes, index, target = ctx.saved_tensors
    offsets = torch.cat([starts, starts.new_full((1,), ctx.total)])
    # The operator has no gradient of its own.
    add = sum_copies if is_traced(grad) and not torch.is_grad_enabled() else sum_copies_by_folding
    return add(grad, offsets, sizes, index, target, ctx.total), None, None, None, None, None


def sum_copies_by_folding(
    copies: Tensor, offsets: Tensor, lengths: Tensor, index: Tensor, target: Tensor, total: int
) -> Tensor:
    """The copies are put in order of source row, and each row's are summed."""

    def at(table: Tensor, index: Tensor) -> Tensor:
        return gather_rows(table, index, False)

    order, first_copy = group(index, lengths.shape[0])
    counts = first_copy.diff()
    slots = offsets_of(counts * lengths)
    owners = row_ids(slots, None, copies.shape[0])
    slot, count = torch.arange(copies.shape[0], device=copies.device) - at(slots, owners), at(counts, owners)
    position = slot // count.clamp(min=1)
    copy = at(first_copy, owners) + slot - position * count
    rows = torch.where(owners >= 0, at(at(target, order), copy) + position, -1)
    by_row = offsets_of(at(counts, row_ids(offsets, lengths, total)))
    return segment_reduce(gather_rows(copies, rows, True), by_row, None, "sum", copies.dtype)


# ``gather_rows(values, rows)``, where `rows` lays the sequences that `index` names out along the offsets `target`.
# `starts` and `sizes` are those of the sequences of the values, as int64.
gather_sequences = define(
    "gather_sequences(Tensor values, Tensor rows, Tensor starts, Tensor sizes, Tensor index, Tensor target) -> Tensor",
    eager=_forward,
    fake=_forward,
    save=_save,
    backward=_backward,
)
# Its gradient: each of `total` rows gets the sum of its copies.
sum_copies = define(
    "sum_copies(Tensor copies, Tensor offsets, Tensor lengths, Tensor index, Tensor target, SymInt total) -> Tensor",
    eager=sum_copies_by_folding,
    fake=lambda copies, *rest: copies.new_empty(rest[-1], *copies.shape[1:]),
)
