"""All that can be said of a captured graph before it is known which of its inputs is a mask."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from . import capture, patterns, writes
from . import carries as table
from .axes import Axes, Place
from .nodes import Unsupported, aten, hint, is_tensor, op_of, operands, ops, shape, value
from .normalise import respell

# The work that is worth packing. Other ops are packed when an operand is.
HEAVY = table.PRODUCTS | {aten.embedding}
_TOO_COSTLY_TO_REPEAT = HEAVY | ops("conv1d conv2d conv3d convolution lstm gru rnn_tanh rnn_relu")


class Analysis:
    """`positions` has B x S for each mask of the call that is being compiled."""

    def __init__(self, captured: GraphModule, positions: Sequence[int]) -> None:
        self.traced = capture.trace(captured)
        self.graph = graph = self.traced.graph
        self.inputs: list[Node] = graph.find_nodes(op="placeholder")
        for node, source in zip(self.inputs, captured.graph.find_nodes(op="placeholder")):
            example = source.meta["example_value"]
            node.meta["memory"] = StorageWeakRef(example.untyped_storage()) if is_tensor(node) else None
            node.meta["is_parameter"] = isinstance(example, torch.nn.Parameter)
            node.meta["is_data"] = is_tensor(node) and not node.meta["is_parameter"]
            node.meta["is_learnt"] = getattr(example, "requires_grad", False)
        writes.remove_unseen(graph)
        for node in list(graph.nodes):
            respell(node)
        graph.eliminate_dead_code(writes.has_effect)
        self.writes = writes.remaining(graph)
        memories = [node.meta["memory"] for node in self.inputs if is_tensor(node)]
        if any(memories.count(node.meta["memory"]) > 1 for node in self.writes.inputs):
            raise Unsupported("the graph writes to memory that two of its inputs share")
        self.axes = Axes(graph)
        found = ((node, patterns.attention(node, self.writes.pinned)) for node in graph.nodes)
        self.attentions = {node: attention for node, attention in found if attention}
        # Products that seem, by their size, to have a row for each position. It only serves reports.
        self.sized_as_positions = {
            node
            for node in graph.nodes
            if op_of(node) in table.PRODUCTS
            and any(math.prod(map(hint, shape(node)[:-1])) % count == 0 for count in positions)
        }
        # Nodes, and sizes that the model returns.
        self.outputs: Any = graph.output_node().args[0]

    def pooled(self, places: dict[Node, list[Place]]) -> set[Node]:
        """The nodes that have lost a dim as long as S, and have no operand to give them one back.

        Such a node can still have a place: where a model combines its width with S, as ``x + x.mT`` does, the
        features that a pooling leaves are tied to the mask. As an output it has no sequence dim all the same.
        """
        factors = self.axes.factors
        lengths = {hint(factors[node][place.position].size) for node, own in places.items() for place in own}

        def count(node: Node) -> Counter[int]:
            return Counter(size for factor in factors[node] if (size := hint(factor.size)) in lengths)

        def gives_positions(x: Node, node: Node) -> bool:
            if x in pooled or len(places.get(x, ())) != 1:
                return False
            is_query = node in self.attentions and self.attentions[node].query is x
            return is_query or self.axes.follows(x, places[x][0], node)

        pooled: set[Node] = set()
        for node in filter(is_tensor, self.graph.nodes):
            given = [x for x in operands(node) if is_tensor(x) and not x.meta.get("is_parameter")]
            queries = [self.attentions[node].query] if node in self.attentions else []
            if not any(gives_positions(x, node) for x in given + queries) and any(
                x in pooled or count(x) - count(node) for x in given
            ):
                pooled.add(node)
        return pooled

    def known(self, unknown_inputs: set[Node]) -> set[Node]:
        """The nodes that can be had cheaply, ahead of the model: masks, labels, positions and their like."""
        known: set[Node] = set()
        spoilt = unknown_inputs | self.writes.inputs
        for node in self.graph.nodes:
            if node.op == "placeholder":
                is_known = not node.meta["is_learnt"]
            else:
                is_known = (
                    known.issuperset(node.all_input_nodes)
                    and getattr(node.target, "namespace", "aten") == "aten"
                    and op_of(node) not in _TOO_COSTLY_TO_REPEAT
                    and not table.is_random(node)
                    and value(node) is not None
                )
            if is_known and node not in spoilt:
                known.add(node)
            elif node in self.writes.aliases:
                spoilt.update(self.writes.aliases[node])
                known.difference_update(self.writes.aliases[node])
        return known
