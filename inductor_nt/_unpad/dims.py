"""Where an op takes the dims of its operands, and the facts that follow them there."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Node

from .nodes import Proxy, rank

# For each dim of an operand, its dim in the result, or None if the op reads across it.
Dims = tuple[int | None, ...]
# Marks elements of a node. It has the node's rank, and may have size 1 in dims along which it does not vary.
Fact = Proxy


def whole(x: Node) -> Dims:
    return (None,) * rank(x)


def all_but(x: Node, dims: Iterable[int]) -> Dims:
    read = {dim % max(rank(x), 1) for dim in dims}
    return tuple(None if dim in read else dim for dim in range(rank(x)))


def broadcast(x: Node, node: Node) -> Dims:
    return tuple(range(rank(node) - rank(x), rank(node)))


def lift(fact: Any, x: Node, node: Node) -> Any:
    """A fact about `x`, which broadcasts against `node`, at the node's rank."""
    return fact if fact is None or rank(x) == rank(node) else fact[(None,) * (rank(node) - rank(x))]


def carried(fact: Fact, dims: Dims, node: Node) -> Fact:
    """The elements of the result that read a flagged one of an operand with these dims."""
    for own in reversed(range(len(dims))):
        if dims[own] is None:
            fact = fact.any(own)
    kept = [dim for dim in dims if dim is not None]
    if kept != sorted(kept):
        fact = fact.permute([kept.index(dim) for dim in sorted(kept)])
    for dim in range(rank(node)):
        if dim not in kept:
            fact = fact.unsqueeze(dim)
    return fact


def fold(function: Callable[[Any, Any], Any], parts: Iterable[Any]) -> Any:
    """Combine the parts that exist. None if none does."""
    present = [part for part in parts if part is not None]
    return functools.reduce(function, present) if present else None


def union(facts: Iterable[Fact | None]) -> Any:
    return fold(operator.or_, facts)
