"""Taking rows by their numbers. Slices, shifts and selections are this, and arithmetic on the numbers."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..._kernels.choice import launcher_for
from ..._layout.checks import check_indices, check_rank
from ..._layout.rows import as_bits, take_rows
from ..._layout.sequences import Sequences
from ..library import define
from ..reduce.op import segment_reduce
from .plan import eager_gather


def _shape(values: Tensor, rows: Tensor) -> tuple[int, ...]:
    check_rank("values", values, 1)
    check_rank("rows", rows, 1)
    check_indices("rows", rows.new_empty(0), values.device)
    return *rows.shape, *values.shape[1:]


def _fake(values: Tensor, rows: Tensor, distinct: bool) -> Tensor:
    return values.new_empty(_shape(values, rows))


def _eager(values: Tensor, rows: Tensor, distinct: bool) -> Tensor:
    shape, flat, bits = _shape(values, rows), rows.reshape(-1), as_bits(values)
    # The kernel reads the numbers where others read their offsets.
    numbers = Sequences(flat, None, values.shape[0])
    if launch := launcher_for(numbers, bits):
        return eager_gather(launch, numbers, bits.reshape(values.shape[0], -1)).view(values.dtype).view(shape)
    return take_rows(values, flat, (flat >= 0) & (flat < values.shape[0])).view(shape)


def group(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The stable order that sorts `ids`, and the offsets there of the ids 0 to ``count - 1``."""
    ascending, order = ids.sort(stable=True)
    # Not arange(count + 1): a backward graph may be handed that sum alone, and Inductor cannot solve it for count.
    ends = torch.searchsorted(ascending, torch.arange(count, device=ids.device), right=True)
    return order, torch.cat([(ids < 0).sum()[None], ends])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, rows, ctx.distinct = inputs
    ctx.total = values.shape[0]
    ctx.save_for_backward(rows)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """A gather too. Adding with atomics would be slower, round at each step, and vary from run to run."""
    (rows,), total = ctx.saved_tensors, ctx.total
    rows, grad = torch.where((rows >= 0) & (rows < total), rows, total), grad.flatten(0, rows.dim() - 1)
    if not ctx.distinct:
        order, offsets = group(rows.flatten(), total)
        return segment_reduce(gather_rows(grad, order, True), offsets, None, "sum", grad.dtype), None, None
    count = math.prod(rows.shape[1:])
    places = torch.arange(rows.shape[0] * count, device=rows.device)
    inverse = places.new_full(((total + 1) * count,), -1).index_put(
        (rows.flatten().long() * count + places % count,), places
    )
    taken = gather_rows(grad, inverse.view(total + 1, *rows.shape[1:])[:total], True)
    return taken.sum(list(range(1, rows.dim())), dtype=grad.dtype) if rows.dim() > 1 else taken, None, None


# ``values[rows]``, with zeros for a number that is negative or past the end. `distinct` promises that no other
# number is repeated along dim 0 of `rows`, which makes the gradient cheaper.
gather_rows = define(
    "gather_rows(Tensor values, Tensor rows, bool distinct) -> Tensor",
    eager=_eager,
    fake=_fake,
    save=_save,
    backward=_backward,
)


def lookup(table: Tensor, index: Tensor) -> Tensor:
    """``table[index]``, and 0 for an index of -1."""
    return gather_rows(table, index, False)
