"""Which FX nodes map each element to the element in the same place."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..passes.fx_nodes import aten

Node = Any  # An FX node. Its own type makes every argument a union of twenty types.

# Ops that Inductor lowers to Pointwise IR on every back end, with no buffer in between.
_NAMES = """
abs add atan bitwise_and bitwise_not bitwise_or bitwise_xor ceil clone cos div eq erf exp exp2 expm1 floor ge gt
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


def keeps_rows(node: Node) -> bool:
    """Whether it is a view that only adds or drops dims of size 1, after the first."""
    if packet(node) not in _VIEWS or node.target is aten.view.dtype or not is_plain(node):
        return False
    source = node.args[0]
    before, after = value(source).shape, value(node).shape
    if node.target is aten.permute.default:
        moved = [dim % len(before) for dim in node.args[1] if not same(before[dim], 1)]
        if moved != sorted(moved):
            return False
    return bool(before and after) and same(before[0], after[0]) and same(row_shape(source), row_shape(node))


def sources(node: Node, total: Any) -> set[Node]:
    """The tensors of `total` rows that a kernel reads when it evaluates `node` in place."""
    found, seen, waiting = set(), set(), [node]
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if not isinstance(value(node), torch.Tensor) or not same(value(node).shape[:1], (total,)):
            continue
        found.add(node)  # It may be stored, if it is costly or has many users.
        if (
            packet(node) in _VIEWS
            or node.target is CAST
            or torch.Tag.pointwise in getattr(node.target, "tags", ())
        ):
            waiting += node.all_input_nodes
    return {node for node in found if row_shape(node) or not found.intersection(node.users)}
