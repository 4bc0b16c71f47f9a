"""What masks and labels alone say about a node: where it is zero, and what is added to it.

A fact is a compact tensor: it has the node's rank, and size 1 in the dims along which it does not vary.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node

from . import carries as table
from . import patterns, runtime
from .nodes import Proxy, arguments, aten, constant, first, op_of, operands, ops, rank, shape, value
from .values import Values, combine

_JOINS = ops("cat stack")
_NEED_EVERY_DIM = _JOINS | ops("gather take_along_dim")


def lift(fact: Any, x: Node, node: Node) -> Any:
    """A fact about `x`, which broadcasts against `node`, at the node's rank."""
    return fact if fact is None or rank(x) == rank(node) else fact[(None,) * (rank(node) - rank(x))]


def moved_operands(node: Node) -> list[Node]:
    return operands(node) if op_of(node) in _JOINS else [first(node)]


class Facts:
    def __init__(self, values: Values, known: set[Node]) -> None:
        self.values, self.known = values, known
        self._pinned = values.analysis.writes.pinned
        self._zeros: dict[Node, Proxy | None] = {}
        self._masked: set[Node] = set()
        for node in values.analysis.graph.nodes:
            terms = (term for term in self._terms(node) if isinstance(term, Node))
            if node in known or self._masked.intersection(terms) or self.branches(node):
                self._masked.add(node)

    def is_move(self, node: Node) -> bool:
        """Whether it can be told ahead of the model which element goes where."""
        if op_of(node) not in table.MOVES or node in self._pinned:
            return False
        if not table.is_reshape(node) and self.values.axes.carries.get(node) is None:
            return False
        return self.known.issuperset(operands(node)[len(moved_operands(node)) :])

    def branches(self, node: Node) -> tuple[Node, Any, Any] | None:
        chosen = None if node in self._pinned else patterns.branches(node)
        return chosen if chosen and chosen[0] in self.known else None

    def move(self, node: Node, fact_of: Callable[[Node], Proxy | None], fill: Any) -> Proxy | None:
        """Move facts as the node moves its operands. `fill` stands in for elements that have none."""
        sources = moved_operands(node)
        facts = [fact_of(x) for x in sources]
        some = next((fact for fact in facts if fact is not None), None)
        if some is None or op_of(node) is aten.expand:
            return lift(some, first(node), node)
        call, axes = self.values.builder.call, self.values.axes
        if table.is_reshape(node):
            groups = [(old.start, old.stop, new.start, new.stop) for old, new in axes.groups[node]]
            return call(runtime.regroup, some, list(shape(first(node))), list(shape(node)), groups)
        wide = []
        for x, fact, dims in zip(sources, facts, axes.carries[node] or []):
            is_whole = op_of(node) in _NEED_EVERY_DIM
            sizes = [size if is_whole or dim is None else -1 for size, dim in zip(shape(x), dims)]
            wide.append(some.new_full(sizes, fill) if fact is None else fact.expand(sizes))
        if op_of(node) in (aten.pad, aten.constant_pad_nd):
            return call(aten.constant_pad_nd.default, wide[0], arguments(node)["pad"], fill)
        indices = [self.values.dense(index) for index in operands(node)[len(sources) :]]
        return self.values.repeat(node, wide + indices, is_shared=True)

    def compact(self, node: Node) -> Proxy:
        """The dense form, but not expanded."""
        if node not in self._pinned and node in self.known and rank(node) > 0:
            if op_of(node) is aten.expand:
                return lift(self.compact(first(node)), first(node), node)
            if op_of(node) in table.COPIES and self.values.axes.carries[node]:
                return self.compact(first(node)).to(value(node).dtype)
        return self.values.dense(node)

    def zeros(self, node: Any) -> Proxy | None:
        """Where the node is zero, both in the padded model and here."""
        if isinstance(node, Node) and node not in self._zeros:
            self._zeros[node] = self._find_zeros(node)
        return self._zeros[node] if isinstance(node, Node) else None

    def _find_zeros(self, node: Node) -> Proxy | None:
        op = op_of(node)
        if node in self.known:
            return self.compact(node) == 0 if rank(node) > 0 else None  # type: ignore[return-value]
        if node in self._pinned or not (table.is_reshape(node) or self.values.axes.carries.get(node)):
            return None
        if self.is_move(node) and op not in table.SPLITS:
            return self.move(node, self.zeros, False)
        if op in table.COPIES or op is aten.dropout or patterns.factor(node):
            return self.zeros(first(node))
        if op is aten.mul:
            return combine(operator.or_, *(lift(self.zeros(x), x, node) for x in operands(node)))
        if (chosen := self.branches(node)) and 0 in (zero := [constant(branch) for branch in chosen[1:]]):
            condition = lift(self.compact(chosen[0]), chosen[0], node)
            return condition if zero[0] == 0 else ~condition
        return self.hidden(node) if op in table.SOFTMAXES else None

    def hidden(self, softmax: Node) -> Proxy | None:
        """The scores that a mask puts so far below another that they get no weight."""
        bias = self.bias(first(softmax))
        return (
            None
            if bias is None
            else self.values.builder.call(runtime.hidden, bias, arguments(softmax)["dim"])
        )

    def is_masked(self, node: Node) -> bool:
        return node in self._masked

    def bias(
        self,
        node: Any,
        learnt: Callable[[Node], Proxy | None] = lambda node: None,
        steps: Collection[Node] = (),
        has_masks: bool = True,
    ) -> Any:
        """Read the node as a sum of masks and other terms, and give the masks plus `learnt` of each other term.

        The product of queries and keys at the start of `steps` counts as nothing.
        """
        if not isinstance(node, Node) or (rank(node) == 0 and constant(node) is not None):
            return constant(node) if has_masks else None
        if node in self.known:
            return self.compact(node) if has_masks else None
        if node not in self._masked and node not in steps:
            return learnt(node)

        def part(x: Any) -> Any:
            found = self.bias(x, learnt, steps, has_masks)
            if isinstance(found, Proxy) and not value(x).is_floating_point():
                found = found.to(value(node).dtype)
            elif isinstance(found, Proxy) and not node.meta["modes"].grad:
                found = found.detach()
            if isinstance(found, (int, float)):
                options = {"dtype": value(node).dtype, "device": value(node).device}
                return self.values.builder.call(torch.full, (1,) * rank(node), found, **options)
            return found if self.is_move(node) else lift(found, x, node)

        if chosen := self.branches(node):
            if not has_masks and any(map(patterns.hides, chosen[1:])):
                return combine(operator.add, part(chosen[1]), part(chosen[2]))
            yes, no = part(chosen[1]), part(chosen[2])
            condition = lift(self.compact(chosen[0]), chosen[0], node)
            return (
                None
                if yes is None and no is None
                else self.values.builder.call(torch.where, condition, _or_zero(yes), _or_zero(no))
            )
        if self.is_move(node):
            return self.move(node, part, 0)
        if patterns.branches(node):
            return learnt(node)
        total = combine(operator.add, *map(part, self._terms(node)))
        if op_of(node) is aten.baddbmm and node not in steps and learnt(node) is not None:
            return learnt(node)
        scaled = patterns.factor(node)
        return total * scaled[1] if scaled and total is not None else total

    def _terms(self, node: Node) -> list[Any]:
        """The operands that the node is a sum, a positive multiple or a rearrangement of."""
        op = op_of(node)
        if (
            node in self._pinned
            or node not in self.values.axes.factors
            or not value(node).is_floating_point()
        ):
            return []
        if op is aten.add and arguments(node)["alpha"] == 1:
            return list(node.args[:2])
        if self.is_move(node):
            return (
                [] if op in table.SPLITS or op in (aten.pad, aten.constant_pad_nd) else moved_operands(node)
            )
        if (op in table.COPIES and op is not aten.detach) or (
            op is aten.baddbmm and arguments(node)["beta"] == 1
        ):
            return (
                [first(node)]
                if self.values.axes.carries[node] and value(first(node)).is_floating_point()
                else []
            )
        scaled = patterns.factor(node)
        return [scaled[0]] if scaled else [first(node)] if patterns.floor(node) else []


def _or_zero(part: Any) -> Any:
    return 0.0 if part is None else part
