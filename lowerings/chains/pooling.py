"""Finds ``sum(softmax(f(sum(terms, -1))) * values)`` over each sequence, where terms and values share a read.

That is attention with one query. One kernel then reads each row once, for its score and for its share.
"""

from __future__ import annotations

import torch
from torch.fx import Graph

from inductor_nt import _primitives
from inductor_nt._plugin import decisions
from inductor_nt._primitives.pool.plan import WIDEST

from ..passes.fx_nodes import aten, insert, is_mutation
from . import lower
from .elementwise import CAST, Node, is_plain, is_pointwise, reshaped, same, sources, value
from .recipe import Recipe, call, settle
from .support import language_for

_DOTS = (aten.sum.dim_IntList, aten.mm.default, _primitives.matmul)
_MOST_STEPS = 16


def _bare(node: Node) -> Node:
    """Without views, and casts between floats that lose nothing."""
    while source := node.args[0] if _widens(node) else reshaped(node):
        node = source
    return node


def _widens(node: Node) -> bool:
    if node.target is not CAST or not value(node.args[0]).is_floating_point():
        return False
    return torch.promote_types(value(node.args[0]).dtype, value(node).dtype) == value(node).dtype


def _factors(fold: Node) -> list[tuple[Node, Node]]:
    """Each way to see a fold as the sum of weights times values."""
    if fold.target is _primitives.contract:
        return [fold.args[:2], fold.args[1::-1]]
    product = _bare(fold.args[0])
    if fold.args[3] != "sum" or product.target is not aten.mul.Tensor or len(product.all_input_nodes) != 2:
        return []
    if any(value(x).dim() != value(product).dim() for x in product.args):
        return []
    return [product.args, product.args[::-1]]


def _is_dot(node: Node) -> bool:
    """Whether it is one sum along the last dim, for each row and head."""
    if node.target not in _DOTS or not value(node).is_floating_point() or value(node.args[0]).dim() < 2:
        return False
    if node.target is aten.sum.dim_IntList:
        rank = value(node.args[0]).dim()
        return [dim % rank for dim in node.args[1] or ()] == [rank - 1] and value(
            node.args[0]
        ).is_floating_point()
    return same(value(node).shape[-1], 1)


def _path(node: Node, total: int, read: set[Node], budget: int = _MOST_STEPS) -> list[Node] | None:
    """The nodes from a dot product that reads any of `read` to `node`, by elementwise ops."""
    if _is_dot(node):
        return None if sources(node.args[0], total).isdisjoint(read) else [node]
    if not budget or not (reshaped(node) or is_pointwise(node)):
        return None
    inner = node.all_input_nodes if is_pointwise(node) else [reshaped(node)]
    found = {
        x: path for x in inner if (path := _path(x, total, read, budget // len(inner) - (len(inner) == 1)))
    }
    if not found or len({path[0] for path in found.values()}) > 1:
        return None
    if is_pointwise(node) and not all(same(value(x).shape, value(node).shape) for x in found):
        return None
    return list(dict.fromkeys([*(step for path in found.values() for step in path), node]))


def _terms(dot: Node) -> Node:
    rows = dot.args[0]
    if dot.target is aten.sum.dim_IntList:
        return rows
    vector = insert(dot, aten.squeeze.dim, dot.args[1], -1)
    if dot.target is _primitives.matmul:
        total = value(rows).shape[0]
        total = insert(dot, aten.sym_size.int, rows, 0) if isinstance(total, torch.SymInt) else total
        vector = insert(dot, _primitives.broadcast, vector, *dot.args[2:], total)
    wide = torch.promote_types(value(rows).dtype, torch.float32)
    return insert(dot, aten.mul.Tensor, insert(dot, CAST, rows, wide), vector)


def _fuse(graph: Graph, fold: Node, weights: Node, values: Node) -> bool:
    layout = fold.args[2:4] if fold.target is _primitives.contract else fold.args[1:3]
    softmax, shape = _bare(weights), value(values).shape
    if softmax.target is not _primitives.segment_softmax or softmax.args[1:] != (*layout, False):
        return False
    if not same(shape[:1], value(softmax).shape[:1]):
        return False
    if len(shape) < 2 or not same(value(weights).shape, (*shape[:-1], 1)) or not is_plain(values):
        return False
    if (
        not value(values).is_floating_point()
        or not value(fold).is_floating_point()
        or language_for(softmax) is None
    ):
        return False
    if not (path := _path(softmax.args[0], shape[0], sources(values, shape[0]))):
        return False
    depth = value(path[0].args[0]).shape[-1]
    if not all(isinstance(size, int) and 1 < size <= WIDEST for size in (depth, shape[-1])):
        return False
    if _changes_between(path[0], fold):
        return False
    # The scores replace the softmax's input for its other users, so no input of the kernel may need that.
    stores_scores = _has_other_users(softmax, fold)
    if stores_scores and _descends_from(values, softmax):
        return False

    recipe = Recipe(lower.pool)
    recipe.copy_of(values)
    recipe.add(path[0], _terms(path[0]))
    for node in path[1:]:
        recipe.add(node)
    recipe.graph.output([recipe.copy_of(values), recipe.copy_of(path[-1])])
    pooled, *scores = call(recipe, fold, layout, [fold, *([path[-1]] if stores_scores else [])])
    decisions.lowered(softmax.target, "one pass with its scores and the weighted sum", softmax)
    fold.replace_all_uses_with(pooled)
    if stores_scores:
        softmax.replace_input_with(path[-1], scores[0])
    graph.erase_node(fold)
    settle(graph, [])
    graph.eliminate_dead_code()
    return True


def _has_other_users(softmax: Node, fold: Node) -> bool:
    """Whether anything but the fold needs the weights, as a backward pass does."""
    node = softmax
    while node is not fold and len(node.users) == 1:
        node = next(iter(node.users))
    return node is not fold


def _changes_between(first: Node, last: Node) -> bool:
    while first is not last and not is_mutation(first):
        first = first.next
    return first is not last


def _descends_from(node: Node, ancestor: Node) -> bool:
    later, current = {ancestor}, ancestor
    while current is not node and current.op != "output":
        current = current.next
        if later.intersection(current.all_input_nodes):
            later.add(current)
    return node in later


def fuse_pooling(graph: Graph) -> int:
    folds = [
        node for node in graph.nodes if node.target in (_primitives.segment_reduce, _primitives.contract)
    ]
    return sum(
        not fold._erased and any(_fuse(graph, fold, *pair) for pair in _factors(fold)) for fold in folds
    )
