"""Which FX nodes map each element to the element in the same place."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..passes.fx_nodes import aten

Node = Any  # An FX node. Its own type makes every argument a union of twenty types.

# Ops that Inductor lowers to Pointwise IR on every back end, with no buffer in between.
_NAMES = """
abs add atan bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp_max clamp_min clone cos div eq erf exp exp2 expm1 floor ge gt
isinf isnan le log log1p log2 logical_and logical_not logical_or lt maximum minimum mul ne neg pow reciprocal relu
rsqrt sigmoid sign sin sqrt sub tanh trunc where
"""
CAST = torch.ops.prims.convert_element_type.default
_POINTWISE = {getattr(aten, name) for name in _NAMES.split()}
# These keep the order of the elements if they keep their number.
_VIEWS = {
    *(aten.alias, aten.detach, aten.expand, aten.reshape, aten.select, aten.slice),
    *(aten.squeeze, aten.unsqueeze, aten.view, aten._unsafe_view, aten.permute),
}
_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


def value(node: Node) -> Any:
    return node.meta.get("val")


def same(a: Any, b: Any) -> bool:
    return statically_known_true(sym_eq(a, b))


def row_shape(node: Node) -> list[Any]:
    """The sizes after the first, but for those of 1."""
    return [size for size in value(node).shape[1:] if not same(size, 1)]


def is_plain(node: Node) -> bool:
    """Whether it is a tensor of ordinary numbers."""
    return isinstance(value(node), torch.Tensor) and value(node).dtype in _DTYPES


def packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def is_pointwise(node: Node) -> bool:
    if packet(node) not in _POINTWISE and node.target is not CAST:
        return False
    if packet(node) is aten.pow and not value(node).is_floating_point():  # That one calls ATen.
        return False
    return all(map(is_plain, (node, *node.all_input_nodes)))


def reshaped(node: Node) -> Node | None:
    """The tensor whose elements it has, in their order, if it only adds or drops dims of size 1."""
    if node.target is aten.select_scatter.default:  # The gradient of such a drop.
        source = node.args[1]
    elif packet(node) in _VIEWS and node.target is not aten.view.dtype:
        source = node.args[0]
    else:
        return None
    if not is_plain(node) or value(source).dtype != value(node).dtype:
        return None
    before, after = ([size for size in value(x).shape if not same(size, 1)] for x in (source, node))
    if node.target is aten.permute.default:
        shape = value(source).shape
        moved = [dim % len(shape) for dim in node.args[1] if not same(shape[dim], 1)]
        if moved != sorted(moved):
            return None
    # A tensor with no dims takes less part in type promotion.
    return source if value(source).dim() and value(node).dim() and same(before, after) else None


def is_bulky(node: Node, total: Any) -> bool:
    """Whether evaluating it in place takes a sine or a cosine, whose path for large arguments needs many registers."""
    return any(packet(x) in (aten.sin, aten.cos) for x in sources(node, total))


def sources(node: Node, total: Any) -> set[Node]:
    """The tensors of `total` rows that are read or computed where a kernel evaluates `node` in place."""
    found, waiting = set(), [node]
    while waiting:
        node = waiting.pop()
        if (
            node in found
            or not is_plain(node)
            or not any(same(size, total) for size in value(node).shape[:2])
        ):
            continue
        found.add(node)
        if (
            packet(node) in _VIEWS
            or node.target is CAST
            or torch.Tag.pointwise in getattr(node.target, "tags", ())
        ):
            waiting += node.all_input_nodes
    # A mask or a weight for each row is too little to be worth sharing.
    return {node for node in found if row_shape(node) or not found.intersection(node.users)}
