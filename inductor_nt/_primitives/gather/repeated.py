"""A gather of whole sequences, some of which repeat. Its gradient sorts the sequences, where a gather's sorts rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._kernels.choice import launcher_for
from ..._kernels.eager import EagerOperand
from ..._layout.sequences import Sequences
from ..library import define
from ..offsets.op import offsets_of
from ..reduce.op import segment_reduce
from ..row_ids.op import row_ids
from .op import gather_rows, group, lookup
from .plan import FEW_COPIES, SUM_GROUPS


def _forward(values: Tensor, rows: Tensor, *layouts: Tensor) -> Tensor:
    return gather_rows(values, rows, False)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.total = inputs[0].shape[0]
    ctx.save_for_backward(*inputs[2:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    starts, sizes, index, target = ctx.saved_tensors
    offsets = torch.cat([starts, starts.new_full((1,), ctx.total)])
    return sum_copies(grad, offsets, sizes, index, target, ctx.total), None, None, None, None, None


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.total = inputs[0].shape[0]
    ctx.save_for_backward(*inputs[1:5])


def _sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, lengths, index, target = ctx.saved_tensors
    owners, shifts = row_ids(target, None, ctx.total), lookup(offsets, index) - target[:-1]
    rows = torch.where(owners >= 0, torch.arange(ctx.total, device=grad.device) + lookup(shifts, owners), -1)
    return gather_sequences(grad, rows, offsets[:-1], lengths, index, target), None, None, None, None, None


def _group(index: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """`group`, on the narrowest integers. A radix sort takes a pass for each few bits."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    return group(index.short() if statically_known_true(batch < 2**15) else index.int(), batch)


def sum_in_groups(
    copies: Tensor, offsets: Tensor, lengths: Tensor, index: Tensor, target: Tensor, total: int
) -> Tensor:
    """`sum_copies`, by putting together the copies of each sequence."""
    order, firsts = _group(index, lengths.shape[0])
    # Neither a tile nor the list of a sequence's partial sums gets long, however often that sequence was chosen.
    counts, tile = firsts.diff(), index.shape[0] // 256 + FEW_COPIES
    spare = offsets_of(torch.where(counts > FEW_COPIES, (counts + tile - 1) // tile * lengths, 0))
    return sum_groups(copies, offsets, lengths, firsts, lookup(target, order), spare, tile, total)


def sum_by_folding(
    copies: Tensor, offsets: Tensor, lengths: Tensor, index: Tensor, target: Tensor, total: int
) -> Tensor:
    """The same, where `sum_groups` has no kernel."""
    order, firsts = _group(index, lengths.shape[0])
    return _fold_groups(copies, offsets, lengths, firsts, lookup(target, order), total)


def _fold_groups(
    copies: Tensor, offsets: Tensor, lengths: Tensor, firsts: Tensor, starts: Tensor, total: int
) -> Tensor:
    """The copies are put in order of source row, and each row's are summed."""
    counts = firsts.diff()
    slots = offsets_of(counts * lengths)
    owners = row_ids(slots, None, copies.shape[0])
    slot = torch.arange(copies.shape[0], device=copies.device) - lookup(slots, owners)
    count = lookup(counts, owners)
    position = slot // count.clamp(min=1)
    copy = lookup(firsts, owners) + slot - position * count
    rows = torch.where(owners >= 0, lookup(starts, copy) + position, -1)
    by_row = offsets_of(lookup(counts, row_ids(offsets, lengths, total)))
    return segment_reduce(gather_rows(copies, rows, True), by_row, None, "sum", copies.dtype)


def _sum_groups(
    copies: Tensor,
    offsets: Tensor,
    lengths: Tensor,
    firsts: Tensor,
    starts: Tensor,
    spare: Tensor,
    tile: int,
    total: int,
) -> Tensor:
    sequences = Sequences(offsets, lengths, total)
    if total > 0 and copies.is_floating_point() and (launch := launcher_for(sequences, copies, starts)):
        groups = {"firsts": firsts.contiguous(), "starts": starts.contiguous(), "spare": spare.contiguous()}
        sums = SUM_GROUPS(launch, sequences, EagerOperand(copies), starts.shape[0], tile, **groups)
        return sums.view(total, *copies.shape[1:])
    return _fold_groups(copies, offsets, lengths, firsts, starts, total)


def _sums_fake(copies: Tensor, *rest: Any) -> Tensor:
    return copies.new_empty(rest[-1], *copies.shape[1:])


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
    eager=sum_in_groups,
    fake=_sums_fake,
    save=_save_sum,
    backward=_sum_backward,
)
# The same, where the copies of sequence b start at the rows ``starts[firsts[b] : firsts[b + 1]]``. If it has many, each
# `tile` of them has a partial sum, and `spare` are the offsets of the rows that those take.
sum_groups = define(
    "sum_groups(Tensor copies, Tensor offsets, Tensor lengths, Tensor firsts, Tensor starts, Tensor spare, "
    "SymInt tile, SymInt total) -> Tensor",
    eager=_sum_groups,
    fake=_sums_fake,
)
