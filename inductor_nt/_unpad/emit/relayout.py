"""Copies part of the builder's graph for other rows. What runs on rows depends on its layout through two inputs only."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from .runtime import Geometry, picked
from .values import Values


class Copier:
    """Each copy comes right before its original. No dense value is copied, nor what would stay the same."""

    def __init__(self, values: Values, replaced: Mapping[Node, Node]) -> None:
        self.values = values
        self.new = {proxy.node: proxy.node for proxy in values.dense_forms()} | dict(replaced)

    def __call__(self, node: Node) -> Node:
        if node not in self.new:
            given = self.arguments(node)
            self.new[node] = node if given == (node.args, node.kwargs) else self.stand_in(node, *given)
        return self.new[node]

    def arguments(self, node: Node) -> tuple[Any, Any]:
        return map_arg((node.args, node.kwargs), self)

    def stand_in(self, node: Node, args: Any, kwargs: Any, target: Any = None) -> Node:
        new = self.before(node, target or node.target, *args, **kwargs)
        new.meta |= {name: x for name, x in node.meta.items() if name != "key"} | (
            {"is_own": False, "is_heavy": False, "is_large": False} if target else {}
        )
        if node.meta.get("form"):
            new.meta["form"] = map_arg(node.meta["form"], self)
        return new

    def before(self, node: Node, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        """A new call, in the context of the node."""
        with node.graph.inserting_before(node):
            new = node.graph.create_node(
                "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
            )
        new.meta |= {"is_size": node.meta["is_size"], "context": node.meta.get("context", (None, None))}
        new.meta |= {"is_own": False, "is_heavy": False, "is_pinned": False, "has_gradient": True}
        return new

    def geometry(self, node: Node) -> Any:
        return self.values.builder.create_arg(tuple(self.values.geometry(node)))


def reordered(rows: Tensor, index: Tensor, total: Any, *fields: Any) -> Tensor:
    """Those of `total` packed rows that `index` names."""
    at = Geometry(*fields)
    return picked(rows.reshape(at.packed(total)), index, at.position).reshape(
        at.merged(at.packed(index.shape[0]))
    )
