"""Running products, extremes and log-sum-exps. Each one's gradient is a linear recurrence, run backwards."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._kernels.launch import Output
from ..._layout.dtypes import accumulator
from ..._layout.rows import zero_rows_
from ..._layout.runs import scan_states
from ..._layout.sequences import Sequences, along_rows
from ..gather.op import gather_rows
from ..planned import define_planned
from ..row_ids.op import fill_outside, positions, row_ids
from .plan import SCAN
from .scans import RECURRENCE, SCANS, Scan


def _aten(scan: Scan, sequences: Sequences, *operands: Tensor, reverse: bool = False) -> Tensor:
    ids, position, inside = sequences.locate()
    values, wide = operands[0], [x.to(accumulator(operands[0].dtype)) for x in operands]
    if reverse and sequences.batch > 0:
        starts, ends = sequences.bounds()
        position, wide = ((ends - starts)[ids] - 1 - position).flip(0), [x.flip(0) for x in wide]
    entered = scan.enter(torch, along_rows(position, values).expand(values.shape), *wide)
    result = scan.result(torch, scan_states(entered, position <= 0, partial(scan.combine, torch)))
    result = zero_rows_(result.flip(0) if reverse else result, inside)
    return result if scan.is_position else result.to(values.dtype)


def _neighbour(values: Tensor, sequences: Sequences, step: int, fill: Tensor | None = None) -> Tensor:
    """The row `step` further on in the same sequence, or else `fill`, by default 0."""
    ids = row_ids(*sequences) + 1
    rows = torch.arange(sequences.total, device=ids.device) + step
    found = (ids > 0) & (gather_rows(ids, rows, True) == ids)
    taken = gather_rows(values, torch.where(found, rows, -1), True)
    return taken if fill is None else torch.where(along_rows(found, taken), taken, fill)


def _recurrence_result(sequences: Sequences, values: Tensor, gates: Tensor, reverse: bool) -> Output:
    for given, expected in zip((gates.dim(), *gates.shape), (values.dim(), *values.shape)):
        torch._check_value(given == expected, lambda: "inductor_nt: expected a gate for each of the values")
    return Output(values.shape, values.dtype)


def _recurrence_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[1:4])
    ctx.reverse = inputs[4]


def _recurrence_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    result, gates, offsets, lengths = ctx.saved_tensors
    sequences, onward = Sequences(offsets, lengths, result.shape[0]), -1 if ctx.reverse else 1
    passed = _neighbour(gates, sequences, onward).conj()
    carried = segment_recurrence(grad, passed, offsets, lengths, not ctx.reverse)
    return carried, carried * _neighbour(result, sequences, -onward).conj(), None, None, None


# h[t] = values[t] + gates[t] * h[t - 1] within each sequence, or with `reverse` h[t + 1]. The gate of the row
# that comes first is never used.
segment_recurrence = define_planned(
    "segment_recurrence(Tensor values, Tensor gates, Tensor offsets, Tensor? lengths, bool reverse) -> Tensor",
    result=_recurrence_result,
    aten=partial(_aten, RECURRENCE),
    plan=SCAN,
    save=_recurrence_save,
    backward=_recurrence_backward,
)


# Each of these gives (share, gate): an element's gradient is share[t] * h[t], where h[t] is the gradient of
# result[t] plus gate[t] * h[t + 1].
def _of_prod(values: Tensor, result: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """With no division, so zeros need no care."""
    before = _neighbour(result, sequences, -1, result.new_ones(()))
    return before.conj(), _neighbour(values, sequences, 1).conj()


def _of_extreme(place: str, values: Tensor, result: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    winner = segment_scan(values.detach(), *sequences[:2], place)
    is_winner = winner == along_rows(positions(*sequences), winner)
    return is_winner.to(values.dtype), (_neighbour(winner, sequences, 1) == winner).to(values.dtype)


def _of_logsumexp(values: Tensor, result: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Both are at most 1. While every element so far is -inf, they are 0."""

    def ratio(part: Tensor, whole: Tensor) -> Tensor:
        return (part - whole).masked_fill(part == -math.inf, -math.inf).exp()

    values = fill_outside(values, *sequences[:2], 0)
    return ratio(values, result), ratio(result, _neighbour(result, sequences, 1, result))


_GRADIENTS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "prod": _of_prod,
    "amax": partial(_of_extreme, "argmax"),
    "amin": partial(_of_extreme, "argmin"),
    "logsumexp": _of_logsumexp,
}


def _result(sequences: Sequences, values: Tensor, reduction: str) -> Output:
    if reduction not in SCANS:
        raise ValueError(f"inductor_nt: expected a scan out of {list(SCANS)}, but got {reduction!r}")
    if reduction != "prod" and (
        values.is_complex() or (reduction == "logsumexp" and not values.is_floating_point())
    ):
        raise TypeError(f"inductor_nt: a running {reduction} does not take values of dtype {values.dtype}")
    return Output(values.shape, torch.int64 if SCANS[reduction].is_position else values.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.reduction = inputs[3]
    ctx.save_for_backward(*inputs[:3], None if ctx.reduction in ("amax", "amin") else output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, offsets, lengths, result = ctx.saved_tensors
    share, gate = _GRADIENTS[ctx.reduction](values, result, Sequences(offsets, lengths, values.shape[0]))
    return share * segment_recurrence(grad, gate, offsets, lengths, True), None, None, None


# (N, ...) -> (N, ...): the reduction of each sequence's rows so far.
segment_scan = define_planned(
    "segment_scan(Tensor values, Tensor offsets, Tensor? lengths, str reduction) -> Tensor",
    result=_result,
    aten=lambda sequences, values, reduction: _aten(SCANS[reduction], sequences, values),
    plan=SCAN,
    save=_save,
    backward=_backward,
)
