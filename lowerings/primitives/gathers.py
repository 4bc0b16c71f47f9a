"""Row ids, broadcast and repack, as Pointwise IR."""

from __future__ import annotations

import torch
from torch._inductor.virtualized import ops

from ..ir.builder import Index, Node, Size, Value, as_index, cast, full, is_empty, load_if, pointwise, scalar
from ..ir.sequences import GraphSequences


def row_ids(offsets: Node, lengths: Node | None, total: Size) -> Node:
    return cast(GraphSequences(offsets, lengths, total).row_ids(), torch.int64)


def broadcast(dense: Node, offsets: Node, lengths: Node | None, total: Size) -> Node:
    batch, *trailing = dense.get_size()
    size = [total, *trailing]
    if is_empty(batch, *size):
        return full(dense, size, 0)
    dense.realize_hint()  # Or it would be computed again for every row.
    locate, load = GraphSequences(offsets, lengths, total).locator(), dense.make_loader()

    def body(index: Index) -> Value:
        row, *rest = index
        inside, sequence = locate(row)
        return load_if(inside, lambda: load([sequence, *rest]), 0, dense.get_dtype())

    return pointwise(dense, size, body)


def repack(values: Node, source: Node, target: Node, lengths: Node, total: Size, reverse: bool) -> Node:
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
