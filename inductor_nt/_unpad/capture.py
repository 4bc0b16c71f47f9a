"""Dynamo's graph, traced to ATen ops ahead of autograd and autocast, where linear and attention are whole.

What Dynamo spells as nodes or subgraphs becomes a note on each node: ``meta["modes"]`` and ``meta["checkpoint"]``.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from .nodes import Unsupported, name_of
from .runtime import Modes

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SWITCHES = {"_set_grad_enabled", "_enter_autocast", "_exit_autocast"}
# They leave no ATen op behind, and no result depends on them.
_HARMLESS = {"_check", "_check_is_size", "_log_api_usage_once", "_backend_from_string", "_sdpa_kernel"}
# They return nothing, and their effect is traced.
_STATEMENTS = {"setitem", "__setitem__", "_assert_async"}
# Tracing through any other function could lose something that it hides, such as a gradient of its own.
_PLAIN_MODULES = {"torch", "_operator", "operator", "math", "builtins", "einops"}


@dataclass(eq=False)
class Checkpoint:
    """One call of ``torch.utils.checkpoint``."""

    options: dict[str, Any]


def trace(captured: GraphModule) -> GraphModule:
    inputs = [node.meta.get("example_value") for node in captured.graph.find_nodes(op="placeholder")]
    for example in inputs:
        if not isinstance(example, (torch.Tensor, torch.SymInt)) or is_traceable_wrapper_subclass(example):
            raise Unsupported(f"the graph takes a {type(example).__name__}")
    devices = {example.device.type for example in inputs if isinstance(example, torch.Tensor)}
    device = min(devices - {"cpu"}, default="cpu")
    ambient = Modes.now(device)

    def run(*inputs: Any) -> Any:
        outputs = _Annotator(captured, ambient, None).run(*inputs)
        if Modes.now(device) != ambient:
            raise Unsupported("the graph switches grad mode or autocast for good")
        return outputs

    with TracingContext.get().fake_mode, ambient.entered():  # type: ignore[union-attr]
        traced = make_fx(run, pre_dispatch=True)(*map(_blank, inputs))
    traced.meta["modes"] = ambient
    _inline_sizes(traced)
    return traced


def _blank(x: Any) -> Any:
    """Dynamo's example belongs to another fake mode than the one it gives to back ends."""
    is_tensor = isinstance(x, torch.Tensor)
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) if is_tensor else x


class _Annotator(Interpreter):
    def __init__(self, module: GraphModule, ambient: Modes, checkpoint: Checkpoint | None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.ambient, self.checkpoint = ambient, checkpoint

    def run_node(self, node: Node) -> Any:
        if node.op in ("placeholder", "output", "get_attr"):
            return super().run_node(node)
        name = name_of(node)
        if name in _HARMLESS:
            return None
        if name in _SWITCHES:
            with torch._C.DisableTorchFunction():
                return super().run_node(node)
        if name == "tag_activation_checkpoint":
            (body, *args), _ = self.fetch_args_kwargs_from_env(node)
            context_fn = body.meta.get("_checkpoint_context_fn")
            checkpoint = self.checkpoint or Checkpoint({"context_fn": context_fn} if context_fn else {})
            return _Annotator(body, self.ambient, checkpoint).run(*args)
        _check_plain(node)
        graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        modes, before = Modes.now(self.ambient.device), len(graph.nodes)
        if modes.grad and not self.ambient.grad:
            raise Unsupported("the model turns gradients on inside a call without them", node)
        result = super().run_node(node)
        notes = {"modes": modes, "checkpoint": self.checkpoint, "stack_trace": node.meta.get("stack_trace")}
        for _, new in zip(range(len(graph.nodes) - before), reversed(graph.nodes)):
            new.meta.update(notes)
        return result


def _check_plain(node: Node) -> None:
    name, results = name_of(node), tree_leaves(node.meta.get("example_value"))
    module = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    if name == "autograd_function_apply":
        raise Unsupported("a custom autograd.Function hides what its gradient reads", node)
    if name == "lazy_load_decompositions":  # The first thing that Dynamo records of one.
        raise Unsupported("vmap cannot be traced to plain ops", node)
    has_result = any(isinstance(result, (torch.Tensor, int, float, *SYMBOLS)) for result in results)
    if (
        isinstance(node.target, torch._ops.HigherOrderOperator)
        or node.op == "call_module"
        or module not in _PLAIN_MODULES
        or not (has_result or name in _STATEMENTS or node.target is operator.getitem)
    ):
        raise Unsupported(f"{name} cannot be traced to plain ops", node)
    if any(
        free_unbacked_symbols(result) for result in results if isinstance(result, (torch.Tensor, *SYMBOLS))
    ):
        raise Unsupported(f"{name} gives a number or a size that depends on the data", node)


def _inline_sizes(traced: GraphModule) -> None:
    """Put each size in place of the node that computes it, so that no tensor is kept just for its shape."""

    def inlined(node: Node) -> Any:
        size = node.meta.get("val")
        if isinstance(size, SYMBOLS):
            return size if size.node.expr.free_symbols else size.node.hint
        return size if isinstance(size, (int, float)) else node

    for node in traced.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_arg((node.args, node.kwargs), inlined)
    for node in reversed(traced.graph.nodes):
        if node.op != "call_function":
            continue
        if inlined(node) is not node:
            traced.graph.erase_node(node)
        elif not isinstance(node.target, torch._ops.OpOverload) and node.target is not operator.getitem:
            raise Unsupported(f"{name_of(node)} cannot be traced to plain ops", node)
