"""Whether layers give finite values and derivatives on any rows.

A weight's gradient sums over spare rows too. Their own gradient is zero, but zero times infinity is not.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ..nodes import aten, op_of, ops

_ACTIVATIONS = ops("relu gelu silu mish elu leaky_relu softplus sigmoid tanh hardtanh hardswish sin cos erf")
_CHOICES = ops("where masked_fill clamp clamp_min clamp_max maximum minimum eq ne lt le gt ge")
_KEEP_SIGN = {*ops("to _to_copy type_as clone contiguous alias view reshape unsqueeze mean sum"), "to"}
_TOTAL = {*ops("add sub rsub mul neg abs square dropout detach"), *_ACTIVATIONS, *_CHOICES, *_KEEP_SIGN}
_NOT_NEGATIVE = ops("square abs relu sigmoid softmax var")
# For each, the operand that must not come near zero.
_POLES = {aten.div: 1, aten.floor_divide: 1} | dict.fromkeys(ops("reciprocal sqrt rsqrt log"), 0)
_NORMS = {aten.layer_norm: 4, aten.rms_norm: 3}  # The place of their eps.


def are_finite(nodes: Sequence[Node], rows: Collection[Node]) -> bool:
    """The nodes are plain. What does not depend on `rows` is the same for real ones."""
    varying = set(rows)
    for node in nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            if not _is_finite(node, varying):
                return False
            varying.add(node)
    return True


def _is_finite(node: Any, varying: set[Node]) -> bool:
    op, numbers = op_of(node), (x for x in tree_leaves((node.args, node.kwargs)) if isinstance(x, float))
    if node.meta.get("dtype") == torch.float16 or not all(abs(x) < 1e30 for x in numbers):
        return False
    if op in _NORMS:
        return (node.args[_NORMS[op] :] or [node.kwargs.get("eps")])[0] != 0
    if op is aten.pow and isinstance(node.args[1], (int, float)):
        return (node.args[1] >= 1 and node.args[1] % 1 == 0) or _least(node.args[0]) > 0
    if op in _POLES:
        operand = node.args[_POLES[op]]
        return not (isinstance(operand, Node) and operand in varying) or _least(operand) > 0
    return op in _TOTAL or not node.meta.get("is_elementwise")


def _least(x: Any) -> float:
    """Above 0 if `x` is positive, 0 if it is not negative, and else minus infinity."""
    if not isinstance(x, Node):
        return x if isinstance(x, (int, float)) and x >= 0 else -math.inf
    op, args = op_of(x), x.args
    if op is aten.sum and _holds_the_likeliest(args[0]):
        return 1
    if op in _KEEP_SIGN:
        return _least(args[0])
    if op is aten.add and len(args) == 2 and not x.kwargs:
        return _least(args[0]) + _least(args[1])
    if op in (aten.clamp, aten.clamp_min) and len(args) == 2 and not x.kwargs:
        return _least(args[1])
    is_square = (op is aten.pow and args[1] == 2) or (op is aten.mul and args[0] is args[1])
    return 0 if is_square or op in _NOT_NEGATIVE else -math.inf


def _holds_the_likeliest(x: Any) -> bool:
    """Whether these are a router's largest probabilities."""
    if op_of(x) is not operator.getitem or x.args[1] != 0 or op_of(top := x.args[0]) is not aten.topk:
        return False
    return op_of(top.args[0]) is aten.softmax and all(top.args[3:4]) and top.kwargs.get("largest", True)
