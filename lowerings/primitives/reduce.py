"""Reductions and softmax on their own: a fold's kernels, with Pointwise IR around them."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V, ops

from inductor_nt._layout.dtypes import accumulator
from inductor_nt._primitives.reduce.folds import FOLDS
from inductor_nt._primitives.reduce.plan import FOLD, keeps_rows_in_cache
from inductor_nt._primitives.softmax.plan import SOFTMAX

from ..codegen.launcher import GraphLauncher, run
from ..ir.builder import Box, Index, Value, cast, full, is_empty, load_if, pointwise, typical, view
from ..ir.sequences import GraphSequences
from ..passes.fx_nodes import is_stored
from .planned import sequences_of


def _fold(values: Box, sequences: GraphSequences, name: str, dtype: torch.dtype) -> list[Box]:
    """Each of the fold's results, as (B, ...)."""
    fold, size = FOLDS[name], [sequences.batch, *values.get_size()[1:]]
    if is_empty(sequences.total, *size):
        return [full(values, size, fold.empty(values.get_dtype()), dtype) for _ in fold.results]
    return [view(x, size) for x in run(FOLD, sequences, [sequences.operand(values)], fold=fold, dtype=dtype)]


def segment_reduce(values: Box, offsets: Box, lengths: Box | None, reduction: str, dtype: torch.dtype) -> Box:
    return _fold(values, sequences_of(values, offsets, lengths), reduction, dtype)[0]


def segment_moments(values: Box, offsets: Box, lengths: Box | None) -> list[Box]:
    return _fold(values, sequences_of(values, offsets, lengths), "moments", accumulator(values.get_dtype()))


def per_element(finish: Callable[..., Value], dtype: torch.dtype, *tensors: Box) -> Box:
    """``finish`` of each element of the tensors, which are of one shape. It keeps the first one's dtype."""
    loaders = [x.make_loader() for x in tensors]
    return cast(
        pointwise(
            tensors[0], tensors[0].get_size(), lambda index: finish(*(load(index) for load in loaders))
        ),
        dtype,
    )


def _against_peak(
    values: Box, sequences: GraphSequences, name: str, dtype: torch.dtype, finish: Callable[..., Value]
) -> Box:
    """``finish(element, its sequence's peak, its sequence's weight)`` for each element."""
    if is_empty(sequences.batch, *values.get_size()):
        return full(values, values.get_size(), 0, dtype)
    wide, locate = accumulator(values.get_dtype()), sequences.locator()
    folded, load = (
        [x.make_loader() for x in _fold(values, sequences, name, wide)],
        cast(values, wide).make_loader(),
    )

    def body(index: Index) -> Value:
        row, *rest = index
        inside, sequence = locate(row)
        return load_if(inside, lambda: finish(load(index), *(x([sequence, *rest]) for x in folded)), 0, wide)

    return cast(pointwise(values, values.get_size(), body, wide), dtype)


def normaliser(log: bool) -> Callable[..., Value]:
    """For a chain. `scale` is the weight's log or its reciprocal, and `used` is 0 in an unused row."""

    def finish(element: Value, peak: Value, scale: Value, used: Value) -> Value:
        shifted = ops.sub(element, peak)
        result = ops.sub(shifted, scale) if log else ops.mul(ops.exp(shifted), scale)
        return ops.where(ops.to_dtype(used, torch.bool), result, used)

    return finish


def segment_softmax(values: Box, offsets: Box, lengths: Box | None, log: bool) -> Box:
    sequences = sequences_of(values, offsets, lengths)
    # Where the result needs memory anyway, or takes little, one kernel folds and normalises a sequence.
    is_narrow = typical(math.prod(values.get_size()[1:])) < 8
    if (is_narrow or is_stored(V.graph.current_node)) and not is_empty(sequences.batch, *values.get_size()):
        language = GraphLauncher(sequences.device).language
        if getattr(SOFTMAX, language) and keeps_rows_in_cache(language, sequences.mean_length):
            return view(run(SOFTMAX, sequences, [sequences.operand(values)], log=log), values.get_size())

    def finish(element: Value, peak: Value, weight: Value) -> Value:
        shifted = ops.sub(element, peak)
        return ops.sub(shifted, ops.log(weight)) if log else ops.truediv(ops.exp(shifted), weight)

    return _against_peak(values, sequences, "softmax", values.get_dtype(), finish)


def comparable(values: Box, largest: bool) -> Box:
    """Values whose maxima are the extremes that are sought."""
    values.realize()  # They are read twice, and must be the same bits both times.
    wide = cast(values, accumulator(values.get_dtype()))
    if largest:
        return values
    return lowering.neg(wide) if values.get_dtype().is_floating_point else lowering.bitwise_not(wide)


def count_ties(element: Value, peak: Value, count: Value) -> Value:
    at_peak = ops.logical_or(ops.eq(element, peak), ops.ne(element, element))
    return ops.where(at_peak, count, ops.sub(count, count))


def segment_shares(values: Box, offsets: Box, lengths: Box | None, largest: bool) -> Box:
    def share(element: Value, peak: Value, count: Value) -> Value:
        return count_ties(element, peak, ops.reciprocal(count))

    sequences, wide = sequences_of(values, offsets, lengths), accumulator(values.get_dtype())
    return _against_peak(comparable(values, largest), sequences, "ties", wide, share)


def segment_ties(values: Box, offsets: Box, lengths: Box | None, largest: bool) -> Box:
    sequences = sequences_of(values, offsets, lengths)
    return _against_peak(comparable(values, largest), sequences, "ties", torch.int32, count_ties)
