"""Which elements of a dense value may differ from the padded model's, because padding went into them.

A doubt is a fact, so it is computed from masks and labels alone. Multiplying by the mask, picking a real token
or ignoring a label clears it. Wherever an exact value is needed, the doubt becomes a requirement, and the
requirements are checked ahead of each call.
"""

from __future__ import annotations

import enum
import operator
from typing import Any, NamedTuple

from torch.fx import Node

from . import carries as table
from .facts import Facts, lift, moved_operands
from .nodes import Proxy, arguments, aten, first, name_of, op_of, operands, rank, value
from .values import combine

READ_AFTER_BREAK = "padded positions are read after a graph break"
LABEL_ON_PADDING = "a padded position has a label that is not ignored"


class Extent(enum.IntEnum):
    """What is certain without a look at the data. It only saves checks that are bound to fail."""

    UNKNOWN = 0
    PADDING = 1  # It covers the padded positions.
    BEYOND = 2  # It has spread from them.


class Doubt(NamedTuple):
    where: Proxy
    extent: Extent
    # The op that first read across positions.
    cause: Node | None


class Leak(NamedTuple):
    """Padding in `node` reaches a result by way of `cause`. The remedy is to compute `node` padded."""

    node: Node
    cause: Node
    reason: str


class Doubts:
    def __init__(self, facts: Facts) -> None:
        self.facts, self.values = facts, facts.values
        self.found: dict[Node, Doubt] = {}
        self.leaks: list[Leak] = []
        # A flag that is true if the leaks occur in this call.
        self.requirements: dict[Node, list[Leak]] = {}

    def has(self, node: Node) -> bool:
        return node in self.found or node in self.values.rows

    def of(self, node: Node) -> Doubt | None:
        if node in self.found or node not in self.values.rows:
            return self.found.get(node)
        return Doubt(~self.values.spread(node), Extent.PADDING, None)

    def where(self, node: object) -> Proxy | None:
        doubt = self.of(node) if isinstance(node, Node) else None
        return doubt.where if doubt else None

    def require(self, fails: Proxy, leak: Leak) -> None:
        self.requirements.setdefault(fails.node, []).append(leak)

    def require_exact(self, x: Node, reader: Node) -> None:
        if doubt := self.of(x):
            self._require(x, doubt, doubt.where, reader, Extent.PADDING)

    def require_real(self, x: Node, node: Node, dims: table.Dims) -> None:
        """`x` must be exact wherever it goes into the kept positions of `node`."""
        if doubt := self.of(x):
            where = _carried(doubt.where, dims, node) & self.values.spread(node)
            self._require(x, doubt, where, node, Extent.BEYOND)

    def _require(self, x: Node, doubt: Doubt, where: Proxy, reader: Node, hopeless: Extent) -> None:
        cause = doubt.cause or reader
        if doubt.cause is None:
            reason = f"{name_of(cause)} may read across positions, padded ones included"
        elif op_of(cause) in table.LOSSES:
            reason = LABEL_ON_PADDING
        else:
            reason = f"{name_of(cause)} brings padded positions into a result"
        if doubt.extent >= hopeless:
            self.leaks.append(Leak(x, cause, reason))
        else:
            self.require(where.any(), Leak(x, cause, reason))

    def can_clear(self, node: Node) -> bool:
        """Whether the dense form of a packed node is worth computing from its dense operands."""
        if op_of(node) is aten.mul:
            return any(
                self.values.place(x) and self.facts.zeros(x) is not None for x in operands(node)
            ) or self._inherits(node)
        return op_of(node) in table.LOSSES or bool(self.facts.branches(node)) or self._inherits(node)

    def _inherits(self, node: Node) -> bool:
        is_cheap = table.is_pointwise(node) or (self.facts.is_move(node) and op_of(node) not in table.SPLITS)
        doubted = [x for x in operands(node) if self.has(x)]
        return (
            is_cheap and not table.is_random(node) and bool(doubted) and all(x in self.found for x in doubted)
        )

    def derive(self, node: Node) -> None:
        """Record the doubt of a node that is computed from dense operands, or require those to be exact."""
        doubts = {x: doubt for x in operands(node) if (doubt := self.of(x))}
        has_rule = table.is_reshape(node) or self.values.axes.carries.get(node) is not None
        has_rule = has_rule and node not in self.values.analysis.writes.pinned
        has_rule = has_rule and not (op_of(node) is operator.getitem and first(node) in self.values.rows)
        for x in list(doubts):
            # A wrong index could also be out of range.
            is_index = (
                not value(x).is_floating_point() and not table.is_pointwise(node) and x is not first(node)
            )
            if not has_rule or is_index:
                self.require_exact(x, node)
                del doubts[x]
        if not doubts:
            return
        where, may_be_cleared = self._rule(node, doubts)
        extent = max(doubt.extent for doubt in doubts.values())
        is_across = node not in self.values.rows and not self.values.place(node)
        is_across = is_across or any(self._reads_across(x, node) for x in doubts)
        if is_across and extent is Extent.PADDING:
            extent = Extent.BEYOND
        causes = [doubt.cause for doubt in doubts.values() if doubt.cause and op_of(node) not in table.LOSSES]
        cause = causes[0] if causes else node if is_across else None
        self.found[node] = Doubt(where, Extent.UNKNOWN if may_be_cleared else extent, cause)

    def _reads_across(self, x: Node, node: Node) -> bool:
        place = self.values.place(x)
        return not place or not self.values.axes.follows(x, place, node)

    def _rule(self, node: Node, doubts: dict[Node, Doubt]) -> tuple[Any, bool]:
        """The doubt, and whether the op may have cleared any."""
        facts, op = self.facts, op_of(node)

        def doubt_of(x: object) -> Proxy | None:
            return doubts[x].where if isinstance(x, Node) and x in doubts else None

        def carried(*only: Node) -> Any:
            pairs = zip(operands(node), self.values.axes.carries[node] or [])
            return combine(
                operator.or_,
                *(
                    _carried(doubts[x].where, dims, node)
                    for x, dims in pairs
                    if x in doubts and (x in only or not only)
                ),
            )

        x = first(node)
        if op is operator.getitem:
            return doubts[x].where[node.args[1]] if facts.is_move(x) else doubts[x].where, False
        if facts.is_move(node) and doubts.keys() <= set(moved_operands(node)):
            return facts.move(node, doubt_of, False), op in table.PICKS and self._reads_across(x, node)
        if op is aten.mul and (zeros := facts.zeros(node)) is not None:
            return carried() & ~zeros, True
        if chosen := facts.branches(node):
            condition = lift(facts.compact(chosen[0]), chosen[0], node)
            sides = zip(chosen[1:], (condition, ~condition))
            return combine(
                operator.or_,
                *(lift(doubt_of(x), x, node) & side for x, side in sides if doubt_of(x) is not None),
            ), True
        if (op in table.SOFTMAXES or op is aten.log_softmax) and (hidden := facts.hidden(node)) is not None:
            spread = (doubts[x].where & ~hidden).any(arguments(node)["dim"], keepdim=True)
            return spread | doubts[x].where if op is aten.log_softmax else spread & ~hidden, True
        if op in table.LOSSES and operands(node)[1] in facts.known and doubts.keys() == {x}:
            counts = self.values.dense(operands(node)[1]) != arguments(node)["ignore_index"]
            where = doubts[x].where.any(1) & counts
            return where if rank(node) else where.any(), True
        if op in table.MATMULS and min(map(rank, operands(node))) >= 2:
            a, b = operands(node)
            for own, other, summed in ((a, b, -1), (b, a, -2)):
                if other in doubts and own is not other and (zeros := facts.zeros(own)) is not None:
                    read = (
                        lift(~zeros, own, node)
                        & lift(doubts[other].where, other, node).any(summed, keepdim=True).mT
                    )
                    return combine(operator.or_, read.any(summed, keepdim=True), carried(own)), True
        return carried(), False

    def dense_operands(self, node: Node) -> list[Proxy]:
        """Doubted elements enter arithmetic as ones, so that no infinity arises for a mask to turn into NaN."""
        is_arithmetic = (
            table.is_pointwise(node) and op_of(node) not in table.COPIES and not self.facts.is_masked(node)
        )
        return [
            self.values.dense(x).masked_fill(self.where(x), 1)
            if is_arithmetic and node in self.found and self.has(x) and value(x).is_floating_point()
            else self.values.dense(x)
            for x in operands(node)
        ]


def _carried(where: Proxy, dims: table.Dims, node: Node) -> Proxy:
    """An operand's doubt, as the doubt of the result."""
    for own in reversed(range(len(dims))):
        if dims[own] is None:
            where = where.any(own)
    kept = [dim for dim in dims if dim is not None]
    if kept != sorted(kept):
        where = where.permute([kept.index(dim) for dim in sorted(kept)])
    for dim in range(rank(node)):
        if dim not in kept:
            where = where.unsqueeze(dim)
    return where
