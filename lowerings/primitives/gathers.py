"""Moves of rows, and the checks that go with them, as Pointwise IR."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops

from inductor_nt import _primitives
from inductor_nt._layout.dtypes import FLOAT8
from inductor_nt._primitives.guards.op import UNNAMED

from ..ir.builder import (
    Box,
    Index,
    Size,
    Value,
    as_index,
    cast,
    full,
    is_empty,
    load_if,
    pointwise,
    scalar,
    typical,
)
from ..ir.sequences import GraphSequences

aten = torch.ops.aten


def row_ids(offsets: Box, lengths: Box | None, total: Size) -> Box:
    return cast(GraphSequences(offsets, lengths, total).row_ids(), torch.int64)


def _needs_no_mask(source: Box) -> bool:
    """Whether row 0 may be read in place of none. On the CPU a masked load takes longer than a plain one."""
    return (
        source.get_device().type == "cpu"
        and source.get_dtype() in (torch.float32, torch.float64)
        and ir.is_storage_and_layout(source)
        and typical(math.prod(source.get_size()[1:])) > 1
        and V.graph.sizevars.statically_known_gt(source.get_size()[0], 0)
        and not V.graph.aot_mode  # A package may be called with no rows, whatever its symbols say.
    )


def broadcast(dense: Box, offsets: Box, lengths: Box | None, total: Size) -> Box:
    batch, *trailing = dense.get_size()
    size = [total, *trailing]
    if is_empty(batch, *size):
        return full(dense, size, 0)
    dense.realize_hint()  # Or it would be computed again for every row.
    locate, load = GraphSequences(offsets, lengths, total).locator(), dense.make_loader()
    is_unmasked = _needs_no_mask(dense)

    def body(index: Index) -> Value:
        row, *rest = index
        inside, sequence = locate(row)
        if is_unmasked:
            return ops.where(inside, load([sequence, *rest]), scalar(0, dense.get_dtype()))
        return load_if(inside, lambda: load([sequence, *rest]), 0, dense.get_dtype())

    return pointwise(dense, size, body)


def repack(values: Box, source: Box, target: Box, lengths: Box, total: Size, reverse: bool) -> Box:
    rows, *trailing = values.get_size()
    size = [total, *trailing]
    if is_empty(rows, lengths.get_size()[0], *size):
        return full(values, size, 0)
    targets = GraphSequences(target, lengths, total)
    locate, bounds, load = (
        targets.locator(),
        GraphSequences(source, lengths, rows).checked_bounds(),
        values.make_loader(),
    )

    def body(index: Index) -> Value:
        row, *rest = index
        inside, sequence = locate(row)
        start, end = bounds(sequence)
        position = ops.sub(scalar(row), targets.start(sequence))
        moved = ops.sub(ops.sub(end, scalar(1)), position) if reverse else ops.add(start, position)
        within = ops.logical_and(ops.ge(moved, start), ops.lt(moved, end))
        at = as_index(moved, rows)
        return load_if(ops.logical_and(inside, within), lambda: load([at, *rest]), 0, values.get_dtype())

    return pointwise(values, size, body)


def gather_rows(values: Box, rows: Box, distinct: bool) -> Box:
    (total, *trailing), rank = values.get_size(), len(rows.get_size())
    size = [*rows.get_size(), *trailing]
    if is_empty(total, *size):
        return full(values, size, 0)
    if typical(math.prod(trailing)) > 1:
        rows.realize()  # Or each element would work out its row's number, through several dependent loads.
    if rank > 1 or not distinct:
        values.realize_hint()  # Or it would be computed again for every repeat.
    number, load, dtype = rows.make_loader(), values.make_loader(), values.get_dtype()
    # Inductor's C++ takes a constant under a mask for a vector from then on. With nothing to load, none is needed.
    # The loader is asked, because a buffer names what it was computed from, and not itself.
    is_computed = not pointwise(values, values.get_size(), load).get_read_names() and dtype not in FLOAT8
    is_unmasked = _needs_no_mask(values)

    def body(index: Index) -> Value:
        row = ops.to_dtype(number(index[:rank]), torch.int64)
        found = ops.logical_and(ops.ge(row, scalar(0)), ops.lt(row, scalar(total)))
        at = as_index(ops.where(found, row, scalar(0)) if is_unmasked else row, total)
        if is_computed or is_unmasked:
            return ops.where(found, load([at, *index[rank:]]), scalar(0, dtype))
        return load_if(found, lambda: load([at, *index[rank:]]), 0, dtype)

    return pointwise(values, size, body)


def checked_lengths(offsets: Box, lengths: Box | None, total: Size) -> Box:
    sequences = GraphSequences(offsets, lengths, total)
    if is_empty(sequences.batch):
        return full(offsets, [0], 0, torch.int64)
    bounds = sequences.checked_bounds()

    def body(index: Index) -> Value:
        start, end = bounds(index[0])
        return ops.sub(end, start)

    result = pointwise(offsets, [sequences.batch], body, torch.int64)
    result.realize()  # Or every reader would check again.
    return result


def require(numbers: Box, holds: Box, sequences: Box | None, error: str, message: str) -> Box:
    # On the CPU the check runs on its own, so that its error names the sequence. A package has no Python for that.
    if numbers.get_device().type == "cpu" and error != UNNAMED and not V.graph.aot_mode:
        call = lowering.fallback_handler(_primitives.require, add_to_fallback_set=False)
        return call(numbers, holds, sequences, error, message)
    message = (
        f"inductor_nt: {message.removeprefix('inductor_nt: ')}"  # By which Metal's assertions are repaired.
    )
    size = numbers.get_size()
    if is_empty(*size):
        return full(numbers, size, 0)
    # Of one flag, because idle lanes of a kernel reach an assertion too.
    failed = lowering.lowerings[aten.any.default](lowering.lowerings[aten.logical_not.default](holds))
    lowering.lowerings[aten._assert_async.msg](lowering.lowerings[aten.logical_not.default](failed), message)
    number, passed, dtype = numbers.make_loader(), holds.make_loader(), numbers.get_dtype()
    return pointwise(numbers, size, lambda index: ops.where(passed(index), number(index), scalar(0, dtype)))


LOWER: dict[object, Callable[..., object]] = {
    _primitives.row_ids: row_ids,
    _primitives.broadcast: broadcast,
    _primitives.repack: repack,
    _primitives.gather_rows: gather_rows,
    _primitives.checked_lengths: checked_lengths,
    _primitives.require: require,
}
