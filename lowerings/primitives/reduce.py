"""Reductions and softmax: a fold's kernels, with Pointwise IR around them."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V, ops

from inductor_nt._layout.dtypes import accumulator
from inductor_nt._primitives.reduce.folds import FOLDS
from inductor_nt._primitives.reduce.plan import FOLD
from inductor_nt._primitives.softmax.plan import SOFTMAX, beats_two_passes

from ..codegen.launcher import GraphLauncher, run
from ..ir.builder import Index, Node, Value, cast, full, is_empty, load_if, pointwise, scalar, typical, view
from ..ir.sequences import GraphSequences
from ..passes.fx_nodes import is_view
from .planned import sequences_of


def _fold(values: Node, sequences: GraphSequences, name: str, dtype: torch.dtype) -> Node:
    """(B, ...), or (2, B, ...) for a fold with a peak and a weight."""
    fold, size = FOLDS[name], [sequences.batch, *values.get_size()[1:]]
    if is_empty(sequences.total, *size):
        assert not fold.paired
        return full(values, size, fold.empty(values.get_dtype()), dtype)
    result = run(FOLD, sequences, [sequences.operand(values)], fold=fold, dtype=dtype)
    return view(result, [2, *size] if fold.paired else size)


def segment_reduce(
    values: Node, offsets: Node, lengths: Node | None, reduction: str, dtype: torch.dtype
) -> Node:
    sequences = sequences_of(values, offsets, lengths)
    if not FOLDS[reduction].paired:
        return _fold(values, sequences, reduction, dtype)
    size, wide = [sequences.batch, *values.get_size()[1:]], accumulator(values.get_dtype())
    if is_empty(sequences.total, *size):
        return full(values, size, -math.inf, dtype)
    load = _fold(values, sequences, reduction, wide).make_loader()

    def body(index: Index) -> Value:
        peak = load([0, *index])
        return ops.where(ops.isinf(peak), peak, ops.add(peak, ops.log(load([1, *index]))))

    return cast(pointwise(values, size, body, wide), dtype)


def _against_peak(
    values: Node,
    sequences: GraphSequences,
    name: str,
    dtype: torch.dtype,
    finish: Callable[[Value, Value, Value], Value],
) -> Node:
    """``finish(element, its sequence's peak, its sequence's weight)`` for each element."""
    if is_empty(sequences.batch, *values.get_size()):
        return full(values, values.get_size(), 0, dtype)
    wide = accumulator(values.get_dtype())
    locate = sequences.locator()
    load_pair, load = _fold(values, sequences, name, wide).make_loader(), cast(values, wide).make_loader()

    def body(index: Index) -> Value:
        row, *rest = index
        inside, sequence = locate(row)

        def finished() -> Value:
            return finish(load(index), load_pair([0, sequence, *rest]), load_pair([1, sequence, *rest]))

        return load_if(inside, finished, 0, wide)

    return cast(pointwise(values, values.get_size(), body, wide), dtype)


def _is_stored(node: torch.fx.Node) -> bool:
    """Whether the graph returns this value or a view of it, which includes saving it for the backward pass."""
    return any(user.op == "output" or (is_view(user) and _is_stored(user)) for user in node.users)


def segment_softmax(values: Node, offsets: Node, lengths: Node | None, log: bool) -> Node:
    sequences = sequences_of(values, offsets, lengths)
    # Where the result needs memory anyway, or takes little, one kernel folds and normalises a sequence.
    is_narrow = typical(math.prod(values.get_size()[1:])) < 8
    if (
        (is_narrow or _is_stored(V.graph.current_node))
        and not is_empty(sequences.batch, *values.get_size())
        and beats_two_passes(GraphLauncher(sequences.device).language, sequences)
    ):
        return run(SOFTMAX, sequences, [sequences.operand(values)], log=log)

    def finish(element: Value, peak: Value, weight: Value) -> Value:
        shifted = ops.sub(element, peak)
        return ops.sub(shifted, ops.log(weight)) if log else ops.truediv(ops.exp(shifted), weight)

    return _against_peak(values, sequences, "logsumexp", values.get_dtype(), finish)


def segment_ties(values: Node, offsets: Node, lengths: Node | None, largest: bool) -> Node:
    sequences, wide = sequences_of(values, offsets, lengths), accumulator(values.get_dtype())
    values.realize()  # Two kernels compare these, so both must see the same bits.
    if not largest:
        flip = lowering.neg if wide.is_floating_point else lowering.bitwise_not
        values = flip(cast(values, wide))

    def finish(element: Value, peak: Value, count: Value) -> Value:
        at_peak = ops.logical_or(ops.eq(element, peak), ops.ne(element, element))
        return ops.where(at_peak, count, scalar(0, wide))

    return _against_peak(values, sequences, "ties", torch.int32, finish)
