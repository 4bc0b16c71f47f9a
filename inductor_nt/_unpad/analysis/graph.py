"""All that can be said of a traced graph before it is known which of its inputs is a mask."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..capture import writes
from ..capture.normalise import loosen_views, respell
from ..nodes import Place, Unsupported, arguments, elements, hint, is_float, is_tensor, operands, rank, value
from ..rule import Pinned, rule_of
from . import selections
from .axes import Axes


def _draws(node: Node) -> bool:
    """Attention is tagged as random whether it has dropout or not."""
    is_op = isinstance(node.target, torch._ops.OpOverload)
    return rule_of(node).is_random and not (is_op and arguments(node).get("dropout_p") == 0)


class Analysis:
    """Build it while Dynamo compiles, since it may add guards."""

    def __init__(self, graph: Graph, written: writes.Writes) -> None:
        self.graph, self.writes = graph, written
        self.inputs: list[Node] = graph.find_nodes(op="placeholder")
        # Nodes, and sizes that the model returns.
        outputs: Any = graph.output_node().args[0]
        self.outputs = outputs
        # Those that the model keeps in an attribute of a module, as a recurrent layer does its last state.
        self.states = {self.outputs[number] for number in graph.output_node().meta.get("states", ())}
        for node in graph.nodes:
            if node in written.pinned:
                node.meta["rule"] = Pinned(rule_of(node))
        self.axes = Axes(graph)

    @staticmethod
    def of(traced: GraphModule) -> Analysis:
        graph = traced.graph
        writes.remove_unseen(graph)
        for node in list(graph.nodes):
            respell(node)
        graph.eliminate_dead_code(writes.has_effect)
        selections.fold(graph)
        written, inputs = writes.remaining(graph), graph.find_nodes(op="placeholder")
        memories = [node.meta["memory"] for node in inputs if is_tensor(node)]
        if any(memories.count(node.meta["memory"]) > 1 for node in written.inputs):
            raise Unsupported("the graph writes to memory that two of its inputs share")
        traced.meta["written"] = {number for number, node in enumerate(inputs) if node in written.inputs}
        loosen_views(graph, written.pinned)
        analysis = Analysis(graph, written)
        # To run the graph again, we copy what it writes and what is no larger than a mask. The rest is only watched.
        tensors = {number: node for number, node in enumerate(inputs) if is_tensor(node)}
        has_break, static = traced.meta["has_break"], traced.meta["static"]
        small = {
            n
            for n, x in tensors.items()
            if x.meta["is_data"] and (elements(x) < 1e5 if n in static else rank(x) < 3)
        }
        copied = {n for n in small if has_break or not (is_float(tensors[n]) or n in static)} | traced.meta[
            "written"
        ]
        traced.meta |= {"copied": sorted(copied), "watched": [n for n in tensors if n not in copied]}
        traced.meta["draws"] = any(map(_draws, graph.nodes))
        return analysis

    def has_mask(self, node: Node | None) -> bool:
        """Whether the node is, or has among its terms, something that the call's inputs give cheaply."""
        if node is None or node in self._from_call:
            return node is not None
        rule = rule_of(node)
        parts = [
            *(x for x, _ in rule.terms()),
            *(rule.branches() or ()),
            *(rule.moved() if rule.is_move else ()),
        ]
        return any(self.has_mask(x) for x in parts if is_tensor(x) and rank(x) > 1)

    @functools.cached_property
    def absorbed(self) -> set[Node]:
        """The nodes that may turn out to be part of a later one's packed form."""
        return {x for node in self.graph.nodes for x in rule_of(node).absorbs()}

    def is_from_call(self, node: Node) -> bool:
        return node in self._from_call

    @functools.cached_property
    def _from_call(self) -> set[Node]:
        known, found = self.known(()), set[Node]()
        for node in self.graph.nodes:
            is_argument = (
                node.op == "placeholder" and is_tensor(node) and not node.meta["is_static"] and rank(node)
            )
            if node in known and (is_argument or not found.isdisjoint(node.all_input_nodes)):
                found.add(node)
        return found

    def pooled(self, places: Mapping[Node, list[Place]]) -> set[Node]:
        """The nodes that have lost a dim as long as S, and have no operand to give them one back.

        Such a node can still have a place: where a model combines its width with S, as ``x + x.mT`` does, the
        features that a pooling leaves are tied to the mask. As an output it has no sequence dim all the same.
        """
        factors = self.axes.factors
        lengths = {hint(factors[node][place.position].size) for node, own in places.items() for place in own}

        def count(node: Node) -> Counter[int]:
            return Counter(size for factor in factors[node] if (size := hint(factor.size)) in lengths)

        def gives_positions(x: Node, node: Node) -> bool:
            own, rule = places.get(x, ()), rule_of(node)
            if x in pooled or len(own) > 1:
                return False
            if rule.is_windowed:
                return True
            if own:
                return bool(self.axes.follows(x, own[0], node) or (rule.is_cut and places.get(node)))
            dims = dict(zip(rule.operands, rule.dims or ())).get(x, ())
            return rule.is_cut and any(
                factors[node][at.position].dim not in dims for at in places.get(node, ())
            )

        pooled: set[Node] = set()
        for node in filter(is_tensor, self.graph.nodes):
            given = [x for x in operands(node) if is_tensor(x) and not x.meta.get("is_parameter")]
            lined_up = [x for x, other, _ in rule_of(node).links() if other is node]
            if not any(gives_positions(x, node) for x in given + lined_up) and any(
                (x in pooled and is_float(x)) or count(x) - count(node)
                for x in given  # Lengths make masks.
            ):
                pooled.add(node)
        return pooled

    def known(self, unknown_inputs: Collection[Node]) -> set[Node]:
        """The nodes that can be had cheaply, ahead of the model: masks, labels, positions and their like."""
        known: set[Node] = set()
        spoilt = self.writes.inputs.union(unknown_inputs)
        for node in self.graph.nodes:
            if node.op == "placeholder":
                is_known = not node.meta.get("is_learnt")
            else:
                is_known = (
                    known.issuperset(node.all_input_nodes)
                    and getattr(node.target, "namespace", "aten") == "aten"
                    and not rule_of(node).is_costly
                    and not rule_of(node).is_random
                    and value(node) is not None
                )
            if is_known and node not in spoilt:
                known.add(node)
            elif node in self.writes.aliases:
                spoilt.update(self.writes.aliases[node])
                known.difference_update(self.writes.aliases[node])
        return known
