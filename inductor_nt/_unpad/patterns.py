"""Attention in a graph, whether one op or written out as matmul, softmax and matmul."""

from __future__ import annotations

from typing import NamedTuple

from torch.fx import Node

from . import carries as table
from .nodes import arguments, aten, constant, first, is_shaped_as, is_size, op_of, operands, ops, rank, shape
from .runtime import HIDDEN

_UNCHANGED = table.COPIES - {aten.detach}


class Attention(NamedTuple):
    query: Node
    key: Node
    value: Node
    # The operand of the softmax, or the mask of an SDPA.
    bias: Node | None
    # Written out: the nodes from q @ k to the softmax's operand. Its keys are transposed.
    steps: tuple[Node, ...]
    scale: float | None
    # The scaled scores become ``cap * tanh(scores)``.
    cap: float | None
    dropout_p: float
    is_causal: bool


def attention(node: Node, pinned: set[Node]) -> Attention | None:
    if op_of(node) is table.SDPA:
        given = arguments(node)
        if not isinstance(given["scale"], (int, float, type(None))):
            return None
        tensors = given["query"], given["key"], given["value"], given["attn_mask"]
        return Attention(*tensors, (), given["scale"], None, given["dropout_p"], given["is_causal"])
    if op_of(node) not in table.MATMULS or min(map(rank, operands(node))) < 3:
        return None
    weights, values = operands(node)
    dropout_p, after = 0.0, []
    while op_of(weights) not in table.SOFTMAXES:
        if op_of(weights) is aten.dropout and not dropout_p:
            dropout_p = arguments(weights)["p"]
        elif not _keeps_matrices(weights):
            return None
        after.append(weights)
        weights = first(weights)
    steps = _steps(first(weights))
    if not steps or arguments(weights)["dim"] % rank(weights) != rank(weights) - 1:
        return None
    chain = [*steps, weights, *after]
    is_drawn_once = not dropout_p or all(len(step.users) == 1 for step in after)
    if not is_drawn_once or any(
        x in pinned or x.meta["modes"].grad != node.meta["modes"].grad for x in chain
    ):
        return None
    scale, cap = _factors(steps)
    query, key = operands(steps[0])[-2:]
    return (
        Attention(query, key, values, steps[-1], tuple(steps), scale, cap, dropout_p, False)
        if scale
        else None
    )


def _keeps_matrices(node: Node) -> bool:
    """A copy, a cast, or a view that only regroups the leading dims."""
    if op_of(node) in _UNCHANGED:
        return node.meta["val"].is_floating_point()
    if not table.is_reshape(node) or min(rank(node), rank(first(node))) < 3:
        return False
    return all(map(is_size, shape(node)[-2:], shape(first(node))[-2:]))


def factor(node: Node) -> tuple[Node, float] | None:
    """The tensor and the number, if the node multiplies one by the other, and the number is positive."""
    if op_of(node) not in (aten.mul, aten.div) or node.kwargs.get("rounding_mode"):
        return None
    for x, other in (node.args, node.args[::-1])[: 1 if op_of(node) is aten.div else 2]:
        if isinstance(x, Node) and (number := constant(other) or 0) > 0:
            return x, 1 / number if op_of(node) is aten.div else number
    return None


def branches(node: Node) -> tuple[Node, object, object] | None:
    """The condition, and the values where it holds and where it does not."""
    if op_of(node) is aten.masked_fill:
        return node.args[1], node.args[2], node.args[0]  # type: ignore[return-value]
    return node.args if op_of(node) is aten.where and len(node.args) == 3 else None  # type: ignore[return-value]


def floor(node: Node) -> Node | None:
    """The tensor, if the node only keeps it from overflowing downwards."""
    if op_of(node) not in ops("maximum max clamp_min clamp") or len(node.args) != 2 or node.kwargs:
        return None
    return first(node) if table.is_pointwise(node) and hides(node.args[1]) else None


def hides(operand: object) -> bool:
    return (constant(operand) or 0) <= HIDDEN


def _steps(node: Node, budget: int = 16) -> list[Node] | None:
    """The way from a product of queries and keys to `node`."""
    if op_of(node) in table.MATMULS or (op_of(node) is aten.baddbmm and arguments(node)["beta"] == 1):
        return [node] if min(map(rank, operands(node)[-2:])) >= 3 else None
    sources: list[object] = []
    if scaled := factor(node):
        sources = [scaled[0]]
    elif chosen := branches(node):
        sources = [own for own, other in (chosen[1:], chosen[:0:-1]) if hides(other)]
    elif op_of(node) is aten.add and arguments(node)["alpha"] == 1:
        sources = list(node.args[:2])
    elif op_of(node) is aten.tanh or floor(node) or _keeps_matrices(node):
        sources = [first(node)]
    for source in sources if budget else []:
        if isinstance(source, Node) and (table.is_reshape(node) or is_shaped_as(source, node)):
            steps = _steps(source, budget - 1)
            if steps and not (op_of(node) is aten.add and node.args[0] is node.args[1]):
                return [*steps, node]
    return None


def _factors(steps: list[Node]) -> tuple[float | None, float | None]:
    """The scale and the cap. There is no scale if a tanh comes after a mask or another tanh."""
    is_biased = op_of(steps[0]) is aten.baddbmm
    numbers = [constant(arguments(steps[0])["alpha"]) if is_biased else 1.0]
    for step in steps[1:]:
        if scaled := factor(step):
            numbers[-1] = numbers[-1] and numbers[-1] * scaled[1]
        elif op_of(step) is aten.tanh:
            if is_biased or len(numbers) > 1:
                return None, None
            numbers.append(1.0)
        elif not _keeps_matrices(step):
            is_biased = True
    return numbers[0], numbers[1] if len(numbers) > 1 else None
