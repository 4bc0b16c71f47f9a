"""What lowerings remember about the graph that they are working on. Inference graphs get no CSE from Inductor."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from torch._inductor.virtualized import V

_graphs: WeakKeyDictionary[Any, dict[str, dict[Any, Any]]] = WeakKeyDictionary()


def per_graph(topic: str) -> dict[Any, Any]:
    """A table that lives as long as the current graph."""
    return _graphs.setdefault(V.graph, {}).setdefault(topic, {})
