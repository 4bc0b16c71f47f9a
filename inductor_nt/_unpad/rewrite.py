"""The pass: each node on packed rows where its op allows that, and dense otherwise."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

from torch.fx import Node

from . import carries as table
from . import writes
from .analysis import HEAVY
from .attention import Attentions, Kind
from .doubts import LABEL_ON_PADDING, READ_AFTER_BREAK, Doubts, Leak
from .facts import Facts
from .nodes import Proxy, arguments, aten, first, hint, is_size, is_tensor, op_of, operands, rank, shape
from .values import Values


class Rewrite:
    """One attempt. It holds only if ``doubts.leaks`` is empty.

    Args:
        partial: the inputs that are right only at real positions.
        padded: the nodes that must not be packed.
        exact_outputs: the outputs that must be right at padded positions too.
        kinds: what each attention mask is taken to be. Any beyond these is `Kind.ANY`.
    """

    def __init__(
        self,
        values: Values,
        partial: Collection[Node],
        padded: Collection[Node],
        exact_outputs: Collection[Node],
        kinds: Sequence[Kind],
    ) -> None:
        self.values, self.analysis, self.padded = values, values.analysis, padded
        self.known = self.analysis.known(set(partial))
        self.pooled = self.analysis.pooled(values.places)
        self.facts = Facts(values, self.known)
        self.doubts = Doubts(self.facts)
        self.attentions = Attentions(self.doubts, kinds)
        self.effects: dict[Node, Proxy] = {}
        # Products that run on packed rows without having rows of their own.
        self.fused: set[Node] = set()
        for node in self.analysis.inputs:
            if node in partial and node not in padded and values.place(node):
                values.rows[node] = values.take(node, node, tuple(range(rank(node))))
        for node in self.analysis.graph.nodes:
            if node.op in ("call_function", "get_attr"):
                values.builder.checkpoint = node.meta.get("checkpoint")
                self._emit(node)
        values.builder.checkpoint = None
        self.outputs = [self._output(node, exact_outputs) for node in self.analysis.outputs]

    def remedy(self, leaks: Collection[Leak]) -> set[Node]:
        """The nodes to run padded so that these leaks are gone."""
        found = {leak.cause for leak in leaks}
        seen: set[Node] = set()
        pending = [
            x
            for leak in leaks
            for x in (leak.node, *(operands(leak.cause) if leak.cause in self.analysis.attentions else ()))
        ]
        while pending:
            if (node := pending.pop()) not in seen and self.doubts.has(node):
                seen.add(node)
                pending += node.all_input_nodes
        return found | seen

    def _emit(self, node: Node) -> None:
        values, is_pinned = self.values, node in self.analysis.writes.pinned
        may_pack = node not in self.padded and node not in self.known and not is_pinned
        attention = self.analysis.attentions.get(node)
        if attention and not is_pinned and self.attentions.emit(node, attention, may_pack):
            self.fused.update((node, *attention.steps))
            return
        if may_pack and self._loss(node):
            return
        if may_pack and (rows := self._rows(node)) is not None:
            values.rows[node] = rows
            if not self.doubts.can_clear(node):
                return
        self.doubts.derive(node)
        is_shared = node in self.known and not is_pinned and node not in self.analysis.outputs
        values.computed[node] = values.repeat(node, self.doubts.dense_operands(node), is_shared)
        if node.op == "call_function" and writes.has_effect(node):
            self.effects[node] = values.computed[node]

    def _rows(self, node: Node) -> Proxy | None:
        values, axes, op = self.values, self.values.axes, op_of(node)
        place = values.place(node)
        packed = [
            x for x in operands(node) if x in values.rows and axes.follows(x, values.places[x][0], node)
        ]
        if not place or not (packed or op in HEAVY) or op is table.SDPA:
            return None
        if op is operator.getitem:
            return values.repeat(node, [values.rows[first(node)]])
        if table.is_reshape(node) or op is aten.expand:
            resize = aten.expand.default if op is aten.expand else aten.reshape.default
            return values.builder.call_as(
                node, resize, (values.rows[first(node)], values.packed_shape(node)), {}
            )
        if (carries := axes.carries[node]) is None:
            return None
        batch, position = (None if index is None else axes.factors[node][index].dim for index in place[1:])
        plans = []
        for x, dims in zip(operands(node), carries):
            wide = {dim for dim, size in zip(dims, shape(x)) if dim is not None and not is_size(size, 1)}
            # One value for each sequence can be broadcast to its rows, but a matrix for each cannot.
            is_simple = table.is_pointwise(node) and len(axes.in_dim(node, position)) == 1
            if batch in wide and position not in wide and not is_simple:
                return None
            plans.append((x, dims, bool(wide & {batch, position})))
        rows = []
        for x, dims, has_rows in plans:
            if x in packed and has_rows:
                rows.append(values.rows[x])
            else:
                self.doubts.require_real(x, node, dims)
                rows.append(values.take(x, node, dims) if has_rows else values.dense(x))
        return values.repeat(node, rows)

    def _loss(self, node: Node) -> bool:
        """A mean or sum of token losses needs no padded row if every label there is ignored."""
        values = self.values
        if op_of(node) not in table.LOSSES or rank(node) != 0 or not values.axes.carries[node]:
            return False
        scores, labels, *weight = operands(node)
        if scores not in values.rows or labels not in self.known or any(map(self.doubts.has, weight)):
            return False
        if set(values.places[scores][0][1:]) & set(values.axes.in_dim(scores, 1)):
            return False
        counts = values.dense(labels) != arguments(node)["ignore_index"]
        leak = Leak(scores, node, LABEL_ON_PADDING)
        self.doubts.require((counts & ~values.spread(scores).squeeze(1)).any(), leak)
        rows = values.take(labels, scores, (0, *range(2, rank(scores))))
        values.computed[node] = values.repeat(node, [values.rows[scores], rows, *map(values.dense, weight)])
        return True

    def is_partial(self, output: Any) -> bool:
        """Whether the output may differ from the padded model's, at padded positions."""
        return is_tensor(output) and self.doubts.has(output) and self._has_sequence_dim(output)

    def _output(self, node: Any, exact_outputs: Collection[Node]) -> Any:
        values = self.values
        if not isinstance(node, Node):
            return node
        if node in exact_outputs and self.doubts.has(node):
            self.doubts.leaks.append(Leak(node, node, READ_AFTER_BREAK))
        if not self.is_partial(node):
            self.doubts.require_exact(node, node)
            return values.dense(node)
        if node in values.rows:
            # Not a view: a write to one would drop its hooks, FSDP's among them.
            return values.dense(node) if node.op == "placeholder" else values.scatter(node).clone()
        if values.place(node):
            self.doubts.require_real(node, node, tuple(range(rank(node))))
        return values.dense(node).masked_fill(self.doubts.where(node), 0)

    def _has_sequence_dim(self, node: Node) -> bool:
        """It has B and S, or is the tail of packed rows that a sliding-window cache keeps."""
        if self.values.place(node):
            return node not in self.pooled
        if op_of(node) is not aten.slice or first(node) not in self.values.rows:
            return False
        given = arguments(node)
        is_tail = given["start"] is not None and hint(given["start"]) < -1 and given["step"] == 1
        return is_tail and rank(node) == 4 and (given["end"] is None or hint(given["end"]) >= 2**62)
