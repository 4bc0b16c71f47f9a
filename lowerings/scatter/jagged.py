"""Lower the copies between sequences and their windows in a padded tensor."""

from __future__ import annotations

import sympy
import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V, ops

from inductor_nt._layout.dtypes import FLOAT8
from inductor_nt._primitives.windows.op import BAD_WINDOW

from ..ir.builder import Box, Index, Size, Value, as_index, clamp, is_empty, pointwise, scalar
from ..ir.cache import per_graph
from ..ir.sequences import GraphSequences
from .casts import cast
from .checks import after, raise_if
from .stores import Destination, scatter_into


class _Places:
    """Where each row of the values lies in the padded tensor. Whatever the input, it lies inside."""

    def __init__(self, sequences: GraphSequences, starts: Box, batch: Size, width: Size) -> None:
        self.sequences, self.batch, self.width = sequences, batch, width
        self._locate, self._start = sequences.locator(), starts.make_loader()
        bounds, each = sequences.checked_bounds(), [sequences.batch]

        def is_misplaced(index: Index) -> Value:
            first, end = bounds(index[0])
            start = ops.to_dtype(self._start(index), torch.int64)
            return ops.logical_or(
                ops.lt(start, scalar(0)), ops.gt(start, ops.sub(scalar(width), ops.sub(end, first)))
            )

        def filled_end(index: Index) -> Value:
            first, end = bounds(index[0])
            return ops.where(ops.lt(first, end), end, scalar(0))

        misplaced = lowering.reduce_any(pointwise(starts, each, is_misplaced, torch.bool))
        self.checks = raise_if(misplaced, IndexError, BAD_WINDOW)
        # The end of a sequence that has rows, or 0. Never negative: torch 2.11's int64 max on Metal starts at 0.
        self.some_end = lowering.reduce_amax(pointwise(starts, each, filled_end, torch.int64))
        self.some_end.realize()

    @staticmethod
    def of(values: Box, padded: Box, offsets: Box, lengths: Box | None, starts: Box) -> _Places:
        total, (batch, width) = values.get_size()[0], padded.get_size()[:2]
        key = (*V.graph.current_node.args[-3:], total, batch, width)
        known = per_graph("places")  # The layers of a cache share them.
        if key not in known:
            # Kernels made much later read the starts, so they get a copy that no write can reach.
            starts = lowering.clone(starts)
            starts.realize()
            known[key] = _Places(GraphSequences(offsets, lengths, total), starts, batch, width)
        return known[key]

    def locate(self, row: Size) -> tuple[Value, list[Size]]:
        """For a kernel body: whether `row` has a sequence, and its first two indices in the padded tensor."""
        inside, sequence = self._locate(row)
        start = ops.to_dtype(self._start([sequence]), torch.int64)
        position = ops.add(start, ops.sub(scalar(row), self.sequences.start(sequence)))
        position = as_index(clamp(position, scalar(0), scalar(self.width - 1)), self.width)
        return inside, [sympy.S.Zero if self.batch == 1 else sequence, position]


def read_padded(values: Box, padded: Box, offsets: Box, lengths: Box | None, starts: Box) -> Box:
    if _has_nothing_to_copy(values, padded, starts):
        return lowering.clone(values)
    places = _Places.of(values, padded, offsets, lengths, starts)
    old, new = values.make_loader(), cast(padded, values.get_dtype(), round_result=True).make_loader()

    def element(index: Index) -> Value:
        inside, place = places.locate(index[0])
        return _select(inside, new([*place, *index[1:]]), old(index), values.get_dtype())

    return pointwise(values, values.get_size(), element)


def write_padded(padded: Box, values: Box, offsets: Box, lengths: Box | None, starts: Box) -> Box:
    result = lowering.clone(padded)
    if not _has_nothing_to_copy(values, padded, starts):
        places = _Places.of(values, padded, offsets, lengths, starts)
        result.realize()
        _write(result, padded, values, places)
    return result


def lower_write_padded_(
    base: Box, region: Box, values: Box, offsets: Box, lengths: Box | None, starts: Box
) -> Box:
    destination = Destination(base)
    (region,) = destination.regions
    if not _has_nothing_to_copy(values, region, starts):
        values, places = destination.stored(values), _Places.of(values, region, offsets, lengths, starts)
        with after(places.checks), destination.writing():
            _write(region, region, values, places)
    return destination.base


def _write(target: Box, before: Box, values: Box, places: _Places) -> None:
    total, some_end = values.get_size()[0], places.some_end.make_loader()
    old, new, ids = before.make_loader(), values.make_loader(), places.sequences.row_ids().make_loader()

    # A store cannot be masked. A row outside every sequence stores one that is inside again, and if there is
    # none, it stores what it finds.
    def stand_in(row: Size) -> Size:
        is_inside = ops.ge(ids([row]), scalar(0, torch.int32))
        some_row = ops.maximum(ops.sub(some_end([]), scalar(1)), scalar(0))
        return as_index(ops.where(is_inside, scalar(row), some_row), total)

    def position(index: Index) -> Index:
        return [*places.locate(stand_in(index[0]))[1], *index[1:]]

    def element(index: Index) -> Value:
        unchanged = old([*places.locate(sympy.S.Zero)[1], *index[1:]])
        value = new([stand_in(index[0]), *index[1:]])
        return _select(ops.gt(some_end([]), scalar(0)), value, unchanged, target.get_dtype())

    scatter_into(target, values.get_size(), position, element)


def _has_nothing_to_copy(values: Box, padded: Box, starts: Box) -> bool:
    return is_empty(*values.get_size(), *padded.get_size(), *starts.get_size())


def _select(condition: Value, a: Value, b: Value, dtype: torch.dtype) -> Value:
    if dtype not in FLOAT8:
        return ops.where(condition, a, b)
    bits = (ops.to_dtype_bitcast(value, torch.uint8, dtype) for value in (a, b))
    return ops.to_dtype_bitcast(ops.where(condition, *bits), dtype, torch.uint8)
