"""Heads with many classes: a product with a weight, and what follows it row by row. Their results are never stored.

Where a loss in the graph reads one, the two run in chunks. Where one only leaves the graph, it is left to its readers.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..dims import Dims
from ..emit import chunks
from ..emit.builder import passes_gradient, reached
from ..emit.pieces import Piece
from ..emit.relayout import Copier
from ..nodes import Proxy, arguments, elements, hint, is_tuple, shape, value
from ..rule import rule_of
from .alike import has_own_gradient
from .exits import Exit
from .rewrite import Rewrite

OPERAND = "operand"  # The key of what a deferred output's graph takes.
_SUM = 2  # ATen's number for that reduction.


class Later(NamedTuple):
    """The graph of a deferred output."""

    piece: Piece
    operand: Proxy
    layout: int
    # The dim of the operand that has its rows and nothing else, if there is one.
    dim: int | None
    learnt: set[Hashable]  # The keys of the inputs that a gradient can reach.


def later(rewrite: Rewrite, node: Node, operand: Proxy, dim: int | None) -> Later:
    values = rewrite.values
    copy = Copier(values, {operand.node: values.builder.input(OPERAND, []).node})
    piece = values.builder.cut(Proxy(copy(values.rows[node].node), values.builder))
    found = reached(piece.returned, lambda x: x.all_input_nodes if passes_gradient(x) else [])
    learnt = {x.meta["key"] for x in piece.inputs if x in found}
    return Later(piece, operand, values.places[node][0].layout, dim, learnt)


def row_dim(rewrite: Rewrite, node: Node) -> int | None:
    at = rewrite.values.geometry(node)
    dim = at.dims[at.position]
    return dim if set(rewrite.values.in_dim(node, dim)) <= set(at.lead) else None


def with_rows(rewrite: Rewrite, node: Node) -> tuple[Node, Dims] | None:
    """The one operand of a packed node that has rows, if all others are weights."""
    is_plain = (
        node in rewrite.values.rows and node not in rewrite.values.computed and node not in rewrite.fused
    )
    if not is_plain or node.op == "placeholder" or rule_of(node).is_random:
        return None
    found = [(x, dims) for x, dims, has_rows in rewrite.plans(node) or () if has_rows]
    others = set(node.all_input_nodes) - {x for x, _ in found}
    return found[0] if len(found) == 1 and all(map(_is_weight, others)) else None


def _is_weight(node: Node) -> bool:
    if node.op == "placeholder":
        return bool(node.meta.get("is_static")) and not rule_of(node).is_pinned
    rule = rule_of(node)
    return not (rule.is_random or rule.is_pinned) and all(map(_is_weight, node.all_input_nodes))


def head_of(rewrite: Rewrite, last: Node) -> list[Node]:
    """The nodes from the last product to this one, if each is read by the next alone, and by outputs."""
    head = [last]
    while (operand := with_rows(rewrite, node := head[0])) and not (is_tuple(node) or has_own_gradient(node)):
        if node.meta.get("checkpoint") is not None or sum(user.op != "output" for user in node.users) > 1:
            break
        if rule_of(node).work():
            return head if None not in (row_dim(rewrite, x) for x in (node, last)) else []
        if not rewrite.is_packed(operand[0], node):
            break
        head.insert(0, operand[0])
    return []


def unread_head(rewrite: Rewrite, exits: Sequence[Exit]) -> tuple[int, list[Node]] | None:
    """The number of an output that nothing in the graph reads, and its head."""
    outputs, values = list(rewrite.analysis.outputs), rewrite.values
    for number, (node, one) in enumerate(zip(outputs, exits)):
        if one.geometry is None or len(node.users) > 1 or not (head := head_of(rewrite, node)):
            continue
        batch, width = map(hint, values.extent(node, values.places[node][0]))
        is_alone = sum(any(x is own for own in head) for x in outputs) == 1
        if is_alone and elements(node) >= chunks.LEAST_CLASSES * batch * width:
            return number, head
    return None


def deferred(rewrite: Rewrite, head: Sequence[Node]) -> Later:
    (x, dims), values = with_rows(rewrite, head[0]), rewrite.values  # type: ignore[misc]
    operand = values.rows[x] if rewrite.is_packed(x, head[0]) else values.take(x, head[0], dims)
    return later(rewrite, head[-1], operand, dims.index(row_dim(rewrite, head[0])))


def chunk(rewrite: Rewrite, head: Sequence[Node], loss: Node, copy: Copier, count: Node) -> None:
    """`copy` gives the rows that the loss takes, which are `count`."""
    values, given, classes = rewrite.values, arguments(loss), hint(shape(head[-1])[1])
    x, dims = with_rows(rewrite, head[0])  # type: ignore[misc]
    is_plain = (
        given["weight"] is None and loss.meta.get("checkpoint") is None and rewrite.is_packed(x, head[0])
    )
    if not (is_plain and chunks.is_worthwhile(classes, value(head[0]).dtype)):
        return
    own: Any = values.computed[loss].node
    labels = own.args[1]
    total = copy.stand_in(own, (*own.args[:2], None, _SUM, *own.args[4:]), own.kwargs)
    split = {
        copy(values.rows[x].node): dims.index(row_dim(rewrite, head[0])),
        labels: max((row_dim(rewrite, head[-1]) or 0) - 1, 0),
    }
    nodes = [copy(values.rows[node].node) for node in head]
    total.meta["chunks"] = chunks.Head([*nodes, total], split, count, classes)
    own.target, own.args, own.kwargs = (
        _reduced,
        (total, labels, given["ignore_index"], given["reduction"]),
        {},
    )


def _reduced(total: Tensor, labels: Tensor, ignore_index: int, reduction: int) -> Tensor:
    """With no label, a mean is NaN and its gradients are zero."""
    if reduction == _SUM:
        return total
    count = (labels != ignore_index).sum()
    return (total / count.clamp(min=1)).masked_fill(count == 0, torch.nan)
