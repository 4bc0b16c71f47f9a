"""Runs the end of a rewritten graph only on the rows that reach a result: those with a label, or those that are picked.

Logits are usually an output too, though in training few read them. Such an output is *deferred*: the graph gives what
its head takes, and the head runs on all rows only if somebody reads them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..emit import runtime
from ..emit.builder import reached
from ..emit.relayout import Copier, reordered
from ..nodes import Proxy, arguments, elements, is_tuple
from ..rule import rule_of
from ..rules.losses import OverClasses
from . import heads
from .exits import Exit
from .rewrite import Choice, Rewrite

# Of the packed work. For less, a last layer that is compiled apart from the others costs more than it saves.
_LEAST_SHARE = 0.04


class Demand:
    """It asks the checks for the number of rows, so every rewrite of a plan needs one."""

    def __init__(self, rewrite: Rewrite, exits: Sequence[Exit]) -> None:
        self.rewrite, self.values, self._exits = rewrite, rewrite.values, exits
        outputs = rewrite.analysis.outputs
        least = _LEAST_SHARE * sum(rule_of(node).work() for node in {*self.values.rows, *rewrite.fused})
        self.nodes: list[Node] = []
        for may_defer in (False, True) if self.values.builder.traced.meta["modes"].grad else (False,):
            nodes = self._suffix(may_defer)
            if sum(rule_of(node).work() for node in nodes) > least and self._is_whole(nodes, may_defer):
                self.nodes = nodes
                break
        self.deferred = [number for number, node in enumerate(outputs) if any(node is x for x in self.nodes)]
        if self.nodes:
            self._packing = self.values.packing(self.nodes[0])
            flags = (self._flags(x, reader) for x, reader in self._readers(self.nodes))
            self.flags = functools.reduce(operator.or_, flags) & self._packing.keep
            if any(node.meta.get("is_pinned") for node in _ancestors(self.flags.node)):
                self.nodes, self.deferred = [], []
                return
            count = self.flags.sum().clamp(min=2)  # Fewer would be compiled apart.
            self.count = rewrite.choose(Demand, Choice([], [count], 0))[1][0]

    @functools.cached_property
    def frontier(self) -> list[Node]:
        return self._frontier(self.nodes)

    def apply(self) -> dict[int, heads.Later]:
        """Change the builder's graph, which must have been described. Gives the graph of each deferred output."""
        values, packing, builder = self.values, self._packing, self.values.builder
        rewrite, first = self.rewrite, self.frontier[0] if self.deferred else None
        later = {
            number: heads.later(
                rewrite, rewrite.analysis.outputs[number], values.rows[first], heads.row_dim(rewrite, first)
            )
            for number in self.deferred
            if first
        }
        rows = values.call(_demanded, self.flags, packing.slots, self.count)
        slots = packing.slots.index_select(0, rows)
        start = next(iter(builder.graph.nodes))
        for node in sorted(_ancestors(slots.node)):  # Labels are often prepared only after the head.
            if node.op != "placeholder":
                start.prepend(node)
        copy = Copier(values, {packing.total.node: self.count.node, packing.slots.node: slots.node})
        for x in self.frontier:
            own = values.rows[x].node
            new = copy.new[own] = copy.stand_in(
                own, (own, rows.node, packing.total.node, *copy.geometry(x)), {}, reordered
            )
            own.append(new)
        for node in self.nodes:
            copy(values.rows[node].node)
        done: set[Node] = set()  # Several picks from one node share its dense form.
        for x, reader in self._readers(self.nodes):
            is_loss = isinstance(rule_of(reader), OverClasses)
            own = (values.computed[reader] if is_loss else values.dense(x)).node
            if own not in done:
                own.args, own.kwargs = copy.arguments(own)
                done.add(own)
            if is_loss and (head := heads.head_of(rewrite, x)) and head[0] in self.nodes:
                heads.chunk(rewrite, head, reader, copy, self.count.node)
        return later

    def _suffix(self, may_defer: bool) -> list[Node]:
        """The packed nodes of which all readers are such nodes, or need few rows. They start with heavy ones."""
        found: set[Node] = set()
        for node in reversed(self.values.rows):
            if self._can_narrow(node, may_defer) and all(
                (user in found and node in self._packed(user))
                or self._is_reader(node, user)
                or (may_defer and user.op == "output")
                for user in node.users
            ):
                found.add(node)
        kept: dict[Node, None] = {}
        for node in filter(found.__contains__, self.values.rows):
            if rule_of(node).work() or any(x in kept for x in self._packed(node)):
                kept[node] = None
        return list(kept)

    def _can_narrow(self, node: Node, may_defer: bool) -> bool:
        rewrite = self.rewrite
        if node.op == "placeholder" or node in rewrite.fused or node in self.values.computed:
            return False
        return not may_defer or (len(self._packed(node)) == 1 and heads.with_rows(rewrite, node) is not None)

    def _is_whole(self, nodes: list[Node], may_defer: bool) -> bool:
        """One layout, and for deferred outputs, one narrow operand from which a loss takes them."""
        readers, frontier = self._readers(nodes), self._frontier(nodes)
        if (
            not readers
            or len({self.values.places[x][0].layout for x in nodes}) > 1
            or any(map(is_tuple, frontier))
        ):
            return False
        if not may_defer:
            return True
        exits = [
            (node, one) for node, one in zip(self.rewrite.analysis.outputs, self._exits) if node in nodes
        ]
        return (
            len(frontier) == 1
            and all(isinstance(rule_of(reader), OverClasses) for _, reader in readers)
            and all(
                one.geometry is not None and elements(node) > elements(frontier[0]) for node, one in exits
            )
        )

    def _packed(self, node: Node) -> list[Node]:
        return [x for x in node.all_input_nodes if self.rewrite.is_packed(x, node)]

    def _frontier(self, nodes: list[Node]) -> list[Node]:
        return list(dict.fromkeys(x for node in nodes for x in self._packed(node) if x not in nodes))

    def _readers(self, nodes: list[Node]) -> list[tuple[Node, Node]]:
        return [(x, user) for x in nodes for user in x.users if user not in nodes and user.op != "output"]

    def _is_reader(self, x: Node, user: Node) -> bool:
        rule, rewrite = rule_of(user), self.rewrite
        if user.op == "output" or is_tuple(x) or is_tuple(user) or user in self.values.rows:
            return False
        if isinstance(rule, OverClasses):
            return user in rewrite.fused
        return rewrite.facts.is_move(user) and rule.moved() == [x] and 2 * elements(user) <= elements(x)

    def _flags(self, x: Node, reader: Node) -> Proxy:
        """(B, S): the positions of `x` that it reads. Their numbers go where its elements do."""
        values, keep, rule = self.values, self._packing.keep, rule_of(reader)
        numbers = values.call(runtime.spread, values.call(_numbers, keep), *values.geometry(x))
        if isinstance(rule, OverClasses):
            counted = values.dense(rule.operands[1]) != arguments(reader)["ignore_index"]
            return values.call(_named, values.call(torch.where, counted, numbers.squeeze(1), -1), keep)
        return values.call(_named, rule.move(values, [numbers], -1), keep)


def _ancestors(node: Node) -> set[Node]:
    """With the node itself."""
    return reached([node], lambda own: own.all_input_nodes)


def _numbers(keep: Tensor) -> Tensor:
    return torch.arange(keep.numel(), device=keep.device).view(keep.shape)


def _named(numbers: Tensor, keep: Tensor) -> Tensor:
    """Flags at the positions with these numbers. -1 names none."""
    flags = keep.new_zeros(keep.numel() + 1).index_fill(0, numbers.flatten() + 1, True)
    return flags[1:].view(keep.shape)


def _demanded(flags: Tensor, slots: Tensor, count: Any) -> Tensor:
    """The flagged rows in order, and then others up to the count."""
    order = runtime.index(flags.flatten()[slots][None])[1]
    return order[torch.arange(count, device=flags.device)]
