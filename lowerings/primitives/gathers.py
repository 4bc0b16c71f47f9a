"""Moves of rows, and the checks that go with them, as Pointwise IR."""

from __future__ import annotations

import json
import math
from collections.abc import Callable

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops

from inductor_nt import _primitives
from inductor_nt._kernels.launch import Kernel, Output
from inductor_nt._layout.dtypes import FLOAT8
from inductor_nt._primitives.guards.op import ERRORS, UNNAMED

from ..codegen.launcher import GraphLauncher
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
    view,
)
from ..ir.operand import GraphOperand
from ..ir.sequences import GraphSequences
from .copies import copy_runs, is_plain_copy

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
    sequences = GraphSequences(offsets, lengths, total)
    if is_plain_copy(dense):
        return copy_runs(dense, None, sequences)
    dense.realize_hint()  # Or it would be computed again for every row.
    locate, load = sequences.locator(), dense.make_loader()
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
    sources, targets = GraphSequences(source, lengths, rows), GraphSequences(target, lengths, total)
    bounds = sources.checked_bounds()
    if is_plain_copy(values) and not reverse:
        return copy_runs(values, sources.offsets, targets)
    locate, load = targets.locator(), values.make_loader()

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


def gather_sequences(values: Box, rows: Box, starts: Box, sizes: Box, index: Box, target: Box) -> Box:
    if is_empty(*values.get_size(), *rows.get_size(), *index.get_size()) or not is_plain_copy(values):
        return gather_rows(values, rows, False)
    return copy_runs(
        values, gather_rows(starts, index, False), GraphSequences(target, None, *rows.get_size())
    )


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


def _require_on_cpu(holds: Box, sequences: Box | None, error: str, message: str) -> Box:
    """A kernel of its own, whose error has the right class and names the sequence."""
    given = {"holds": holds} | ({} if sequences is None else {"owners": sequences})
    kernel = Kernel(
        "guards/require",
        None,
        {"out": Output([], torch.bool)},
        {name: GraphOperand(view(x, [x.get_numel()])) for name, x in given.items()},
        context={"message": json.dumps(f"{message.replace('%', '%%')} (sequence %lld)")},
        scalars={"width": math.prod(holds.get_size()[1:])},
        raises=ERRORS[error],
    )
    return GraphLauncher(holds.get_device())(kernel)[0]


def require(numbers: Box, holds: Box, sequences: Box | None, error: str, message: str) -> Box:
    size, dtype = numbers.get_size(), numbers.get_dtype()
    if is_empty(*size):
        return full(numbers, size, 0)
    if numbers.get_device().type == "cpu" and error != UNNAMED:
        number, passed = (
            numbers.make_loader(),
            _require_on_cpu(holds, sequences, error, message).make_loader(),
        )
        # Reading the flag makes whatever uses the numbers wait for the check.
        return pointwise(numbers, size, lambda index: ops.where(passed([]), number(index), scalar(0, dtype)))
    # By this prefix Metal's assertions are repaired.
    message = f"inductor_nt: {message.removeprefix('inductor_nt: ')}"
    # Of one flag, because idle lanes of a kernel reach an assertion too.
    failed = lowering.lowerings[aten.any.default](lowering.lowerings[aten.logical_not.default](holds))
    lowering.lowerings[aten._assert_async.msg](lowering.lowerings[aten.logical_not.default](failed), message)
    number, passed = numbers.make_loader(), holds.make_loader()
    return pointwise(numbers, size, lambda index: ops.where(passed(index), number(index), scalar(0, dtype)))


LOWER: dict[object, Callable[..., object]] = {
    _primitives.row_ids: row_ids,
    _primitives.broadcast: broadcast,
    _primitives.repack: repack,
    _primitives.gather_rows: gather_rows,
    _primitives.gather_sequences: gather_sequences,
    _primitives.checked_lengths: checked_lengths,
    _primitives.require: require,
}
