"""Cuts a group of nodes out of a graph, and puts one call in their place.

The call lives only between the pass and the lowering, so its key is never stored.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph

from inductor_nt._primitives.library import define

from ..passes.fx_nodes import aten, insert
from .elementwise import Node, reshaped, value


@dataclass(eq=False)
class Recipe:
    """`lower(recipe, sequences, inputs)` gives the call's results."""

    lower: Callable[..., list[Any]]
    graph: Graph = field(default_factory=Graph)
    inputs: list[Node] = field(default_factory=list)  # Of the call, one for each placeholder of `graph`.
    results: list[torch.Tensor] = field(default_factory=list)  # Fake ones.
    _copies: dict[Node, Node] = field(default_factory=dict)

    def copy_of(self, node: Node) -> Node:
        """A node that was added, or else a placeholder for it."""
        if node not in self._copies:
            self._copies[node] = self.graph.placeholder(node.name)
            self._copies[node].meta["val"] = value(node)
            self.inputs.append(node)
        return self._copies[node]

    def add(self, node: Node, *args: Any) -> None:
        """With `args` in place of its own. A view becomes an alias, since a kernel sees no shapes."""
        target, given = node.target, (args or node.args, node.kwargs)
        if source := reshaped(node):
            target, given = aten.alias.default, ((source,), {})
        arguments: Any = torch.fx.node.map_arg(given, self.copy_of)
        self._copies[node] = self.graph.call_function(target, *arguments)
        self._copies[node].meta["val"] = value(node)


_recipes: WeakValueDictionary[int, Recipe] = WeakValueDictionary()
_keys = itertools.count()


def recipe_of(key: int) -> Recipe:
    return _recipes[key]


def _results(inputs: list[torch.Tensor], offsets: torch.Tensor, lengths: Any, key: int) -> list[torch.Tensor]:
    return [offsets.new_empty(x.shape, dtype=x.dtype) for x in recipe_of(key).results]


def _never_runs(*arguments: Any) -> None:
    raise RuntimeError("inductor_nt: a fused chain is only ever lowered")


chain = define(
    "_chain(Tensor[] inputs, Tensor offsets, Tensor? lengths, int key) -> Tensor[]",
    eager=_never_runs,
    fake=_results,
)


def call(recipe: Recipe, anchor: Node, layout: Sequence[Node], like: Iterable[Node]) -> list[Node]:
    """Add the call, with results that are like those nodes'. The graph must then be `settle`d."""
    key = next(_keys)
    _recipes[key], recipe.results = recipe, [value(node) for node in like]
    node = insert(anchor, chain, recipe.inputs, *layout, key)
    node.meta["recipe"] = recipe  # Keeps it alive.
    return [insert(anchor, operator.getitem, node, number) for number in range(len(recipe.results))]


def settle(graph: Graph, replaced: Sequence[Node]) -> None:
    """Erase those of the nodes, which are in order, that nothing uses now, and put the graph in order."""
    for node in reversed(replaced):
        if not node.users:
            graph.erase_node(node)
    stable_topological_sort(graph)
