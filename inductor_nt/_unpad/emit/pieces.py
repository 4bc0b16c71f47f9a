"""A part of the builder's graph, as a module that can run."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from . import runtime


class Piece:
    """`nodes` are in an order in which they can run. Integers come first among the inputs."""

    def __init__(
        self, traced: GraphModule, nodes: Sequence[Node], replaced: Mapping[Node, Node], results: Any
    ) -> None:
        self.traced, self.results, self._replaced = traced, results, replaced
        self.is_part = False
        ordered = sorted(nodes, key=lambda node: not node.meta["is_size"])
        self.inputs = [node for node in ordered if node.op == "placeholder" and node not in replaced]
        self.body = [node for node in ordered if node.op != "placeholder" and node not in replaced]
        self.keys: list[Hashable] = [node.meta["key"] for node in self.inputs]

    @functools.cached_property
    def returned(self) -> set[Node]:
        found: set[Node] = set()
        map_arg(self.results, found.add)
        return found

    def part(self, nodes: Sequence[Node], taken: Sequence[Node], given: Sequence[Node]) -> Piece:
        """The piece that runs `nodes` on all integers and on `taken`, and gives `given`."""
        free = {x for node in nodes for x in node.all_input_nodes if x.op == "get_attr"}
        part = copy.copy(self)
        part.inputs = [*(node for node in self.inputs if node.meta["is_size"]), *taken]
        part.body = [*(node for node in self.body if node.meta["is_size"] or node in free), *nodes]
        part.results, part.keys = tuple(given), [node.meta.get("key") for node in part.inputs]
        part.is_part = True
        return part

    def module(self, checkpoints: bool = True) -> GraphModule:
        """A new one each time, since a back end may change it."""
        return self._module(self.inputs, self.body, self.results, 0 if checkpoints else 1, self.is_part)

    def _source(self, node: Node) -> Node:
        return self._replaced.get(node, node)

    def _module(
        self, inputs: Sequence[Node], body: Sequence[Node], results: Any, level: int, is_part: bool = False
    ) -> GraphModule:
        """At level 0 each checkpoint gets a body of its own, and at level 1 each run of nodes in other modes."""
        graph = Graph()
        attributes: dict[str, Any] = {}
        new: dict[Node, Any] = {node: graph.placeholder(f"input_{at}") for at, node in enumerate(inputs)}
        returned: list[Node] = []
        map_arg(results, lambda node: returned.append(self._source(node)))
        last_use = {self._source(x): at for at, node in enumerate(body) for x in node.all_input_nodes}
        last_use |= dict.fromkeys(returned, len(body))

        def copied(node: Node) -> Any:
            return new[self._source(node)]

        stop = 0
        for contexts, run in itertools.groupby(body, lambda node: _outermost(node, level)):
            nodes = list(run)
            stop += len(nodes)
            if contexts is None:
                for node in nodes:
                    if node.op == "get_attr":
                        attributes[str(node.target)] = getattr(self.traced, str(node.target))
                    new[node] = graph.create_node(
                        node.op, node.target, *map_arg((node.args, node.kwargs), copied)
                    )
                    if trace := node.meta.get("stack_trace"):
                        new[node].meta["stack_trace"] = trace
                    if node.meta.get("is_not_stored") and level == 0:
                        new[node].meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": 0}
                continue
            depth, context = contexts
            inside = set(nodes)
            needed = (self._source(x) for node in nodes for x in node.all_input_nodes)
            taken = list(dict.fromkeys(x for x in needed if x not in inside))
            given = tuple(node for node in nodes if last_use.get(node, -1) >= stop)
            name = f"body_{len(attributes)}"
            inner = attributes[name] = self._module(taken, nodes, given, depth + 1)
            if depth == 0:
                inner.meta |= context.notes
            function, options = (runtime.in_modes, context) if depth else (runtime.checkpointed, ())
            call = graph.call_function(function, (graph.get_attr(name), *options, *map(copied, taken)))
            new.update((node, torch.fx.Proxy(call)[at].node) for at, node in enumerate(given))  # type: ignore[index]
        graph.output(map_arg(results, lambda x: _in_order(graph, copied(x), x) if is_part else copied(x)))
        return GraphModule(attributes, graph)


def _in_order(graph: Graph, new: Node, old: Node) -> Node:
    """The next part is compiled for this order of strides."""
    order = old.meta.get("order")
    return (
        graph.call_function(runtime.in_order, (new, order))
        if order
        else graph.call_method("contiguous", (new,))
    )


def _outermost(node: Node, level: int) -> tuple[int, Any] | None:
    contexts = enumerate(node.meta["context"][level:], level)
    return next(((depth, context) for depth, context in contexts if context is not None), None)
