"""Runs the end of a rewritten graph only on the rows that reach a result: those with a label, or those that are picked.

Logits are usually an output, though few read them whole. Such an output is *deferred*: the graph gives what its head
takes, and the head runs on the rows that somebody reads.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..emit import chunks, runtime
from ..emit.builder import reached
from ..emit.pieces import Piece
from ..emit.relayout import Copier, reordered
from ..nodes import Proxy, arguments, elements, hint, is_tuple, shape, value
from ..rule import rule_of
from ..rules.losses import OverClasses
from .alike import has_own_gradient
from .exits import Exit
from .rewrite import Choice, Rewrite

# Of the packed work. For less, a last layer that is compiled apart from the others costs more than it saves.
_LEAST_SHARE = 0.04
FRONTIER = "frontier"


class Later(NamedTuple):
    """The graph of a deferred output."""

    piece: Piece
    layout: int
    # The dim of `FRONTIER` that has its rows and nothing else, if there is one.
    dim: int | None


class Demand:
    """It asks the checks for the number of rows, so every rewrite of a plan needs one."""

    def __init__(self, rewrite: Rewrite, exits: Sequence[Exit]) -> None:
        self.rewrite, self.values, self._exits = rewrite, rewrite.values, exits
        outputs = rewrite.analysis.outputs
        least = _LEAST_SHARE * sum(rule_of(node).work() for node in {*self.values.rows, *rewrite.fused})
        self.nodes: list[Node] = []
        for may_defer in (False, True):
            nodes = self._suffix(may_defer)
            if sum(rule_of(node).work() for node in nodes) > least and self._is_whole(nodes, may_defer):
                self.nodes = nodes
                break
        self.deferred = [number for number, node in enumerate(outputs) if any(node is x for x in self.nodes)]
        # Whether the graph reads any of their rows.
        self.is_read = bool(self._readers(self.nodes))
        if self.is_read:
            self._packing = self.values.packing(self.nodes[0])
            flags = (self._flags(x, reader) for x, reader in self._readers(self.nodes))
            self.flags = functools.reduce(operator.or_, flags) & self._packing.keep
            if any(node.meta.get("is_pinned") for node in _ancestors(self.flags.node)):
                self.nodes, self.deferred, self.is_read = [], [], False
                return
            count = self.flags.sum().clamp(min=2)  # Fewer would be compiled apart.
            self.count = rewrite.choose(Demand, Choice([], [count], 0))[1][0]

    @functools.cached_property
    def frontier(self) -> list[Node]:
        return self._frontier(self.nodes)

    def apply(self) -> dict[int, Later]:
        """Change the builder's graph, which must have been described. Gives the graph of each deferred output."""
        later = {number: self._later(number) for number in self.deferred}
        if not self.is_read:
            return later
        values, packing, builder = self.values, self._packing, self.values.builder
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
        for x, reader in self._readers(self.nodes):
            is_loss = isinstance(rule_of(reader), OverClasses)
            own = (values.computed[reader] if is_loss else values.dense(x)).node
            own.args, own.kwargs = copy.arguments(own)
            if is_loss:
                self._chunk(x, reader, copy)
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
        if not may_defer:
            return True
        packed = self._packed(node)
        others = (x for x in node.all_input_nodes if x not in packed)
        return len(packed) == 1 and not rule_of(node).is_random and all(map(_is_weight, others))

    def _is_whole(self, nodes: list[Node], may_defer: bool) -> bool:
        """One layout. Deferred outputs have one narrow operand, and are read by a loss in training, or are very wide."""
        readers, frontier = self._readers(nodes), self._frontier(nodes)
        if len({self.values.places[x][0].layout for x in nodes}) > 1 or any(map(is_tuple, frontier)):
            return False
        if not may_defer:
            return bool(readers)
        outputs = [(x, one) for x, one in zip(self.rewrite.analysis.outputs, self._exits) if x in nodes]
        if len(frontier) != 1 or any(one.geometry is None for _, one in outputs):
            return False
        if not readers:
            positions = math.prod(
                map(hint, self.values.extent(frontier[0], self.values.places[frontier[0]][0]))
            )
            is_wide = all(elements(x) >= chunks.LEAST_CLASSES * positions for x, _ in outputs)
            return is_wide and len(outputs) == 1 and not any(map(has_own_gradient, nodes))
        return (
            self.values.builder.traced.meta["modes"].grad
            and all(isinstance(rule_of(reader), OverClasses) for _, reader in readers)
            and all(elements(x) > elements(frontier[0]) for x, _ in outputs)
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

    def _later(self, number: int) -> Later:
        values, (x,) = self.values, self.frontier
        given = values.builder.input(FRONTIER, values.packed_shape(x))
        copy = Copier(values, {values.rows[x].node: given.node})
        piece = values.builder.cut(Proxy(copy(self._exits[number].value.node), values.builder))
        at = values.geometry(x)
        is_whole = set(values.in_dim(x, dim := at.dims[at.position])) <= set(at.lead)
        return Later(piece, values.places[x][0].layout, dim if is_whole else None)

    def _chunk(self, scores: Node, loss: Node, copy: Copier) -> None:
        """From the last product on, a head with many classes runs a few rows at a time."""
        values, head = self.values, [scores]
        while not rule_of(head[0]).work() and head[0] in self.nodes and len(self._packed(head[0])) == 1:
            head.insert(0, self._packed(head[0])[0])
        given, packed = arguments(loss), self._packed(head[0])
        if not (
            len(packed) == 1
            and all(
                node in self.nodes and self._can_narrow(node, True) and not is_tuple(node) for node in head
            )
            and all(sum(user.op != "output" for user in node.users) == 1 for node in head)
            and all(sum(has_rows for *_, has_rows in self.rewrite.plans(node) or ()) == 1 for node in head)
            and not any(map(has_own_gradient, head))
            and all(node.meta.get("checkpoint") is None for node in (*head, loss))
            and given["weight"] is None
            and chunks.is_worthwhile(hint(shape(scores)[1]), value(head[0]).dtype)
        ):
            return
        ends = [values.geometry(x) for x in (packed[0], scores)]
        if any(
            set(values.in_dim(x, at.dims[at.position])) - set(at.lead)
            for x, at in zip((packed[0], scores), ends)
        ):
            return
        own: Any = values.computed[loss].node
        rows, labels = copy(values.rows[packed[0]].node), own.args[1]
        total = copy.stand_in(own, (*own.args[:2], None, _SUM, *own.args[4:]), own.kwargs)
        dims = [at.dims[at.position] for at in ends]
        split = {rows: dims[0], labels: max(dims[1] - 1, 0)}
        total.meta["chunks"] = chunks.Head(
            [*(copy(values.rows[x].node) for x in head), total],
            split,
            self.count.node,
            hint(shape(scores)[1]),
        )
        own.target, own.args, own.kwargs = (
            _reduced,
            (total, labels, given["ignore_index"], given["reduction"]),
            {},
        )


_SUM = 2  # ATen's number for that reduction.


def _ancestors(node: Node) -> set[Node]:
    """With the node itself."""
    return reached([node], lambda own: own.all_input_nodes)


def _is_weight(node: Node) -> bool:
    if node.op == "placeholder":
        return bool(node.meta.get("is_static")) and not rule_of(node).is_pinned
    rule = rule_of(node)
    return not (rule.is_random or rule.is_pinned) and all(map(_is_weight, node.all_input_nodes))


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


def _reduced(total: Tensor, labels: Tensor, ignore_index: int, reduction: int) -> Tensor:
    """With no label, a mean is NaN and its gradients are zero."""
    if reduction == _SUM:
        return total
    count = (labels != ignore_index).sum()
    return (total / count.clamp(min=1)).masked_fill(count == 0, torch.nan)
