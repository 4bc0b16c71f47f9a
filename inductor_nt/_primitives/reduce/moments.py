"""Each sequence's mean, and the sum of the squared deviations from it, in one pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._kernels import replay
from ..._kernels.choice import launcher_for
from ..._layout.checks import check_jagged
from ..._layout.dtypes import accumulator
from ..._layout.rows import zero_rows_
from ..._layout.sequences import Sequences, along_rows, lengths_of
from ..library import define
from ..row_ids.op import fill_outside, inside
from . import aten
from .against import against, is_watched, launcher_unless_watched
from .folds import FOLDS
from .op import broadcast
from .plan import FOLD


def _check(values: Tensor, offsets: Tensor, lengths: Tensor | None) -> None:
    check_jagged(values, offsets, lengths)
    if not values.is_floating_point():
        raise TypeError(f"inductor_nt: a variance needs floating-point values, but got {values.dtype}")


def _fake(values: Tensor, offsets: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    _check(values, offsets, lengths)
    squares = values.new_empty(offsets.shape[0] - 1, *values.shape[1:], dtype=accumulator(values.dtype))
    return squares, squares.new_empty(squares.shape)


def _eager(values: Tensor, offsets: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    _check(values, offsets, lengths)
    sequences = Sequences(offsets, lengths, values.shape[0])
    if not (launch := launcher_for(sequences, values)):
        return aten.moments(sequences, values)
    squares, mean = replay.run(FOLD, launch, sequences, [values], fold=FOLDS["moments"])
    return squares.view(-1, *values.shape[1:]), mean.view(-1, *values.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[1])
    ctx.set_materialize_grads(False)


def _scaled_deviations(sequences: Sequences, values: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """``scale * (values - mean)`` in each sequence, and zero outside."""
    if launch := launcher_unless_watched(sequences, values, scale):
        return against(launch, sequences, values, mean, scale, compares=False)
    if is_watched(values, scale):
        deviations = fill_outside(values, *sequences[:2], 0) - broadcast(mean, *sequences)
        return broadcast(scale, *sequences) * deviations
    # Nothing fuses here, so each new tensor would be one more pass over memory.
    result = broadcast(mean, *sequences)
    torch.sub(values, result, out=result).mul_(broadcast(scale, *sequences))
    return zero_rows_(result, inside(*sequences))


def _backward(ctx: Any, grad_squares: Tensor | None, grad_mean: Tensor | None) -> tuple[Tensor | None, ...]:
    values, offsets, lengths, mean = ctx.saved_tensors
    sequences, terms = Sequences(offsets, lengths, values.shape[0]), []
    if grad_squares is not None:
        terms.append(_scaled_deviations(sequences, values, mean, 2 * grad_squares))
    if grad_mean is not None:
        terms.append(
            broadcast(grad_mean / along_rows(lengths_of(offsets, lengths).clamp(min=1), mean), *sequences)
        )
    return sum(terms[1:], terms[0]).to(values.dtype) if terms else None, None, None


# (N, ...) -> two of (B, ...), in float32 or wider. An empty sequence gives zeros.
segment_moments = define(
    "segment_moments(Tensor values, Tensor offsets, Tensor? lengths) -> (Tensor squares, Tensor mean)",
    eager=_eager,
    fake=_fake,
    save=_save,
    backward=_backward,
)
