"""Builds a graph of whole ATen ops from calls on fake tensors. Sizes stay in the arguments, as they are."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import TensorReferenceAnalysis

from ..nodes import SYMBOLS, Unsupported, add_call, aten, ops
from . import coordinates
from .shapes import remembered
from .whole import by_whole_ops

# A float that changes from call to call can be an operand of these. Anywhere else its value is compiled in.
_TAKE_TENSORS = ops(
    "add sub rsub mul div pow lt le gt ge eq ne masked_fill clamp clamp_min clamp_max lerp where"
)


class Recorder:
    def __init__(self, fake_mode: Any) -> None:
        self.module, self.fake_mode = GraphModule({}, Graph()), fake_mode
        self.graph = self.module.graph
        # What each new node is noted with.
        self.notes: dict[str, Any] = {}
        # The symbol of a float -> the input that holds it.
        self.floats: dict[Any, Tensor] = {}
        self._nodes: dict[int, Node] = {}

    def input(self, example: Any) -> Any:
        """Dynamo's example belongs to another fake mode than the one it gives to back ends."""
        if isinstance(example, Tensor):
            example = torch.empty_strided(
                example.shape, example.stride(), dtype=example.dtype, device=example.device
            )
        self._track(self.graph.placeholder(f"input_{len(self.graph.nodes)}"), example)
        return example

    def finish(self, outputs: Any) -> GraphModule:
        self.graph.output(None).args = (list(map_aggregate(tuple(outputs), self._argument)),)
        return self.module

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace == "prim":  # Such as the device.
            return func(*args, **kwargs)
        if self.floats and any(self._is_changing(x) for x in (*args, *kwargs.values())):
            return self._with_floats(func, args, kwargs)
        if (picked := coordinates.record(self, func, args, kwargs)) is not None:
            return picked
        if func is aten.lift_fresh.default:
            func = aten.lift_fresh_copy.default
        given = map_aggregate((args, kwargs), self._argument)
        if func is aten.detach_.default and given[0][0].target is aten.lift_fresh_copy.default:
            return args[0]  # How torch.tensor ends.
        if torch.Tag.inplace_view in func.tags:  # Earlier nodes must keep the shape that they had.
            for node in self.graph.nodes:
                node.meta["val"] = args[0].detach() if node.meta["val"] is args[0] else node.meta["val"]

        def run() -> Any:
            with enable_python_dispatcher():
                return func(*args, **kwargs)

        result = remembered(self.fake_mode, run, func, args, kwargs, self.notes["modes"])
        if isinstance(result, (int, float, *SYMBOLS)) or (
            args and result is args[0] and not func._schema.is_mutable
        ):
            return result
        node = self._track(add_call(self.graph, func, *given), result)
        for at, item in enumerate(result) if isinstance(result, (list, tuple)) else ():
            if isinstance(item, Tensor):
                self._track(self.graph.call_function(operator.getitem, (node, at)), item)
        return result

    def add(self, function: Any, args: Any, result: Tensor) -> Node:
        """A call of a function of ours."""
        return self._track(add_call(self.graph, function, map_aggregate(args, self._argument), {}), result)

    def _track(self, node: Node, value: Any) -> Node:
        node.meta |= self.notes | {"val": value}
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
        return node

    def _argument(self, x: Any) -> Any:
        if isinstance(x, SYMBOLS):
            if self._is_changing(x):
                return x.node.guard_float("", 0)
            if free_unbacked_symbols(x):
                raise Unsupported("a size that depends on the data is read")
            return x if x.node.expr.free_symbols else x.node.hint
        if not isinstance(x, Tensor):
            return x
        if id(x) in self._nodes:
            return self._nodes[id(x)]
        if isinstance(x, FakeTensor) or x.requires_grad:
            raise Unsupported("the graph holds a tensor that is not one of its inputs")
        name = f"constant_{len(self.graph.nodes)}"
        self.module.register_buffer(name, x)
        node = self.graph.create_node("get_attr", name)
        node.meta |= self.notes | {"val": self.fake_mode.from_tensor(x, static_shapes=True)}
        return node

    def _is_changing(self, x: Any) -> bool:
        return isinstance(x, torch.SymFloat) and not self.floats.keys().isdisjoint(x.node.expr.free_symbols)

    def _with_floats(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Each such float becomes a tensor with no dims, as Inductor wants it."""

        def as_tensor(x: Any) -> Any:
            if not self._is_changing(x):
                return x
            if func.overloadpacket not in _TAKE_TENSORS or not self.floats.keys() >= x.node.expr.free_symbols:
                return x.node.guard_float("", 0)
            return by_whole_ops(self, sympy_interp, (TensorReferenceAnalysis, self.floats, x.node.expr), {})

        given, named = [as_tensor(x) for x in args], {name: _fixed(x) for name, x in kwargs.items()}
        if not any(isinstance(new, Tensor) and new is not old for new, old in zip(given, args)):
            return self(func, tuple(given), named)
        dtype = func(*args, **kwargs).dtype
        result = by_whole_ops(self, getattr(torch, func.overloadpacket.__name__), given, named)
        return self(aten.to.dtype, (result, dtype), {})


def _fixed(x: Any) -> Any:
    return x.node.guard_float("", 0) if isinstance(x, torch.SymFloat) else x
