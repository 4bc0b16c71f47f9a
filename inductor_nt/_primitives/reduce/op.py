"""Folding each sequence into one row, and spreading one row over each sequence. Each is the other's gradient."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels import replay
from ..._kernels.choice import launcher_for
from ..._layout.checks import check_dense, check_jagged, check_size
from ..._layout.dtypes import accumulator
from ..._layout.rows import as_bits, take_rows
from ..._layout.sequences import Sequences
from ..library import define
from ..padding.plan import eager_from_padded
from ..row_ids.op import fill_outside
from .folds import FOLDS
from .plan import FOLD


class _Saved(NamedTuple):
    """A `gradients.Saved`."""

    sequences: Sequences
    values: Tensor
    result: Tensor

    def spread(self, dense: Tensor) -> Tensor:
        return broadcast(dense, *self.sequences)

    def reduce(self, values: Tensor, reduction: str) -> Tensor:
        return segment_reduce(values, *self.sequences[:2], reduction, accumulator(values.dtype))

    def shares(self, largest: bool) -> Tensor:
        return segment_shares(self.values.detach(), *self.sequences[:2], largest)

    def values_or(self, fill: float) -> Tensor:
        return fill_outside(self.values, *self.sequences[:2], fill)


def _check(values: Tensor, offsets: Tensor, lengths: Tensor | None, reduction: str) -> None:
    check_jagged(values, offsets, lengths)
    if reduction not in FOLDS or FOLDS[reduction].aten is None:
        names = [name for name, fold in FOLDS.items() if fold.aten]
        raise ValueError(f"inductor_nt: expected a reduction out of {names}, but got {reduction!r}")
    if FOLDS[reduction].weight == "exp" and not values.is_floating_point():
        raise TypeError(f"inductor_nt: {reduction} needs floating-point values, but got {values.dtype}")
    if FOLDS[reduction].combine in ("max", "min") and values.is_complex():
        raise TypeError(f"inductor_nt: {reduction} needs real values, but got {values.dtype}")


def _fake(
    values: Tensor, offsets: Tensor, lengths: Tensor | None, reduction: str, dtype: torch.dtype
) -> Tensor:
    _check(values, offsets, lengths, reduction)
    return values.new_empty(offsets.shape[0] - 1, *values.shape[1:], dtype=dtype)


def _eager(
    values: Tensor, offsets: Tensor, lengths: Tensor | None, reduction: str, dtype: torch.dtype
) -> Tensor:
    _check(values, offsets, lengths, reduction)
    sequences, fold = Sequences(offsets, lengths, values.shape[0]), FOLDS[reduction]
    if not (launch := launcher_for(sequences, values)):
        assert fold.aten is not None
        return fold.aten(sequences, values).to(dtype).contiguous()
    own = fold.dtype_of("value", values.dtype)
    (result,) = replay.run(
        FOLD, launch, sequences, [values], fold=fold, dtype=dtype if dtype == values.dtype else own
    )
    return result.view(-1, *values.shape[1:]).to(dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, offsets, lengths, ctx.reduction, _ = inputs
    ctx.total, ctx.dtype = values.shape[0], values.dtype
    ctx.save_for_backward(offsets, lengths, *((None, None) if ctx.reduction == "sum" else (values, output)))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, lengths, values, result = ctx.saved_tensors
    if ctx.reduction == "sum":
        grad = grad.to(ctx.dtype)  # While it is still small.
    gradient = FOLDS[ctx.reduction].gradient
    assert gradient is not None
    saved = _Saved(Sequences(offsets, lengths, ctx.total), values, result)
    return gradient(grad, saved).to(ctx.dtype), None, None, None, None


# (N, ...) -> (B, ...), accumulated in float32 or wider and returned as `dtype`. An empty sequence gives the
# reduction's identity; for amax and amin that is the lowest or highest finite value of the values' dtype.
# Argmax and argmin give the first position of the extreme, and 0 for an empty sequence.
segment_reduce = define(
    "segment_reduce(Tensor values, Tensor offsets, Tensor? lengths, str reduction, ScalarType dtype) -> Tensor",
    eager=_eager,
    fake=_fake,
    save=_save,
    backward=_backward,
)


def _check_broadcast(dense: Tensor, offsets: Tensor, lengths: Tensor | None, total: int) -> None:
    check_dense("the dense tensor", dense, offsets, lengths, min_dim=1)
    check_size("total", total)


def _broadcast_fake(dense: Tensor, offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    _check_broadcast(dense, offsets, lengths, total)
    return dense.new_empty(total, *dense.shape[1:])


def _broadcast(dense: Tensor, offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    _check_broadcast(dense, offsets, lengths, total)
    sequences, bits = Sequences(offsets, lengths, total), as_bits(dense)
    if total > 0 and (launch := launcher_for(sequences, bits)):
        repeated = bits.reshape(dense.shape[0], 1, -1).expand(-1, total, -1)
        rows = eager_from_padded(launch, sequences, repeated)
        return rows.view(dense.dtype).view(total, *dense.shape[1:])
    return take_rows(dense, *sequences.owners())


def _broadcast_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _broadcast_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return segment_reduce(grad, *ctx.saved_tensors, "sum", grad.dtype), None, None, None


# (B, ...) -> (total, ...): each sequence's entry, repeated for each of its rows.
broadcast = define(
    "broadcast(Tensor dense, Tensor offsets, Tensor? lengths, SymInt total) -> Tensor",
    eager=_broadcast,
    fake=_broadcast_fake,
    save=_broadcast_save,
    backward=_broadcast_backward,
)


def _ties_fake(values: Tensor, offsets: Tensor, lengths: Tensor | None, largest: bool) -> Tensor:
    _check(values, offsets, lengths, "amax")
    return values.new_empty(values.shape, dtype=torch.int32)


def _ties(values: Tensor, offsets: Tensor, lengths: Tensor | None, largest: bool) -> Tensor:
    peak = _eager(values, offsets, lengths, "amax" if largest else "amin", values.dtype)
    at_peak = (values == _broadcast(peak, offsets, lengths, values.shape[0])) | values.isnan()
    counts = _eager(at_peak, offsets, lengths, "sum", torch.int32)
    return _broadcast(counts, offsets, lengths, values.shape[0]).mul_(at_peak)


# For an element that is the extreme of its sequence (NaN beats any number): how many are. For the others, 0.
# One op, because comparing with a result from another kernel fails when that kernel rounded differently.
segment_ties = define(
    "segment_ties(Tensor values, Tensor offsets, Tensor? lengths, bool largest) -> Tensor",
    eager=_ties,
    fake=_ties_fake,
)


def _shares_fake(values: Tensor, offsets: Tensor, lengths: Tensor | None, largest: bool) -> Tensor:
    return _ties_fake(values, offsets, lengths, largest).to(accumulator(values.dtype))


def _shares(values: Tensor, offsets: Tensor, lengths: Tensor | None, largest: bool) -> Tensor:
    ties = _ties(values, offsets, lengths, largest).to(accumulator(values.dtype))
    return ties.reciprocal().masked_fill_(ties == 0, 0)


# The same for floats, with 1 / that number, in float32 or wider. A kernel then divides once for each sequence.
segment_shares = define(
    "segment_shares(Tensor values, Tensor offsets, Tensor? lengths, bool largest) -> Tensor",
    eager=_shares,
    fake=_shares_fake,
)
