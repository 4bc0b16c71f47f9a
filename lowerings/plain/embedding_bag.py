"""``F.embedding_bag``: a fold of gathered rows, which are never stored.

The table's gradient is the same thing transposed. Sorted by index, the entries form one sequence for each row of
the table, and each gathers the gradient of its bag. That takes no atomics, so it is the same from run to run.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_nt import _primitives, ops
from inductor_nt._kernels.launch import Decline
from inductor_nt._layout.dtypes import accumulator
from inductor_nt._layout.sequences import lengths_of
from inductor_nt._primitives.bags.op import bag_sum, checked_rows
from inductor_nt._primitives.gather.op import gather_rows, group
from inductor_nt._primitives.guards.op import UNNAMED, require

from ..passes.fx_nodes import fake, named_arguments
from .rewriting import FLOATS, INDICES, check_operands, inline, replace

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)
_OF_TABLE = aten._embedding_bag_backward.default
_OF_WEIGHTS = aten._embedding_bag_per_sample_weights_backward.default


def rewrite(node: Node) -> None:
    given = named_arguments(node)
    table, indices, offsets, weights, mode = (
        given[name] for name in ("weight", "indices", "offsets", "per_sample_weights", "mode")
    )
    check_operands(
        weight=(table, FLOATS),
        indices=(indices, INDICES),
        offsets=(offsets, INDICES),
        per_sample_weights=(weights, frozenset({fake(table).dtype})),
        output=(next((user for user in node.users if user.args[1] == 0), None), FLOATS),
    )
    if [fake(x).dim() for x in (table, indices, offsets)] != [2, 1, 1] or mode not in (_SUM, _MEAN, _MAX):
        raise Decline("its arguments are not those of F.embedding_bag")
    gradients = _gradients(node)

    options = {name: given[name] for name in ("padding_idx", "include_last_offset")}
    rows, offsets, counts = inline(node, _bags, table=table, indices=indices, offsets=offsets, **options)
    bags = {"rows": rows, "offsets": offsets}
    if mode == _MAX:
        result, rows, chosen = inline(node, _largest, table=table, counts=counts, **bags)
    else:
        bags["counts"] = counts if mode == _MEAN else None
        # With no padding to leave out, the forward pass reads the indices as they are.
        strict = statically_known_true(fake(options["padding_idx"]) < 0)
        read = bags | {"rows": indices} if strict else bags
        result = inline(node, _sums, table=table, weights=weights, strict=strict, **read)
    for user in list(node.users):
        if user.args[1] == 0:
            user.replace_all_uses_with(result)
    for gradient in gradients:
        grad, height = gradient.args[0], named_arguments(gradient).get("num_weights")
        if gradient.target is _OF_WEIGHTS:
            replace(gradient, _weights_gradient, grad=grad, table=table, rows=rows, offsets=offsets)
        elif mode == _MAX:
            replace(gradient, _largest_gradient, grad=grad, rows=rows, chosen=chosen, height=height)
        else:
            replace(gradient, _sums_gradient, grad=grad, weights=weights, height=height, **bags)


def _gradients(node: Node) -> list[Node]:
    """The nodes that read the call's other results, which we do not compute."""
    readers = list(dict.fromkeys(x for user in node.users if user.args[1] != 0 for x in user.users))
    if any(reader.target not in (_OF_TABLE, _OF_WEIGHTS) for reader in readers):
        raise Decline("the program reads the results that ATen keeps for its gradient")
    for given in (named_arguments(reader) for reader in readers if reader.target is _OF_TABLE):
        if given["sparse"]:
            raise Decline("its gradient is sparse")
        if given["scale_grad_by_freq"]:
            raise Decline("ATen's kernels for the CPU and for CUDA disagree on scale_grad_by_freq")
    return readers


def _bags(
    table: Tensor, indices: Tensor, offsets: Tensor, padding_idx: int, include_last_offset: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each entry's row of the table, B + 1 offsets, and how many entries count in each bag.

    The row is -1 for an entry that is left out, and the table's height for a bad one.
    """
    total, height = indices.shape[0], table.shape[0]
    first = offsets[:1]
    offsets = offsets + require(first, first == 0, None, UNNAMED, "embedding_bag: offsets[0] has to be 0")
    rows = torch.where(indices < 0, height, indices.long().clamp(max=height))
    if statically_known_true(height < 2**31):
        rows = rows.int()  # Which halves the passes of the gradient's radix sort.
    if include_last_offset:
        rows = torch.where(_primitives.inside(offsets, None, total), rows, -1)
    else:
        offsets = torch.cat([offsets.long(), offsets.new_full((1,), total, dtype=torch.int64)])
    if statically_known_true(padding_idx < 0):
        return rows, offsets, lengths_of(offsets, None)
    rows = torch.where(rows == padding_idx, -1, rows)
    return rows, offsets, _primitives.segment_reduce(rows >= 0, offsets, None, "sum", torch.int64)


def _sums(
    table: Tensor, rows: Tensor, offsets: Tensor, counts: Tensor | None, weights: Tensor | None, strict: bool
) -> Tensor:
    if weights is not None and not strict:
        weights = weights.masked_fill(rows < 0, 0)
    sums = bag_sum(table, rows, weights, offsets, strict)
    return (sums if counts is None else sums / counts.clamp(min=1)[:, None]).to(table.dtype)


def _sums_gradient(
    grad: Tensor, rows: Tensor, offsets: Tensor, counts: Tensor | None, weights: Tensor | None, height: int
) -> Tensor:
    order, by_row = group(rows, height)
    bags = gather_rows(_primitives.row_ids(offsets, None, rows.shape[0]), order, True)
    shares = grad if counts is None else grad.to(accumulator(grad.dtype)) / counts.clamp(min=1)[:, None]
    weights = None if weights is None else gather_rows(weights, order, True)
    return bag_sum(shares, bags, weights, by_row, False).to(grad.dtype)


def _weights_gradient(grad: Tensor, table: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
    embedded = gather_rows(table, rows, False).to(accumulator(grad.dtype))
    products = embedded * _primitives.broadcast(grad, offsets, None, rows.shape[0])
    return products.sum(1).masked_fill(rows < 0, 0).to(grad.dtype)


def _largest(table: Tensor, rows: Tensor, offsets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The maxima, the checked rows, and the entry that each maximum came from, or -1.

    ATen starts from a bag's first entry and moves on only to a greater one. So the first of equals wins, and a NaN
    wins only if it comes first.
    """
    rows, places = checked_rows(table, rows), torch.arange(rows.shape[0], device=rows.device)
    first = torch.where(counts > 0, ops.amin(torch.where(rows >= 0, places, rows.shape[0]), offsets), -1)
    head = gather_rows(table, torch.where(counts > 0, gather_rows(rows, first, False), -1), False)

    entries = gather_rows(table, rows, False)
    entries = entries.masked_fill(entries.isnan() | (rows < 0)[:, None], -math.inf)
    peak, place = ops.amax(entries, offsets), offsets[:-1, None] + ops.argmax(entries, offsets)
    keeps_head = (counts == 0)[:, None] | head.isnan() | (peak == -math.inf)
    chosen = torch.where(keeps_head, first[:, None], place)
    if statically_known_true(rows.shape[0] < 2**31):
        chosen = chosen.int()
    return torch.where(keeps_head, head, peak), rows, chosen


def _largest_gradient(grad: Tensor, rows: Tensor, chosen: Tensor, height: int) -> Tensor:
    wide = grad.to(accumulator(grad.dtype)).masked_fill(chosen < 0, 0)
    # Empty bags add their zeros to different rows, or the atomics would queue at one.
    spare = torch.arange(grad.shape[0], device=grad.device)[:, None] % height
    index = torch.where(chosen < 0, spare, gather_rows(rows, chosen, False))
    return wide.new_zeros(height, grad.shape[1]).scatter_add(0, index, wide).to(grad.dtype)
