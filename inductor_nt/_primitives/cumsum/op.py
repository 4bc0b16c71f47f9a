"""Running sums within each sequence."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._kernels.launch import Output
from ..._layout.dtypes import accumulator
from ..._layout.rows import zero_rows_
from ..._layout.runs import scan_runs
from ..._layout.sequences import Sequences
from ..planned import define_planned
from .plan import CUMSUM


def _aten(sequences: Sequences, values: Tensor, reverse: bool) -> Tensor:
    ids, inside = sequences.owners()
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
segment_cumsum = define_planned(
    "segment_cumsum(Tensor values, Tensor offsets, Tensor? lengths, bool reverse) -> Tensor",
    result=lambda sequences, values, reverse: Output(values.shape, values.dtype),
    aten=_aten,
    plan=CUMSUM,
    save=_save,
    backward=_backward,
)
