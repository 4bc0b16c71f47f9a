"""Reads an attention mask as a sum of terms, none of which has an entry for each query and key.

Key masks and query masks are *thin*: one of their last two dims has size 1. Causal and window masks depend on
key - query alone, so one entry for each diagonal describes them. The checks then take time in proportion to S.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...analysis.facts import Facts, hides
from ...dims import lift
from ...emit.runtime import HIDDEN
from ...nodes import Proxy, arguments, aten, constant, is_size, op_of, ops, rank, shape, value, wide_dims
from ...rule import rule_of
from ..moves import counts_up

_COMPARISONS = ops("lt le gt ge eq ne")
_ALL = ops("__and__ bitwise_and logical_and mul")
_ANY = ops("__or__ bitwise_or logical_or")
_NOT = ops("bitwise_not logical_not")


class Term(NamedTuple):
    """A thin one has its node's rank. Any other has one entry for each diagonal, from the lowest."""

    tensor: Proxy
    # How often its diagonals can change from seen to hidden, as far as the graph tells. 0 if it is thin.
    edges: int


class _Opaque(Exception):
    pass


class Structure:
    def __init__(self, facts: Facts, queries: Any, keys: Any, device: torch.device) -> None:
        self.facts, self.call, self.sizes = facts, facts.call, (queries, keys)
        self.diagonals = self.call(torch.arange, 1 - queries, keys, device=device)

    def terms(self, node: Node, steps: Collection[Node]) -> list[Term] | None:
        """What masks add to the scores, up to how far below `HIDDEN` a hidden one lies. None if they have no such form."""
        try:
            return (
                self._hiding(node, False, -torch.inf)
                if value(node).dtype == torch.bool
                else self._added(node, 1, steps)
            )
        except _Opaque:
            return None

    def _added(self, node: Any, factor: float, steps: Collection[Node]) -> list[Term]:
        facts = self.facts
        if not isinstance(node, Node) or constant(node) is not None:
            if constant(node) != 0:
                raise _Opaque
            return []
        if node in facts.known and (term := self._simple(node)):
            return [term._replace(tensor=term.tensor.float() * factor)]
        if not facts.is_masked(node) and node not in steps:
            return []
        if chosen := facts.branches(node):
            condition, sides = chosen[0], chosen[1:]
            for truth, fill, rest in ((True, *sides), (False, *sides[::-1])):
                if hides(fill) and (low := constant(fill) * factor) <= HIDDEN:  # type: ignore[operator]
                    own = _lifted(self._hiding(condition, truth, low), condition, node)
                    return own + _lifted(self._added(rest, factor, steps), rest, node)
            raise _Opaque
        if facts.is_move(node):
            return self._moved(node, lambda x: self._added(x, factor, steps))
        terms = facts.terms(node)
        if node in facts.known and not terms:
            raise _Opaque
        return [term for x, own in terms for term in _lifted(self._added(x, factor * own, steps), x, node)]

    def _hiding(self, node: Node, truth: bool, low: float) -> list[Term]:
        """Terms that are `low` wherever the node has this truth."""
        if node not in self.facts.known:
            raise _Opaque
        if term := self._simple(node):
            is_low = (term.tensor != 0) if truth else (term.tensor == 0)
            return [term._replace(tensor=self.call(torch.where, is_low, max(low, -1e30), 0.0))]
        rule, op = rule_of(node), op_of(node)
        is_bool = [value(x).dtype == torch.bool for x in rule.operands]
        if rule.is_move:
            return self._moved(node, lambda x: self._hiding(x, truth, low))
        if not rule.is_elementwise:
            raise _Opaque
        is_tested = op in (aten.eq, aten.ne) and constant(node.args[1]) == 0
        if (op in _NOT and all(is_bool)) or (is_tested and op is aten.eq):
            parts, truth = rule.operands[:1], not truth
        elif is_tested or (rule.is_copy and (all(is_bool) or value(node).dtype == torch.bool)):
            parts = rule.operands[:1]
        elif op in (_ANY if truth else _ALL) and len(is_bool) == 2 and (all(is_bool) or op is aten.mul):
            parts = rule.operands
        else:
            raise _Opaque
        return [term for x in parts for term in _lifted(self._hiding(x, truth, low), x, node)]

    def _moved(self, node: Node, terms_of: Callable[[Node], list[Term]]) -> list[Term]:
        if not _keeps_matrices(node):
            raise _Opaque
        rule = rule_of(node)
        return [
            term if term.edges else term._replace(tensor=rule.move(self.facts.values, [term.tensor], 0))
            for term in terms_of(rule.operands[0])
        ]

    def _simple(self, node: Node) -> Term | None:
        varies = {dim - rank(node) for dim in self.facts.varies(node)}
        if not varies >= {-2, -1}:
            return Term(self.facts.compact(node), 0)
        is_whole = varies == {-2, -1} and all(map(is_size, shape(node)[-2:], self.sizes))
        return self._by_diagonal(node) if is_whole else None

    def _by_diagonal(self, node: Node) -> Term | None:
        facts, rule, op = self.facts, rule_of(node), op_of(node)
        if not facts.varies(node):
            return Term(facts.compact(node).reshape([1] * bool(rank(node))), 0)
        if rule.is_pinned or rank(node) < 2:
            return None
        if rule.is_move:
            return self._by_diagonal(rule.operands[0]) if _keeps_matrices(node) else None
        if op in (aten.tril, aten.triu) and all(map(is_size, shape(node)[-2:], self.sizes)):
            edge, inner = arguments(node)["diagonal"], self._by_diagonal(rule.operands[0])
            is_out = self.diagonals > edge if op is aten.tril else self.diagonals < edge  # type: ignore[operator]
            return inner and Term(
                self.call(torch.where, is_out, inner.tensor.new_zeros(()), inner.tensor), inner.edges + 1
            )
        if op in _COMPARISONS | {aten.sub} and not node.kwargs and rule.is_elementwise:
            counted = [self._counter(x) for x in rule.operands]
            if len(counted) == 2 and set(counted) == {-2, -1}:
                # Shifting both by the same amount changes nothing, so the first query stands for all.
                starts = [facts.compact(x).flatten()[:1] for x in rule.operands]
                given = [
                    start + self.diagonals if dim == -1 else start for start, dim in zip(starts, counted)
                ]
                return Term(facts.values.repeat(node, given, is_shared=True), 2 if op is aten.sub else 1)
        parts: list[Any] = [self._by_diagonal(x) for x in rule.operands] if rule.is_elementwise else [None]
        if None in parts:
            return None
        edges = sum(part.edges for part in parts)
        return Term(facts.values.repeat(node, [part.tensor for part in parts], is_shared=True), edges)

    def _counter(self, node: Node) -> int | None:
        """The dim, from the end, along which the node counts up, if it is the same along all others."""
        while op_of(node) is aten.expand and not rule_of(node).is_pinned:
            node = rule_of(node).operands[0]
        wide = wide_dims(node)
        return min(wide) - rank(node) if len(wide) == 1 and counts_up(node) is not None else None


def _keeps_matrices(node: Node) -> bool:
    """Whether a move leaves the last two dims as they are."""
    rule = rule_of(node)
    x = rule.operands[0]
    if len(rule.operands) > 1 or min(rank(x), rank(node)) < 2:
        return False
    if rule.dims is None:
        return all(map(is_size, shape(node)[-2:], shape(x)[-2:]))
    return rule.dims[0][-2:] == (rank(node) - 2, rank(node) - 1) and None not in rule.dims[0]


def _lifted(terms: list[Term], x: Node, node: Node) -> list[Term]:
    return [term if term.edges else term._replace(tensor=lift(term.tensor, x, node)) for term in terms]
