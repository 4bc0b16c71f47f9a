"""Bring a graph's fake tensors up to date after a rewrite.

Inductor's re-inplacing reads from them which nodes share memory. With stale ones it takes a view of a written
input for a temporary, and lets a later op overwrite it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node


def refresher(updater: Any, graph: Graph) -> Callable[[], object]:
    """A function that updates every node whose inputs have changed since now, or since its last call."""
    if torch.__version__ >= "2.13":
        return updater.incremental_update  # type: ignore[no-any-return]

    # Older updaters know a node's arguments by the address of their tuple, which the new tuple often reuses.
    def inputs() -> dict[Node, list[Node]]:
        return {node: node.all_input_nodes for node in graph.nodes}

    known = inputs()

    def refresh() -> None:
        for node, current in inputs().items():
            if known.get(node) != current:
                updater.processed_hashes.discard(updater.hash_node(node))
                known[node] = current
        updater.incremental_update()

    return refresh
