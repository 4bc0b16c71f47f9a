"""A gather of whole sequences, some of which repeat. Its gradient sorts the sequences, where a gather's sorts rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..library import define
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
    """The copies are put in order of source row, and each row's are summed."""
    starts, sizes, index, target = ctx.saved_tensors

    def at(table: Tensor, index: Tensor) -> Tensor:
        return gather_rows(table, index, False)

    order, first_copy = group(index, sizes.shape[0])
    copies = first_copy.diff()
    slots = offsets_of(copies * sizes)
    owners = row_ids(slots, None, grad.shape[0])
    slot, count = torch.arange(grad.shape[0], device=grad.device) - at(slots, owners), at(copies, owners)
    position = slot // count.clamp(min=1)
    copy = at(first_copy, owners) + slot - position * count
    rows = torch.where(owners >= 0, at(at(target, order), copy) + position, -1)
    sources = row_ids(torch.cat([starts, starts.new_full((1,), ctx.total)]), sizes, ctx.total)
    summed = segment_reduce(
        gather_rows(grad, rows, True), offsets_of(at(copies, sources)), None, "sum", grad.dtype
    )
    return summed, None, None, None, None, None


# ``gather_rows(values, rows)``, where `rows` lays the sequences that `index` names out along the offsets `target`.
# `starts` and `sizes` are those of the sequences of the values, as int64.
gather_sequences = define(
    "gather_sequences(Tensor values, Tensor rows, Tensor starts, Tensor sizes, Tensor index, Tensor target) -> Tensor",
    eager=_forward,
    fake=_forward,
    save=_save,
    backward=_backward,
)
