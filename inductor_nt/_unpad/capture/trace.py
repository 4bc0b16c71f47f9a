"""Dynamo's graph, traced to ATen ops ahead of autograd and autocast, where linear and attention are whole.

What Dynamo spells as nodes or subgraphs becomes a note on each node: ``meta["modes"]`` and ``meta["checkpoint"]``.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable
from torch._guards import CompileContext, TracingContext
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from ..emit.compiler import own_frame
from ..emit.modes import Modes
from ..nodes import SYMBOLS, Unsupported, is_tensor, name_of, shape, value
from . import functions
from .recorder import Recorder
from .shapes import remembering
from .whole import by_whole_ops

_SWITCHES = {"_set_grad_enabled", "_enter_autocast", "_exit_autocast"}
# How each changes the depth of `vmap`.
_VMAP = {"lazy_load_decompositions": 0, "_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}
# They leave no ATen op behind, and no result depends on them.
_HARMLESS = {"_check", "_check_is_size", "_log_api_usage_once", "_backend_from_string", "_sdpa_kernel"}
_HARMLESS |= {"_assert_scalar", "sym_constrain_range_for_size"}
# Where the size of their result depends on the data, `coordinates` records them.
_SELECT = {"nonzero", "argwhere", "where", "getitem", "__getitem__"}
# They return nothing, and their effect is traced.
_STATEMENTS = {"setitem", "__setitem__", "_assert_async"}
# Tracing through any other function could lose something that it hides, such as a gradient of its own.
_PLAIN_MODULES = {"torch", "_operator", "operator", "math", "builtins", "einops"}


@dataclass(eq=False)
class Checkpoint:
    """One call of ``torch.utils.checkpoint``. `notes` are those that Dynamo left on its body."""

    notes: dict[str, Any]


def trace(captured: GraphModule) -> GraphModule:
    inputs = [node.meta.get("example_value") for node in captured.graph.find_nodes(op="placeholder")]
    for example in inputs:
        if not isinstance(example, (torch.Tensor, torch.SymInt)) or is_traceable_wrapper_subclass(example):
            raise Unsupported(f"the graph takes a {type(example).__name__}")
    devices = {example.device.type for example in inputs if isinstance(example, torch.Tensor)}
    device = min(devices - {"cpu"}, default="cpu")
    ambient = Modes.now(device)

    recorder = Recorder(TracingContext.get().fake_mode)
    with recorder.fake_mode, ambient.entered(), remembering():
        outputs = _Annotator(captured, recorder, ambient, None).run(*map(recorder.input, inputs))
        if Modes.now(device) != ambient:
            raise Unsupported("the graph switches grad mode or autocast for good")
        traced = recorder.finish(outputs)
    traced.meta |= {"modes": ambient, "compile_id": CompileContext.current_compile_id()}
    # Whether more of the call may follow. A frame other than ours is compiled only after a break.
    is_outermost = InstructionTranslator.current_tx().f_code.co_filename == own_frame.__code__.co_filename
    traced.meta["has_break"] = captured.compile_subgraph_reason.graph_break or not is_outermost  # type: ignore[union-attr]
    traced.graph.output_node().meta["states"] = _states(captured)
    _describe_inputs(traced, captured.graph.find_nodes(op="placeholder"))
    return traced


def _states(captured: GraphModule) -> list[int]:
    """The numbers of the outputs that Dynamo will assign to attributes of modules.

    They are known by their values, since it has replaced the nodes that come out of a checkpoint.
    """
    effects = InstructionTranslator.current_tx().output.side_effects
    stored = {
        id(x.as_proxy().node.meta["example_value"])
        for owner, attributes in effects.store_attr_mutations.items()
        for x in attributes.values()
        if isinstance(getattr(owner, "value", None), torch.nn.Module) and type(x) is TensorVariable
    }
    outputs: Any = captured.graph.output_node().args[0]
    return [number for number, node in enumerate(outputs) if id(node.meta.get("example_value")) in stored]


def _describe_inputs(traced: GraphModule, sources: list[Node]) -> None:
    nodes = traced.graph.find_nodes(op="placeholder")
    tensors = [number for number, node in enumerate(nodes) if is_tensor(node)]
    for number in tensors:
        describe(nodes[number], sources[number].meta["example_value"])
    notes = [source.meta.get("tensor_dict", {}) for source in sources]
    for node, note in zip(nodes, notes):
        node.meta["is_static"] = bool(note.get("_dynamo_static_input_type"))
    origins = [getattr(source, "_dynamo_source", None) for source in sources]
    devices = [value(nodes[number]).device for number in tensors]
    traced.meta |= {
        "data": [number for number in tensors if nodes[number].meta["is_data"]],
        "static": {number for number in tensors if nodes[number].meta["is_static"]},
        "device": max(devices, key=lambda device: device.type != "cpu", default=torch.device("cpu")),
        "frees_weights": any(origin.guard_source.is_fsdp_module() for origin in origins if origin),
        "symbols": _symbols(nodes),
    }


def _symbols(inputs: list[Node]) -> dict[tuple[str, int, int | None], Any]:
    """Where each symbol can be read: the number of an input, and its dim if it is a tensor."""
    found: dict[Any, Any] = {}
    for number, node in sorted(enumerate(inputs), key=lambda pair: is_tensor(pair[1])):
        for dim, size in enumerate(shape(node)) if is_tensor(node) else [(None, value(node))]:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                found.setdefault(size.node.expr, ("size", number, dim))
    return {key: symbol for symbol, key in found.items()}


def describe(node: Node, example: torch.Tensor) -> None:
    """What the passes need to know about an input, beside its shape."""
    node.meta["memory"] = StorageWeakRef(example.untyped_storage())
    node.meta["is_parameter"] = isinstance(example, torch.nn.Parameter)
    node.meta["is_data"] = not node.meta["is_parameter"]
    node.meta["is_learnt"] = example.requires_grad


class _Annotator(Interpreter):
    def __init__(
        self, module: GraphModule, recorder: Recorder, ambient: Modes, checkpoint: Checkpoint | None
    ) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.recorder, self.ambient, self.checkpoint = recorder, ambient, checkpoint
        self._vmaps = 0

    def run_node(self, node: Node) -> Any:
        name, example = name_of(node), node.meta.get("example_value")
        if node.op in ("placeholder", "output", "get_attr") or name in _SWITCHES:
            return super().run_node(node)
        if name in _HARMLESS:
            return None
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if name == "tag_activation_checkpoint":
            notes = {key: note for key, note in args[0].meta.items() if key == "_checkpoint_context_fn"}
            checkpoint = self.checkpoint or Checkpoint(notes)
            return _Annotator(args[0], self.recorder, self.ambient, checkpoint).run(*args[1:])
        if name in _VMAP:
            return self._nest(node, args)
        if name != "autograd_function_apply":
            _check_plain(node)
        if isinstance(example, SYMBOLS):
            if name == "item" and example.node.expr.is_Symbol:  # How Dynamo passes a float that has changed.
                self.recorder.floats[example.node.expr] = args[0]
            return example
        modes = Modes.now(self.ambient.device)
        if modes.grad and not self.ambient.grad:
            raise Unsupported("the model turns gradients on inside a call without them", node)
        self.recorder.notes = {
            "modes": modes,
            "checkpoint": self.checkpoint,
            "stack_trace": node.meta.get("stack_trace"),
        }
        if name == "autograd_function_apply":
            return functions.record(self.recorder, self._trace_body, node, args, kwargs)
        return by_whole_ops(self.recorder, getattr(self, node.op), (node.target, args, kwargs), {})

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run(*args, **kwargs)
        finally:
            for _ in range(self._vmaps):
                torch._C._functorch._vmap_decrement_nesting()

    def _trace_body(self, body: GraphModule, recorder: Recorder, args: Sequence[Any]) -> Any:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            return _Annotator(body, recorder, self.ambient, self.checkpoint).run(*args)

    def _nest(self, node: Node, args: Sequence[Any]) -> Any:
        """Under ``vmap`` the recorder sees the ops on whole batches that it comes down to."""
        if _VMAP[name_of(node)] > 0 and args[1] != "error":
            raise Unsupported("vmap with randomness cannot be traced to plain ops", node)
        result = node.target(*args)  # type: ignore[operator]
        self._vmaps += _VMAP[name_of(node)]
        return result


def _check_plain(node: Node) -> None:
    name, results = name_of(node), tree_leaves(node.meta.get("example_value"))
    module = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    has_result = any(isinstance(result, (torch.Tensor, int, float, *SYMBOLS)) for result in results)
    if (
        isinstance(node.target, torch._ops.HigherOrderOperator)
        or node.op == "call_module"
        or module not in _PLAIN_MODULES
        or not (has_result or name in _STATEMENTS or node.target is operator.getitem)
    ):
        raise Unsupported(f"{name} cannot be traced to plain ops", node)
    given = (symbol for x in node.all_input_nodes for symbol in _unknown_sizes(x))
    if name not in _SELECT and _unknown_sizes(node).difference(given):
        raise Unsupported(f"{name} gives a number or a size that depends on the data", node)


def _unknown_sizes(node: Node) -> set[Any]:
    results = (
        x for x in tree_leaves(node.meta.get("example_value")) if isinstance(x, (torch.Tensor, *SYMBOLS))
    )
    return {symbol for x in results for symbol in free_unbacked_symbols(x)}
