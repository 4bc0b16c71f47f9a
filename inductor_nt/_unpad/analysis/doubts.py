"""Which elements of a dense value may differ from the padded model's, because padding went into them.

A doubt is a fact, so it is computed from masks and labels alone. Multiplying by the mask, picking a real token
or ignoring a label clears it. Wherever an exact value is needed, the doubt becomes a requirement, and the
requirements are checked ahead of each call.

One thing holds for every node: its dense form is the padded model's where it is not in doubt, and zero where it is.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

from torch.fx import Node

from ..dims import Dims, Fact, carried
from ..emit import runtime
from ..nodes import Proxy, is_tuple, name_of, wide_dims
from ..rule import rule_of
from .facts import Facts


class Extent(enum.IntEnum):
    """What is certain without a look at the data. It only saves checks that are bound to fail."""

    UNKNOWN = 0
    PADDING = 1  # It covers the skipped positions.
    BEYOND = 2  # It has spread from them.


class Doubt(NamedTuple):
    where: Fact
    extent: Extent
    # The dims along which sequences and positions lie.
    spans: frozenset[int]
    # The op that first read across those, other than to cut or join them.
    cause: Node | None = None


class Leak(NamedTuple):
    """Padding in `node` reaches a result by way of `cause`. The remedy is to compute `node` padded."""

    node: Node
    cause: Node
    # Empty if the remedy costs too little to tell the user.
    reason: str
    # Whether the remedy must go on past what a mask seems to have made zero.
    is_deep: bool = False


class Doubts:
    def __init__(self, facts: Facts) -> None:
        self.facts, self.values = facts, facts.values
        self.found: dict[Node, Doubt] = {}
        self.leaks: list[Leak] = []
        # The nodes that have read a doubt across sequences or positions.
        self.across: list[Node] = []
        # Flags, each of which is true if its leak occurs in this call.
        self.requirements: list[tuple[Proxy, Leak]] = []
        # Those of them that need the model's own values, and so are read after its graph has run.
        self.late: set[Node] = set()

    def has(self, node: Node) -> bool:
        return node in self.found or node in self.values.rows

    def of(self, node: Node) -> Doubt | None:
        if node in self.found or node not in self.values.rows:
            return self.found.get(node)
        at, zeros = self.values.geometry(node), self.facts.zeros(node)
        skipped, spans = ~self.values.spread(node), frozenset(at.dims[index] for index in at.lead)
        if zeros is None:
            return Doubt(skipped, Extent.PADDING, spans)
        return Doubt(self.values.call(runtime.cleared, skipped, zeros), Extent.UNKNOWN, spans)

    def require(self, fails: Proxy, leak: Leak) -> None:
        self.requirements.append((fails, leak))

    def require_late(self, fails: Proxy, leak: Leak) -> None:
        self.require(fails, leak)
        self.late.add(fails.node)

    def require_exact(self, x: Node, reader: Node, reason: str | None = None) -> None:
        if doubt := self.of(x):
            self._require(x, doubt, doubt.where, reader, Extent.PADDING, reason)

    def require_real(self, x: Node, node: Node, dims: Dims) -> None:
        """`x` must be exact wherever it goes into the kept positions of `node`."""
        if doubt := self.of(x):
            self.require_clear(x, carried(doubt.where, dims, node) & self.values.spread(node), node)

    def require_clear(self, x: Node, where: Fact, reader: Node, is_across: bool = False) -> None:
        """`where` is the part of the doubt of `x` that goes into kept positions."""
        doubt: Any = self.of(x)
        self._require(
            x,
            doubt._replace(cause=doubt.cause or reader) if is_across else doubt,
            where,
            reader,
            Extent.BEYOND,
            None,
        )

    def _require(
        self, x: Node, doubt: Doubt, where: Fact, reader: Node, hopeless: Extent, reason: str | None
    ) -> None:
        cause = doubt.cause or reader
        does = (
            "brings padded positions into a result"
            if doubt.cause
            else "may read across positions, padded ones included"
        )
        leak = Leak(x, cause, reason or rule_of(cause).complaint() or f"{name_of(cause)} {does}")
        if doubt.extent >= hopeless:
            self.leaks.append(leak)
        else:
            self.require(where.any(), leak)

    def compute(self, node: Node, is_shared: bool, trusted: Collection[Node] = ()) -> None:
        """Give the node its dense form, from those of its operands, and its doubt. The `trusted` operands have none."""
        rule, facts, values = rule_of(node), self.facts, self.values
        doubts = [None if x in trusted else self.of(x) for x in rule.operands]
        if any(doubts):
            exact = rule.needs_exact()
            for number, x in enumerate(rule.operands):
                if doubts[number] and (x in exact or (is_tuple(x) and x in values.rows)):
                    self.require_exact(x, node)
                    doubts[number] = None
        given = [values.dense(x) for x in rule.operands]
        if not any(doubts):
            values.computed[node] = values.repeat(node, given, is_shared)
            return
        flags = [doubt.where if doubt else None for doubt in doubts]
        where, is_view = rule.reads(facts, flags), getattr(node.target, "is_view", False)
        result = values.repeat(node, given) if is_view else rule.dense(facts, given, flags)
        if rule.hides_padding(self):
            for x in itertools.compress(rule.operands, doubts):
                self.require(where.any(), Leak(x, node, rule.complaint() or ""))
            values.computed[node] = result
            return
        if not (rule.keeps_zero or is_view or is_tuple(node)):
            result = values.laid_out(node, values.call(runtime.blank, result, where))
        zeros = facts.zeros(node)
        values.computed[node] = result
        self.found[node] = self._described(
            node,
            doubts,
            where if zeros is None else values.call(runtime.cleared, where, zeros),
            zeros is not None,
        )

    def _described(self, node: Node, doubts: list[Doubt | None], where: Fact, has_zeros: bool) -> Doubt:
        rule, present = rule_of(node), [(number, doubt) for number, doubt in enumerate(doubts) if doubt]
        spans = frozenset().union(*(rule.image(number, doubt.spans) for number, doubt in present))
        is_across = any(rule.reads_across(number, doubt.spans) for number, doubt in present)
        self.across += [node] * is_across
        extent = max(doubt.extent for _, doubt in present)
        if has_zeros or self.facts.branches(node) or (is_across and rule.may_clear):
            extent = Extent.UNKNOWN
        elif is_across and extent is Extent.PADDING:
            extent = Extent.BEYOND
        is_cut = rule.is_cut and all(len(spans) >= len(doubt.spans) for _, doubt in present)
        causes = [doubt.cause for _, doubt in present if doubt.cause and not rule.complaint()]
        if (
            is_across and not rule.is_move
        ):  # It may have left the positions where they were, as a softmax does.
            spans |= wide_dims(node) & {
                to
                for x, other, dims in rule.aligned()
                for number, doubt in present
                if other is node and x is rule.operands[number]
                for dim in doubt.spans
                if (to := dims[dim]) is not None
            }
        return Doubt(
            where, extent, spans, causes[0] if causes else node if is_across and not is_cut else None
        )
