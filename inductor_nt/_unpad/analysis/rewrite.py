"""The pass: each node on packed rows where its rule allows that, and dense otherwise."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from ..capture import writes
from ..dims import Dims, union
from ..emit import runtime
from ..emit.builder import Immediate
from ..emit.values import Packing, Values
from ..nodes import Proxy, is_float, is_size, is_tensor, is_tuple, shape, wide_dims
from ..rule import rule_of
from .blanks import Blanks
from .doubts import Doubt, Doubts, Extent, Leak
from .facts import Facts
from .graph import Analysis
from .halos import has_halo


class Entry(NamedTuple):
    """How an input whose padding was skipped arrives: as rows, or dense with a doubt that varies along `wide`."""

    wide: tuple[int, ...] | None = None
    spans: frozenset[int] = frozenset()
    # An earlier input that has this very doubt, as the tensors of a KV cache do.
    like: int | None = None


class Choice(NamedTuple):
    """Forms of an op, from the most special to one that always holds. The checks tell which ones do."""

    holds: list[Proxy]  # For each but the last.
    numbers: list[Proxy]  # Integers that a form takes from the checks.
    least: int  # If this form holds, none before it is worth a compilation.


class Rewrite:
    """One attempt. It holds only if ``doubts.leaks`` is empty.

    Args:
        entries: the inputs that are right only at real positions.
        padded: the nodes that must not be packed.
        forms: which form each choice takes. Any beyond these takes its last.
    """

    def __init__(
        self,
        analysis: Analysis,
        values: Values,
        entries: Mapping[Node, Entry],
        padded: Collection[Node] = (),
        forms: Sequence[int] = (),
    ) -> None:
        self.analysis, self.values, self.padded, self._forms = analysis, values, padded, forms
        # Nothing then removes dead code or checks ahead. So a node gets one form, and an op no choice.
        self.is_eager = isinstance(values.builder, Immediate)
        self.known = analysis.known(entries)
        self.facts = Facts(values, self.known, analysis.graph.nodes)
        self.doubts = Doubts(self.facts)
        self.blanks = Blanks(self.doubts, analysis.axes)
        self.effects: dict[Node, Proxy] = {}
        self.choices: dict[Any, Choice] = {}
        # A node of the checks -> a cheaper one, and the flag that says whether that holds in its place.
        self.usual: dict[Node, tuple[Proxy, Proxy]] = {}
        # Nodes that run on packed rows without having rows of their own.
        self.fused: set[Node] = set()
        # Packed nodes whose skipped positions the model itself may have set, with a mask.
        self.set_by_mask: set[Node] = set()
        # What ops that pack only jointly pass to each other, which is neither rows nor dense.
        self.inner: dict[Node, Proxy] = {}
        self._masks: dict[Node, bool] = {}
        for number, node in enumerate(analysis.inputs):
            if node in entries and node not in padded:
                self._enter(number, node, entries[node])

    def run(self) -> Rewrite:
        for node in self.analysis.graph.nodes:
            if node.op in ("call_function", "get_attr"):
                self.values.builder.checkpoint = node.meta.get("checkpoint")
                self.emit(node)
        self.values.builder.checkpoint = None
        return self

    def described(self) -> Rewrite:
        """With the form of each value noted, so that the graph can be cut into parts."""
        values = self.values
        for node, rows in values.rows.items():
            if not is_tuple(node):
                values.builder.describe(rows, node, values.packed_shape(node))
        for node, dense in values.computed.items():
            if is_tensor(node) and not is_tuple(node):
                values.builder.describe(dense, node, shape(node))
        return self

    def late_flags(self) -> list[Proxy]:
        """One that says whether any late requirement fails, if there are such."""
        flags = [fails for fails, _ in self.doubts.requirements if fails.node in self.doubts.late]
        return [union(flags)] if flags else []

    def emit(self, node: Node) -> None:
        rule, values = rule_of(node), self.values
        may_pack = node not in self.padded and node not in self.known and not rule.is_pinned
        if rule.fuse(self, may_pack):
            self.fused.add(node)
            return
        if (
            node in self.padded
            and not rule.is_pinned
            and (x := self.blanks.projected(node))
            and self.plans(node)
        ):
            values.computed[node] = self.blanks.project(node, x, self.rows_in(x, values.packing(node)))
            self.fused.add(node)
            return
        plans = self.plans(node) if may_pack else None
        is_set = plans is not None and self._is_set_by_mask(node) and not (self.is_eager and rule.is_move)
        if is_set:
            self.set_by_mask.add(node)
        if plans is not None and not (is_set and self.is_eager):
            values.rows[node] = rule.packed(values, [self._rows(node, *plan) for plan in plans])
        if may_pack and not self.is_eager:
            self.blanks.note(node)
        # Zeros need no form of their own, since the dense form of rows has them.
        if node in values.rows and (not is_set or rule.is_random or is_tuple(node)):
            return
        is_shared = node in self.known and not rule.is_pinned and node not in self.analysis.outputs
        if plans is None and node not in self.padded and node not in self.analysis.absorbed:
            self.blanks.prefer_exact(node)
        self.doubts.compute(node, is_shared, self.blanks.trusted(node) if node in self.padded else ())
        if node.op == "call_function" and writes.has_effect(node):
            self.effects[node] = values.computed[node]

    def can_pack(self, node: Node) -> bool:
        return self.plans(node) is not None

    def choose(self, key: Any, choice: Choice) -> tuple[int, list[Proxy]]:
        """The form to emit, and its integers. Ops that give the same key choose together."""
        self.choices.setdefault(key, choice)
        number = list(self.choices).index(key)
        integers = [self.values.builder.input(("number", number, at)) for at in range(len(choice.numbers))]
        return self._forms[number] if number < len(self._forms) else len(choice.holds), integers

    def rows_in(self, x: Node, packing: Packing) -> Proxy:
        """The rows of a node that has a place, in this layout."""
        values = self.values
        if x in values.rows and values.packing(x) is packing:
            return values.rows[x]
        at = values.geometry(x)
        if doubt := self.doubts.of(x):
            self.doubts.require_clear(x, doubt.where & values.call(runtime.spread, packing.keep, *at), x)
        values.unread[x] = lambda: values.dense(x)
        return values.call(runtime.gather, values.dense(x), packing.slots, *at)

    def remedy(self, leaks: Collection[Leak]) -> set[Node]:
        """The nodes to run padded so that these leaks are gone. What a mask has made zero can stay packed."""
        found = {leak.cause for leak in leaks}
        for is_deep in (False, True):
            seen: set[Node] = set()
            own = [leak for leak in leaks if leak.is_deep == is_deep]
            pending = [x for leak in own for x in (leak.node, *rule_of(leak.cause).also_padded())]
            while pending:
                node = pending.pop()
                if node not in seen and self.doubts.has(node) and (is_deep or node not in self.blanks.roots):
                    seen.add(node)
                    pending += node.all_input_nodes
            found |= seen
        return found

    def _enter(self, number: int, node: Node, entry: Entry) -> None:
        values = self.values
        if entry.wide is None:
            del values.computed[node]
            values.rows[node] = values.builder.input(("rows", number), values.packed_shape(node))
        else:
            sizes = [size if dim in entry.wide else 1 for dim, size in enumerate(shape(node))]
            where = values.builder.input(("doubt", number if entry.like is None else entry.like), sizes)
            self.doubts.found[node] = Doubt(where, Extent.UNKNOWN, entry.spans)

    def plans(self, node: Node) -> list[tuple[Node, Dims, bool]] | None:
        """For each operand its dims and whether it needs rows, if the node is to be packed."""
        rule, values, place = rule_of(node), self.values, self.values.place(node)
        if not place or not (
            rule.is_heavy or any(self.is_packed(x, node) or self._is_wider(x, node) for x in rule.operands)
        ):
            return None
        # Scores are in doubt at skipped keys, so no row of theirs is exact.
        if rule.is_cut and any(
            len(values.places.get(x, ())) > 1 and self.doubts.has(x) for x in rule.operands
        ):
            return None
        if rule.groups is not None or is_tuple(rule.operands[0]):
            return [(rule.operands[0], (), True)]
        batch, position = (None if index is None else values.factors[node][index].dim for index in place[1:])
        if rule.dims is None or not rule.runs_on_rows(position):  # type: ignore[arg-type]
            return None
        plans = []
        for x, dims in zip(rule.operands, rule.dims):
            wide = {dim for dim, size in zip(dims, shape(x)) if dim is not None and not is_size(size, 1)}
            # One value for each sequence can be broadcast to its rows, but a matrix for each cannot.
            is_simple = rule.is_elementwise and len(values.in_dim(node, position)) == 1
            if batch in wide and position not in wide and not is_simple:
                return None
            plans.append((x, dims, bool(wide & {batch, position})))
        is_carried = any(position in dims and has_rows for _, dims, has_rows in plans)
        return plans if is_carried and (batch is None or any(batch in dims for dims in rule.dims)) else None

    def is_packed(self, x: Node, node: Node) -> bool:
        values = self.values
        if x not in values.rows:
            return False
        return self.analysis.axes.follows(x, values.places[x][0], node) == values.place(node)

    def _is_wider(self, x: Node, node: Node) -> bool:
        """Whether it has rows with a halo, of which the node can take its own."""
        if x not in self.values.rows or is_tuple(x) or rule_of(node).dims is None:
            return False
        place = self.values.places[x][0]
        return has_halo(place) and self.analysis.axes.follows(x, place, node) is not None

    def _rows(self, node: Node, x: Node, dims: Dims, has_rows: bool) -> Proxy:
        if has_rows and self.is_packed(x, node) and not self._is_read_across(x, dims):
            return self.values.rows[x]
        self.doubts.require_real(x, node, dims)
        return self.values.take(x, node, dims) if has_rows else self.values.dense(x)

    def _is_read_across(self, x: Node, dims: Dims) -> bool:
        """An op may line up a B or an S that it does not carry."""
        factors, place = self.values.factors[x], self.values.places[x][0]
        return bool(dims) and any(dims[factors[at].dim] is None for at in place[1:] if at is not None)

    def _is_set_by_mask(self, node: Node) -> bool:
        rule = rule_of(node)
        chosen = self.facts.branches(node)
        if any(map(self._is_mask, chosen[:1] if chosen else rule.operands if rule.masks_by_zero else ())):
            return True
        doubted = [x for x in rule.operands if self.doubts.has(x)]
        is_cheap = rule.is_elementwise or self.facts.is_move(node)
        return is_cheap and bool(doubted) and self.set_by_mask.issuperset(doubted)

    def _is_mask(self, node: Node) -> bool:
        """A guess that only decides in which form an output leaves: whether it is a mask, or has been multiplied by one."""
        if node not in self._masks:
            rule = rule_of(node)
            if node not in self.known or not (self.values.places.get(node) and wide_dims(node)):
                found = node in self.set_by_mask
            elif node.op == "placeholder" or not is_float(node):
                found = True
            else:
                found = (rule.is_elementwise or rule.is_move) and any(map(self._is_mask, rule.operands))
            self._masks[node] = found
        return self._masks[node]
