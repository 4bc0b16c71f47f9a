"""One graph into which a rewrite emits freely, and from which the graphs that run are cut out."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ..nodes import (
    SYMBOLS,
    Proxy,
    aten,
    elements,
    is_float,
    is_tensor,
    is_tuple,
    op_of,
    ops,
    shape,
    stride_order,
    value,
)
from ..rule import rule_of
from .pieces import Piece

_OPS = torch._ops.OpOverload, type(operator.getitem)
_PLAIN = {*ops("layer_norm rms_norm mean sum var softmax glu"), operator.getitem}


def _emitting(function: Any) -> Any:
    return staticmethod(lambda x, dtype=None: x.tracer.call(function, x))


class _Arithmetic(PythonReferenceAnalysis):
    """With what torch's own cannot do to a proxy."""

    int_truediv = staticmethod(operator.truediv)
    floor_to_int, ceil_to_int, trunc_to_int, round_to_int = map(
        _emitting, (math.floor, math.ceil, math.trunc, round)
    )
    cos, sin, tan, cosh, sinh, tanh, acos, asin, atan = (
        _emitting(getattr(torch, f"_sym_{name}"))
        for name in ["cos", "sin", "tan", "cosh", "sinh", "tanh", "acos", "asin", "atan"]
    )

    @staticmethod
    def round_decimal(a: Any, b: Any) -> Any:
        return a.tracer.call(round, a, b)


class Builder(GraphAppendingTracer):
    """Equal nodes are emitted once, so all layers share what they derive from one mask.

    Each input has a key. That of the traced graph's own is its number, and each symbol's is ``("size", n, dim)``.
    """

    def __init__(self, traced: GraphModule) -> None:
        super().__init__(Graph())
        self.traced = traced
        self.checkpoint: Any = None
        self._seen: dict[str, Node] = {}
        self._sizes: dict[Any, Any] = {}
        self._inputs: dict[Hashable, Proxy] = {}
        placeholders = list(enumerate(traced.graph.find_nodes(op="placeholder")))
        self._symbols = {symbol: self.input(key) for key, symbol in traced.meta["symbols"].items()}
        self.inputs = {
            node: self.input(number, shape(node), value(node).stride())
            for number, node in placeholders
            if is_tensor(node)
        }

    def input(self, key: Hashable, sizes: Sequence[Any] | None = None, strides: Any = None) -> Proxy:
        """An integer, or with `sizes` a tensor, which is contiguous unless it has `strides`."""
        if key not in self._inputs:
            form = None if sizes is None else self.create_arg((list(sizes), strides and list(strides)))
            node = self.graph.placeholder(f"input_{len(self._inputs)}")
            node.meta |= {"key": key, "form": form, "is_size": sizes is None}
            self._inputs[key] = Proxy(node, self)
        return self._inputs[key]

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Proxy:
        return self.create_proxy("call_function", function, args, kwargs)

    def call_as(self, node: Node, function: Any, args: Any, kwargs: Any, is_shared: bool = False) -> Proxy:
        """A call in the grad and autocast modes of `node`."""
        modes = node.meta["modes"]
        modes = None if modes == self.traced.meta["modes"] else modes
        make = self._shared if is_shared else self._append
        new = make("call_function", function, self.create_arg(args), self.create_arg(kwargs), modes)
        new.meta.setdefault("stack_trace", node.meta.get("stack_trace"))
        rule = rule_of(node)
        has_gradient = (
            is_tensor(node) and (is_float(node) or is_tuple(node)) and op_of(node) is not aten.detach
        )
        new.meta |= {"is_own": not is_shared, "is_heavy": rule.is_heavy, "is_pinned": rule.is_pinned}
        new.meta["is_elementwise"] = rule.is_elementwise
        new.meta["is_large"] = bool(rule.work()) and not _is_narrowing(node)
        new.meta |= {"has_gradient": has_gradient, "is_plain": _is_plain(node, function)}
        return Proxy(new, self)

    def describe(self, proxy: Proxy, node: Node, sizes: Sequence[Any], is_contiguous: bool = False) -> None:
        """Note a value's form, in case it is passed from one part of the graph to another."""
        if proxy.node.op != "placeholder":
            form = self.create_arg((list(sizes), None))
            order = None if is_contiguous else stride_order(value(node))
            proxy.node.meta |= {"form": form, "dtype": value(node).dtype, "order": order}

    def constant(self, node: Node) -> Proxy:
        return self.create_proxy("get_attr", node.target, (), {})

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Node:
        return self._shared(kind, target, args, kwargs, None)

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Proxy:
        return Proxy(self.create_node(kind, target, self.create_arg(args), self.create_arg(kwargs)), self)

    def create_arg(self, a: Any) -> Any:
        return map_aggregate(a, self._argument)

    def _argument(self, a: Any) -> Any:
        if isinstance(a, SYMBOLS):
            expr = a.node.expr
            if expr not in self._sizes:
                is_fixed = not expr.free_symbols
                self._sizes[expr] = (
                    a.node.hint if is_fixed else sympy_interp(_Arithmetic, self._symbols, expr)
                )
            a = self._sizes[expr]
        return a.node if isinstance(a, Proxy) else a

    def _shared(self, *parts: Any) -> Node:
        key = repr(parts)
        if key not in self._seen:
            self._seen[key] = self._append(*parts)
        return self._seen[key]

    def _append(self, kind: str, target: Any, args: Any, kwargs: Any, modes: Any) -> Node:
        node = self.graph.create_node(kind, target, tuple(args), dict(kwargs))
        given = node.all_input_nodes
        is_arithmetic = getattr(target, "__module__", "") in ("_operator", "math", "builtins") or (
            getattr(target, "__name__", "").startswith("sym_")
        )
        is_size = is_arithmetic and bool(given) and all(x.meta["is_size"] for x in given)
        # An item of a tuple stays with the tuple, which cannot leave a body.
        is_item = target is operator.getitem and isinstance(args[1], int) and given[0].op != "placeholder"
        context = given[0].meta["context"] if is_item else (self.checkpoint, modes)
        node.meta |= {"is_size": is_size, "context": (None, None) if is_size else context}
        node.meta |= {"is_own": False, "is_heavy": False, "is_pinned": False, "has_gradient": True}
        return node

    def cut(self, outputs: Any, effects: Iterable[Proxy] = (), computed: Mapping[Node, Proxy] = {}) -> Piece:
        """The graph that gives `outputs`. The inputs in `computed` are not taken, but computed so."""
        results, roots = self.create_arg(outputs), [effect.node for effect in effects]
        map_arg(results, roots.append)
        replaced = {node: proxy.node for node, proxy in computed.items()}

        def needs(node: Node) -> list[Node]:
            found = [replaced[node]] if node in replaced else list(node.all_input_nodes)
            map_arg(node.meta.get("form"), found.append)
            return found

        live = reached(roots, needs)
        ordered = [node for node in self.graph.nodes if node in live]
        return Piece(
            self.traced, _after_their_needs(ordered, needs) if replaced else ordered, replaced, results
        )


def _is_plain(node: Node, function: Any) -> bool:
    """Whether it neither waits for the device nor fails, whatever numbers it gets."""
    rule = rule_of(node)
    devices = {value(x).device for x in (node, *rule.operands) if is_tensor(x) and not is_tuple(x)}
    if rule.waits or rule.is_random or rule.is_pinned or len(devices) > 1:
        return False
    # Routing takes its indices from the largest scores, so they are in range.
    if rule.joint is not None or op_of(node) is aten.topk:
        return True
    is_known = rule.is_elementwise or rule.is_move or op_of(node) in _PLAIN or rule.work()
    is_safe = is_tensor(node) and (is_float(node) or rule.is_move or op_of(node) is operator.getitem)
    return bool(isinstance(function, _OPS) and is_known and is_safe)


def _is_narrowing(node: Node) -> bool:
    return op_of(node) is aten.linear and elements(node) <= elements(rule_of(node).operands[0])


def passes_gradient(node: Node) -> bool:
    modes = node.meta.get("context", (None, None))[1]
    return bool(node.meta.get("has_gradient") and (not modes or modes.grad))


def reached(roots: Iterable[Node], needs: Callable[[Node], list[Node]]) -> set[Node]:
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += needs(node)
    return found


def _after_their_needs(nodes: list[Node], needs: Callable[[Node], list[Node]]) -> list[Node]:
    """Nodes keep their order, which writes rely on, unless they need a later one."""
    done: dict[Node, None] = {}
    while len(done) < len(nodes):
        for node in nodes:
            if node not in done and all(x in done for x in needs(node)):
                done[node] = None
    return list(done)


class Immediate:
    """In the place of a `Builder`, it runs each op at once, on real tensors."""

    checkpoint = None

    def __init__(self, traced: Any, given: Mapping[Hashable, Any]) -> None:
        self._given = given
        self.inputs = {node: given.get(number) for number, node in enumerate(traced.inputs)}

    def input(self, key: Hashable, sizes: Any = None, strides: Any = None) -> Any:
        return self._given.get(key)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def call_as(self, node: Node, function: Any, args: Any, kwargs: Any, is_shared: bool = False) -> Any:
        return function(*args, **kwargs)

    def describe(self, *_: Any, **__: Any) -> None:
        """Real tensors tell their own form."""
