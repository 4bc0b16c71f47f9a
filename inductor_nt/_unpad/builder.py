"""One graph into which a rewrite emits freely, and from which the graphs that run are cut out."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from . import runtime
from .capture import SYMBOLS, Checkpoint
from .nodes import Proxy, is_tensor, shape


class Builder(GraphAppendingTracer):
    """Equal nodes are emitted once, so all layers share what they derive from one mask."""

    def __init__(self, traced: GraphModule) -> None:
        super().__init__(Graph())
        self.traced = traced
        self.checkpoint: Checkpoint | None = None
        self._seen: dict[str, Node] = {}
        self._symbols: dict[Any, Proxy] = {}
        # Sizes come first in a graph, outside every checkpoint.
        self._in_sizes = False
        self.inputs = {node: self.input() for node in traced.graph.find_nodes(op="placeholder")}
        for node in sorted(self.inputs, key=lambda node: not is_tensor(node)):
            for dim, size in enumerate(shape(node) if is_tensor(node) else [node.meta["val"]]):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    proxy = self.inputs[node]
                    source = self.size_of(proxy, dim) if is_tensor(node) else proxy
                    self._symbols.setdefault(size.node.expr, source)

    def input(self) -> Proxy:
        return Proxy(self.graph.placeholder(f"input_{len(self.graph.nodes)}"), self)

    def size_of(self, tensor: Proxy, dim: int) -> Proxy:
        return self._as_size(lambda: tensor.size(dim))

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Proxy:
        return self.create_proxy("call_function", function, args, kwargs)

    def call_as(self, node: Node, function: Any, args: Any, kwargs: Any, is_shared: bool = False) -> Proxy:
        """A call in the grad and autocast modes of `node`. Indexing a tuple needs none."""
        modes = node.meta["modes"]
        if modes != self.traced.meta["modes"] and function is not operator.getitem:
            function = runtime.in_modes(modes, function)
        if is_shared:
            return self.call(function, *args, **kwargs)
        return Proxy(
            self._append("call_function", function, self.create_arg(args), self.create_arg(kwargs)), self
        )

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Node:
        key = repr((kind, target, args, kwargs))
        if key not in self._seen:
            self._seen[key] = self._append(kind, target, args, kwargs)
        return self._seen[key]

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Proxy:
        return Proxy(self.create_node(kind, target, self.create_arg(args), self.create_arg(kwargs)), self)

    def create_arg(self, a: Any) -> Any:
        return map_aggregate(a, self._argument)

    def _argument(self, a: Any) -> Any:
        if isinstance(a, SYMBOLS):
            expr = a.node.expr
            if not expr.free_symbols:
                return a.node.hint
            a = self._as_size(lambda: sympy_interp(PythonReferenceAnalysis, self._symbols, expr))
        return a.node if isinstance(a, Proxy) else a

    def _as_size(self, compute: Callable[[], Any]) -> Any:
        before, self._in_sizes = self._in_sizes, True
        size = compute()
        self._in_sizes = before
        return size

    def _append(self, kind: str, target: Any, args: Any, kwargs: Any) -> Node:
        node = self.graph.create_node(kind, target, tuple(args), dict(kwargs))
        node.meta["checkpoint"] = None if self._in_sizes else self.checkpoint
        node.meta["is_size"] = self._in_sizes or (
            kind == "call_function"
            and bool(node.all_input_nodes)
            and all(x.meta.get("is_size") for x in node.all_input_nodes)
            and getattr(target, "__module__", "") == "_operator"
        )
        return node

    def live(self, roots: Iterable[Node]) -> set[Node]:
        found: set[Node] = set()
        pending = list(roots)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += node.all_input_nodes
        return found

    def cut(self, outputs: Any, effects: Sequence[Proxy], checkpoints: bool) -> tuple[GraphModule, list[int]]:
        """The graph that computes `outputs`, and the numbers of the inputs that it takes."""
        results, roots = self.create_arg(outputs), [effect.node for effect in effects]
        map_arg(results, roots.append)
        live = self.live(self._shape_checks_of(self.live(roots)) + roots)
        inputs = self.graph.find_nodes(op="placeholder")
        body = [node for node in self.graph.nodes if node in live and node.op != "placeholder"]
        body.sort(key=lambda node: not node.meta["is_size"])
        module = self._module([node for node in inputs if node in live], body, results, checkpoints)
        return module, [number for number, node in enumerate(inputs) if node in live]

    def _shape_checks_of(self, live: set[Node]) -> list[Node]:
        """The graph is compiled with every size dynamic, and has to be told which are fixed or equal."""

        def check(tensor: Proxy, dim: int, size: Any) -> Node:
            return self.call(torch._check, tensor.size(dim) == size).node

        return self._as_size(
            lambda: [
                check(proxy, dim, size)
                for node, proxy in self.inputs.items()
                if proxy.node in live and is_tensor(node) and not node.meta["is_parameter"]
                for dim, size in enumerate(shape(node))
            ]
        )

    def _module(self, inputs: list[Node], body: list[Node], results: Any, checkpoints: bool) -> GraphModule:
        graph = Graph()
        new: dict[Node, Any] = {
            node: graph.placeholder(f"input_{place}") for place, node in enumerate(inputs)
        }
        needed = set(body)
        returned: list[Node] = []
        map_arg(results, returned.append)

        def checkpoint_of(node: Node) -> Checkpoint | None:
            return node.meta["checkpoint"] if checkpoints and not node.meta["is_size"] else None

        for checkpoint, run in itertools.groupby(body, checkpoint_of):
            nodes = list(run)
            if checkpoint is None:
                new.update((node, graph.node_copy(node, new.__getitem__)) for node in nodes)
                continue
            inside = set(nodes)
            taken = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
            given = [node for node in nodes if node in returned or (needed - inside).intersection(node.users)]
            function = runtime.checkpointed(
                self._module(taken, nodes, tuple(given), False), checkpoint.options
            )
            call = Proxy(graph.call_function(function, tuple(new[x] for x in taken)))
            new.update((node, call[place].node) for place, node in enumerate(given))
        graph.output(map_arg(results, new.__getitem__))
        return GraphModule(self.traced, graph)
