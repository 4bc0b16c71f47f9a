"""Running sums within each sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._layout.checks import check_jagged
from .._layout.dtypes import accumulator
from .._layout.rows import zero_rows_
from .._layout.sequences import along_rows, owners
from .kernels import kernels_for
from .library import define


def scan_runs(values: Tensor, first: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """An inclusive scan that starts again at each row where `first` is true.

    Differences of one long cumsum would lose precision and let a NaN into later sequences. This pairs up
    neighbours instead, which takes O(N) work in all.
    """
    total = values.shape[0]
    if total < 2:
        return values.clone(memory_format=torch.contiguous_format)

    def extend(before: Tensor, rows: slice) -> Tensor:
        return torch.where(along_rows(first[rows], values), values[rows], combine(before, values[rows]))

    left, right, later = slice(0, total - 1, 2), slice(1, None, 2), slice(2, None, 2)
    pairs = scan_runs(extend(values[left], right), first[left] | first[right], combine)
    result = values.new_empty(values.shape)
    result[0] = values[0]
    result[right] = pairs
    result[later] = extend(pairs[: (total - 1) // 2], later)
    return result


def _fake(values: Tensor, offsets: Tensor, lengths: Tensor | None, reverse: bool) -> Tensor:
    check_jagged(values, offsets, lengths)
    return values.new_empty(values.shape)


def _eager(values: Tensor, offsets: Tensor, lengths: Tensor | None, reverse: bool) -> Tensor:
    check_jagged(values, offsets, lengths)
    if kernels := kernels_for(offsets, values):
        return kernels.cumsum(values, offsets, lengths, reverse)
    ids, inside = owners(offsets, lengths, values.shape[0])
    runs, wide = ids.masked_fill_(~inside, -1), values.to(accumulator(values.dtype))
    if reverse:
        runs, wide = runs.flip(0), wide.flip(0)
    sums = scan_runs(wide, runs != runs.roll(1), torch.add)
    return zero_rows_(sums.flip(0) if reverse else sums, inside).to(values.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.reverse = inputs[3]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return segment_cumsum(grad, *ctx.saved_tensors, not ctx.reverse), None, None, None


# With `reverse`, sums run from the end of each sequence to its start.
segment_cumsum = define(
    "segment_cumsum(Tensor values, Tensor offsets, Tensor? lengths, bool reverse) -> Tensor",
    eager=_eager,
    fake=_fake,
    save=_save,
    backward=_backward,
)
