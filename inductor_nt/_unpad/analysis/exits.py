"""How each output leaves a graph: plain, as rows, or dense with its doubt."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.fx import Node

from ..emit import runtime
from ..emit.runtime import Geometry
from ..nodes import Proxy, first, is_float, is_tensor, memory, rank
from ..rule import rule_of
from .rewrite import Rewrite


class Exit(NamedTuple):
    """With neither a geometry nor a doubt, `value` is exact."""

    value: Any
    geometry: Geometry | None = None
    layout: int | None = None
    doubt: Proxy | None = None
    spans: frozenset[int] = frozenset()
    # Whether it is worth asking the checks if the doubt is empty.
    may_be_exact: bool = False

    @property
    def is_guarded(self) -> bool:
        return self.geometry is not None or self.doubt is not None


def exits(rewrite: Rewrite, exact_outputs: Mapping[Node, str]) -> list[Exit]:
    """An output that has no sequence dim must be exact, since it is bound to be read, unless it is only a module's state.

    So must those of `exact_outputs`, for the reasons there.
    """
    values, doubts = rewrite.values, rewrite.doubts
    pooled = rewrite.analysis.pooled(values.places)

    def leave(node: Any) -> Exit:
        if not isinstance(node, Node):
            return Exit(node)
        if (doubt := doubts.of(node)) is None:
            return Exit(values.dense(node))
        has_place = values.place(node) is not None
        has_positions = node not in pooled if has_place else doubt.cause is None and bool(doubt.spans)
        if node in exact_outputs or not (has_positions or node in rewrite.analysis.states):
            doubts.require_exact(node, node, exact_outputs.get(node))
            return Exit(values.dense(node))
        is_set = node in rewrite.set_by_mask
        if node in values.rows and not is_set:
            return Exit(values.rows[node], values.geometry(node), values.places[node][0].layout)
        if has_place and node not in values.rows:
            doubts.require_real(node, node, tuple(range(rank(node))))
        may_be_exact = is_set or rewrite.facts.is_masked(node) or rewrite.facts.zeros(node) is not None
        return Exit(values.dense(node), doubt=doubt.where, spans=doubt.spans, may_be_exact=may_be_exact)

    return list(map(leave, rewrite.analysis.outputs))


def witnesses(rewrite: Rewrite) -> list[Proxy]:
    """Values that change if an input does where no kept position reads it."""
    after_work: set[Node] = set()
    for node in rewrite.analysis.graph.nodes:
        if rule_of(node).work() or after_work.intersection(node.all_input_nodes):
            after_work.add(node)
    unread, last = rewrite.values.unread, list(rewrite.values.builder.graph.nodes)[-1]
    chosen = [node for node in unread if is_float(node) and node not in after_work]
    found = [rewrite.values.call(runtime.fingerprint, unread[node]()) for node in chosen if rank(node)]
    for node in rewrite.values.builder.graph.nodes:
        if node > last and node.op != "placeholder":
            node.meta["is_own"] = False  # So that they run first, while little else is stored.
    return found


def views(outputs: list[Any]) -> dict[int, tuple[Node, list[Node]]]:
    """Each output that is a view of an input or of another output: that node, and the way from it."""
    found = {}
    for number, node in enumerate(outputs):
        way: list[Node] = []
        while is_tensor(node) and _is_view(node):
            way.insert(0, node)
            node = first(node)
            if node.op == "placeholder" or any(node is other for other in outputs):
                found[number] = node, list(way)
    return found


def _is_view(node: Node) -> bool:
    is_view = getattr(node.target, "is_view", False) or node.target is operator.getitem
    return is_view and len(node.all_input_nodes) == 1 and memory(node) == memory(first(node))
