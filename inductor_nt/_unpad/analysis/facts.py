"""What masks and labels alone say about a node: where it is zero, and what is added to it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..dims import Fact, fold, lift
from ..emit import runtime
from ..emit.values import Values
from ..nodes import Proxy, constant, is_float, is_size, is_tensor, is_tuple, rank, value, wide_dims
from ..rule import rule_of


def hides(operand: object) -> bool:
    """Whether it is a number so low that a score gets no weight."""
    return (constant(operand) or 0) <= runtime.HIDDEN


class Facts:
    def __init__(self, values: Values, known: set[Node], nodes: Iterable[Node]) -> None:
        self.values, self.call, self.known = values, values.call, known
        self.found_zeros: dict[Node, Fact | None] = {}
        # The masks that were added to an input before the graph began.
        self.given_bias: dict[Node, Fact] = {}
        self._nodes = nodes
        self._masked: set[Node] | None = None
        self._varies: dict[Node, frozenset[int]] = {}

    def is_move(self, node: Node) -> bool:
        """Whether it can be told ahead of the model which element goes where."""
        rule = rule_of(node)
        return rule.is_move and self.known.issuperset(rule.operands[len(rule.moved()) :])

    def branches(self, node: Node) -> tuple[Node, Any, Any] | None:
        chosen = rule_of(node).branches()
        return chosen if chosen and chosen[0] in self.known else None

    def move(self, node: Node, fact_of: Callable[[Node], Fact | None], fill: Any) -> Fact | None:
        rule = rule_of(node)
        facts = [fact_of(x) for x in rule.moved()]
        return None if all(fact is None for fact in facts) else rule.move(self.values, facts, fill)

    def varies(self, node: Node) -> frozenset[int]:
        """The dims in which `compact` gives a known node more than one entry."""
        if node not in self._varies:
            rule, dims = rule_of(node), wide_dims(node)
            if node.op == "placeholder":
                dims = frozenset(dim for dim in dims if not is_size(value(node).stride(dim), 0))
            elif rule.is_elementwise or (
                self.is_move(node) and len(rule.operands) == 1 and not is_tuple(node)
            ):
                images = (rule.image(number, self._matter(node, x)) for number, x in enumerate(rule.operands))
                dims = frozenset().union(*images)
            self._varies[node] = dims
        return self._varies[node]

    def _matter(self, node: Node, x: Node) -> Collection[int]:
        rule = rule_of(node)
        if is_tuple(x):
            return range(rank(x))
        read = [dim for dim in range(rank(x)) if rule.is_move and rule.reads_across(0, [dim])]
        return self.varies(x).union(read)

    def compact(self, node: Node) -> Fact:
        """The value of a known node, with size 1 in the dims along which it is only expanded."""
        rule = rule_of(node)
        if self.varies(node) == wide_dims(node):
            return self.values.dense(node)
        if node.op == "placeholder":
            return self.call(runtime.compacted, self.values.dense(node))
        if rule.is_move:
            return rule.move(self.values, [self.compact(rule.operands[0])], rule.fill)
        return rule.on_compact(self.values, [self.compact(x) for x in rule.operands])

    def zeros(self, node: Any) -> Fact | None:
        """Where the node is zero because of a mask, both in the padded model and here."""
        if not is_tensor(node) or is_tuple(node):
            return None
        if node not in self.found_zeros:
            if node in self.known:
                found = self.compact(node) == 0 if rank(node) > 0 else None
            elif self.is_move(node):
                found = self.move(node, self.zeros, False)
            else:
                found = rule_of(node).zeros(self)
            self.found_zeros[node] = found
        return self.found_zeros[node]

    def hidden(self, node: Node, dims: Sequence[int]) -> Fact | None:
        """The elements that a mask puts so far below another along `dims` that they get no weight."""
        bias = self.bias(node) if node not in self.known and rank(node) > 0 else None
        return None if bias is None else self.call(runtime.hidden, bias, list(dims))

    def is_masked(self, node: Node) -> bool:
        """Whether something known is added to the node, or put in the place of some of its elements."""
        if self._masked is None:
            self._masked = set(self.given_bias)
            for one in filter(is_tensor, self._nodes):
                terms = (term for term, _ in self.terms(one) if isinstance(term, Node))
                if one in self.known or self._masked.intersection(terms) or self.branches(one):
                    self._masked.add(one)
        return node in self._masked

    def terms(self, node: Node) -> list[tuple[Any, float]]:
        """The operands that the node is a sum, a multiple or a rearrangement of."""
        if not value(node).is_floating_point() or is_tuple(node):
            return []
        rule = rule_of(node)
        return (
            [(x, 1) for x in rule.moved() if not is_tuple(x)]
            if self.is_move(node) and not rule.fill
            else rule.terms()
        )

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
        if node in self.given_bias:
            return self.given_bias[node]
        if not self.is_masked(node) and node not in steps:
            return learnt(node)

        def part(x: Any, factor: float = 1) -> Any:
            found = self.bias(x, learnt, steps, has_masks)
            if isinstance(found, (int, float)):
                found = self.call(torch.full, (1,) * rank(node), found, **_options(node))
            elif found is not None:
                found = found if is_float(x) else found.to(value(node).dtype)
                found = found if node.meta["modes"].grad else found.detach()
                found = found if self.is_move(node) else lift(found, x, node)
            return found if found is None or factor == 1 else found * factor

        if chosen := self.branches(node):
            yes, no = part(chosen[1]), part(chosen[2])
            if (yes is None and no is None) or (not has_masks and any(map(hides, chosen[1:]))):
                return fold(operator.add, (yes, no))
            condition = lift(self.compact(chosen[0]), chosen[0], node)
            return self.call(torch.where, condition, *(0.0 if side is None else side for side in (yes, no)))
        if self.is_move(node):
            return self.move(node, part, 0)
        if rule_of(node).branches() or (
            rule_of(node).work() and node not in steps and learnt(node) is not None
        ):
            return learnt(node)
        return fold(operator.add, (part(x, factor) for x, factor in self.terms(node)))


def _options(node: Node) -> dict[str, Any]:
    return {"dtype": value(node).dtype, "device": node.meta.get("device", value(node).device)}
