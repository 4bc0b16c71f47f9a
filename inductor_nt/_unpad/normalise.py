"""Fewer spellings for the rules to know, and no op that reads a tensor only for its dtype or shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from .nodes import arguments, aten, first, hint, is_size, memory, op_of, ops, rank, same_size, shape, value

# The op and arguments that replace a node's, or None to leave it.
_Spelling = tuple[Any, tuple[Any, ...], dict[str, Any]] | None


def respell(node: Node) -> None:
    if _returns_its_operand(node):
        node.replace_all_uses_with(first(node))
        return
    rule = _RULES.get(op_of(node))
    if spelling := rule and rule(node):
        node.target, node.args, node.kwargs = spelling


def insert(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node with the notes of `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    fakes = [value(arg) if isinstance(arg, Node) else arg for arg in args]
    with value(before).fake_mode, before.meta["modes"].entered():
        node.meta = before.meta | {"val": op(*fakes, **kwargs)}
    return node


def _returns_its_operand(node: Node) -> bool:
    """The trace sends all later uses of the operand through such a node, so it must never cut off a gradient."""
    if op_of(node) is aten.dropout:
        return not (arguments(node)["train"] and arguments(node)["p"])
    if op_of(node) not in ops("to type_as contiguous"):
        return False
    module: Any = node.graph.owning_module
    # Where it cannot, `contiguous` stays: a later view may rely on it.
    is_needed = op_of(node) is aten.contiguous and node.meta["modes"].grad == module.meta["modes"].grad
    return not is_needed and memory(node) == memory(first(node))


def _alias(operand: Node) -> _Spelling:
    return aten.alias.default, (operand,), {}


def _cast(node: Node) -> _Spelling:
    if value(node).device != value(first(node)).device or arguments(node).get("memory_format"):
        return None
    return aten.to.dtype, (first(node), value(node).dtype, False, arguments(node).get("copy", False)), {}


def _filled(fill: float | None) -> Callable[[Node], _Spelling]:
    def rule(node: Node) -> _Spelling:
        options = {"dtype": value(node).dtype, "device": value(node).device}
        number = arguments(node)["fill_value"] if fill is None else fill
        return (
            (aten.full.default, (list(shape(node)), number), options) if value(node).is_contiguous() else None
        )

    return rule


def _sized(op: Any) -> Callable[[Node], _Spelling]:
    return lambda node: (op, (first(node), list(shape(node))), {})


def _slice(node: Node) -> _Spelling:
    """A slice that takes everything. A table that happens to be as long as this batch is no such case."""
    dim = arguments(node)["dim"]
    old, new = shape(first(node))[dim], shape(node)[dim]
    both_vary = not is_size(old, hint(old)) and not is_size(new, hint(new))
    return _alias(first(node)) if is_size(old, new) or (both_vary and same_size(old, new)) else None


def _cat(node: Node) -> _Spelling:
    """A cache starts out as an empty tensor."""
    dim = arguments(node)["dim"]
    parts = [
        part
        for part in arguments(node)["tensors"]
        if rank(part) == rank(node) and not is_size(shape(part)[dim], 0)
    ]
    if len(parts) == 1:
        return aten.to.dtype, (parts[0], value(node).dtype, False, True), {}
    return (
        (node.target, (parts, dim), {}) if any(value(p).dtype == value(node).dtype for p in parts) else None
    )


def einsum_labels(node: Node) -> tuple[list[str], str] | None:
    """The labels of each operand and of the result, with capitals for the dims of an ellipsis."""
    equation, tensors = arguments(node)["equation"].replace(" ", ""), arguments(node)["tensors"]
    if "->" not in equation or ("..." in equation and equation != equation.lower()):
        return None
    left, right = equation.split("->")

    def spelled(labels: str, tensor: Node) -> str:
        return labels.replace("...", "ABCDEFGH"[8 - (rank(tensor) - len(labels) + 3) :])

    inputs = [spelled(labels, tensor) for labels, tensor in zip(left.split(","), tensors)]
    return (
        (inputs, spelled(right, node)) if all(len(set(labels)) == len(labels) for labels in inputs) else None
    )


def _einsum(node: Node) -> _Spelling:
    """A batch of matrix products, as attention and pooling are often written."""
    labels = einsum_labels(node)
    if labels is None or len(labels[0]) != 2:
        return None
    (left, right), out = labels
    batch = [label for label in out if label in left and label in right]
    rows, columns = (
        [label for label in own if label not in other] for own, other in ((left, right), (right, left))
    )
    summed = [label for label in left if label in right and label not in out]
    tensors = arguments(node)["tensors"]
    if len(summed) != 1 or len(rows) > 1 or len(columns) > 1 or not set(rows + columns) <= set(out):
        return None
    if not same_size(shape(tensors[0])[left.index(summed[0])], shape(tensors[1])[right.index(summed[0])]):
        return None

    def permuted(x: Node, own: Sequence[str], wanted: Sequence[str]) -> Node:
        order = [own.index(label) for label in wanted]
        return x if order == sorted(order) else insert(node, aten.permute.default, x, order)

    a = permuted(tensors[0], left, batch + rows + summed)
    b = permuted(tensors[1], right, batch + summed + columns)
    a = a if rows else insert(node, aten.unsqueeze.default, a, -2)
    b = b if columns else insert(node, aten.unsqueeze.default, b, -1)
    product = insert(node, aten.matmul.default, a, b)
    product = product if rows else insert(node, aten.squeeze.dim, product, -2)
    product = product if columns else insert(node, aten.squeeze.dim, product, -1)
    return _alias(permuted(product, batch + rows + columns, out))


_RULES: dict[Any, Callable[[Node], _Spelling]] = {
    aten.type_as: _cast,
    aten.to: _cast,
    aten.view_as: _sized(aten.reshape.default),
    aten.reshape_as: _sized(aten.reshape.default),
    aten.expand_as: _sized(aten.expand.default),
    aten.broadcast_to: _sized(aten.expand.default),
    aten.new_zeros: _filled(0),
    aten.new_empty: _filled(0),
    aten.new_ones: _filled(1),
    aten.new_full: _filled(None),
    aten.zeros_like: _filled(0),
    aten.empty_like: _filled(0),
    aten.ones_like: _filled(1),
    aten.full_like: _filled(None),
    aten.slice: _slice,
    aten.cat: _cat,
    aten.concat: _cat,
    aten.concatenate: _cat,
    aten.einsum: _einsum,
}
