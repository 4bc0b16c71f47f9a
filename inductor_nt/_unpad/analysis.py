"""All that can be said of a captured graph before it is known which of its inputs is a mask."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from . import capture, patterns, writes
from . import carries as table
from .axes import Axes
from .nodes import Unsupported, aten, is_tensor, op_of, ops, value
from .normalise import respell

# The work that is worth packing. Other ops are packed when an operand is.
HEAVY = table.PRODUCTS | {aten.embedding}
_TOO_COSTLY_TO_REPEAT = HEAVY | ops("conv1d conv2d conv3d convolution lstm gru rnn_tanh rnn_relu")


class Analysis:
    def __init__(self, captured: GraphModule) -> None:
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
        # Nodes, and sizes that the model returns.
        self.outputs: Any = graph.output_node().args[0]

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
