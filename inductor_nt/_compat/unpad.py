"""What Dynamo does differently for an unpadded model, and for the tensors that such a model gives.

None of it is a setting that stays changed while the model runs, so other threads never see one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import AttrSource
from torch._dynamo.types import FrameAction
from torch._dynamo.utils import counters
from torch._dynamo.variables import ConstantVariable, LambdaVariable
from torch._dynamo.variables.misc import DebuggingVariable
from torch._functorch._aot_autograd.utils import saved_tensors_hooks_are_inlineable, top_saved_tensors_hooks
from torch._guards import TracingContext
from torch.fx.experimental import _config as shape_config

from .._plugin import plain_types
from .._plugin.changes import add, wrap
from .._plugin.patches import Patch
from .._unpad.capture.shapes import remembered, remembering
from .._unpad.emit import progress
from .._unpad.emit.compiler import Compiler
from .._unpad.guard.functions import function_for
from .._unpad.guard.guarded import Guarded
from .._unpad.nodes import Note
from .._unpad.run.call import Call
from .._unpad.run.region import Backend
from . import _leaves, _recurrences, _selections

plain_types.TYPES.add(Guarded)

_SETTINGS = {
    # A graph is rewritten whole. Under DistributedDataParallel it would first be cut into buckets.
    "optimize_ddp": False,
    # The rules need scales and dropout rates as numbers. Only a float that has changed becomes an input.
    "specialize_float": True,
    # Python's side effects in a checkpoint happen once, as without one. Otherwise each would break the graph.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
}


def _convert_frame(stock: Callable[..., Any], wrapper: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    if (call := Call.active()) is None:
        return stock(wrapper, frame, *args, **kwargs)
    progress.compiling()
    before, call.has_compiled = _breaks(), True
    hooks = {"skip_nnmodule_hook_guards": False} if call.memory.guards_hooks else {}
    # Duck sizes would recompile after a batch with B = S.
    with (
        compile_lock,
        torch._dynamo.config.patch(_SETTINGS | hooks),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        remembering(),
    ):
        result = stock(wrapper, frame, *args, **kwargs)
    call.memory.breaks += [" ".join(why.split("Hint:")[0].split()).rstrip(".") for why in _breaks() - before]
    if result.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY:
        reason = (
            f"Dynamo has compiled {frame.f_code.co_name} as often as torch._dynamo.config.recompile_limit allows, "
            "and runs it eagerly for anything new. TORCH_LOGS=recompiles shows what keeps changing"
        )
        call.notes.append(Note("limit", None, reason))
    return result


def _breaks() -> Counter[str]:
    return counters["graph_break"] + counters["unimplemented"]


def _fake_result(
    stock: Callable[..., Any], mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    kwargs = kwargs or {}
    if func is torch.ops.aten.nonzero.default:
        return _selections.nonzero(mode, _is_ours, lambda: stock(mode, func, types, args, kwargs))
    return remembered(mode, lambda: stock(mode, func, types, args, kwargs), func, args, kwargs)


def _wrap_value(stock: Callable[..., Any], builder: Any, value: Any) -> Any:
    if type(value) is Guarded:
        return builder.wrap_tensor(value)
    if (call := Call.active()) is None:
        return stock(builder, value)
    # The fast path of nn.TransformerEncoder is one opaque op.
    if value is torch.backends.mha.get_fastpath_enabled:
        return LambdaVariable(lambda: ConstantVariable.create(False))
    # It compares the mask on the host, only to give attention a hint. The checks find the same without a break.
    if value is torch.nn.modules.transformer._detect_is_causal_mask:
        return LambdaVariable(
            lambda mask, hint, size: ConstantVariable.create(hint.as_python_constant() is True)
        )
    if value is torch._pad_packed_sequence:
        return LambdaVariable(_recurrences.break_graph)
    if type(value) is float:
        first = call.memory.floats.setdefault((builder.tx.output.root_tx.f_code, builder.name), value)
        with torch._dynamo.config.patch(specialize_float=value == first):  # type: ignore[attr-defined]
            return stock(builder, value)
    return stock(builder, value)


def _type_of_lazy(stock: Callable[..., Any], lazy: Any) -> Any:
    """The settings do not tell whether a float will be a constant."""
    if Call.active() and not lazy.is_realized() and lazy.peek_type() is float:
        lazy.realize()
    return stock(lazy)


def _call_backend(stock: Callable[..., Any], output: Any, graph: Any, example_inputs: list[Any]) -> Any:
    _leaves.check_leaves(output, graph)
    own = output.compiler_fn
    if not any(type(x) is Guarded for x in example_inputs) or isinstance(_innermost(own), Backend):
        return stock(output, graph, example_inputs)
    output.compiler_fn = Backend(Compiler(_innermost(own, unwraps_ours=False)))
    try:
        return stock(output, graph, example_inputs)
    finally:
        output.compiler_fn = own


def _innermost(backend: Any, unwraps_ours: bool = True) -> Any:
    """Past Dynamo's wrappers, among them the one that cuts a graph into DDP's buckets."""
    while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(
        getattr(backend, "__self__", None), "backend_compile_fn", None
    ):
        backend = inner
    return getattr(backend, "compiler_fn", backend) if unwraps_ours else backend


def _is_ours(output: Any) -> bool:
    return isinstance(_innermost(output.compiler_fn), Backend)


def _donated(stock: Callable[..., list[int]], *args: Any, **kwargs: Any) -> list[int]:
    """Hooks that are compiled into the graph choose their tensors by this list too."""
    keeps_saved = getattr(TracingContext.try_get(), "keeps_saved", False)
    has_hooks = saved_tensors_hooks_are_inlineable(top_saved_tensors_hooks())
    return [] if keeps_saved and not has_hooks else stock(*args, **kwargs)


def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo knows it by this name."""
    own = function_for(cls, args) if Guarded in map(type, args) else cls
    return super(torch.autograd.function._SingleLevelFunction, own).apply(*args, **kwargs)


torch._dynamo.eval_frame.skip_code(apply.__code__)

# Prefixes, because libraries add methods such as `warning_once`.
_MESSAGES = ("debug", "info", "warn", "error", "critical")


def _log_later(stock: Callable[..., Any], logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Models log right before their loss, where a break would cost a second graph."""
    # Dynamo would lose keywords, and a tensor may be written to before the graph ends.
    is_plain = not kwargs and all(isinstance(arg, ConstantVariable) for arg in args)
    if is_plain and name.startswith(_MESSAGES) and logger.source is not None and Call.active():
        method = DebuggingVariable(getattr(logger.value, name), source=AttrSource(logger.source, name))
        return method.call_function(tx.output.root_tx, args, kwargs)  # Only the root's calls are made.
    return stock(logger, tx, name, args, kwargs)


FEATURES = {
    "unpad": [
        Patch(
            "torch._dynamo.convert_frame.CatchErrorsWrapper.__call__",
            wrap(_convert_frame),
            "While an unpadded model is traced, its graph is not cut for DDP, and equal sizes get separate symbols.",
        ),
        Patch(
            "torch._subclasses.fake_tensor.FakeTensorMode.dispatch",
            wrap(_fake_result),
            "While an unpadded model compiles, the shape of each distinct op's result is worked out once, and `nonzero` in a loop breaks no graph.",
        ),
        Patch(
            "torch._dynamo.variables.builder.VariableBuilder._wrap",
            wrap(_wrap_value),
            "A guarded tensor is traced as a plain one, and an unpadded model takes the slow path of `torch.nn`'s attention.",
        ),
        Patch(
            "torch._dynamo.output_graph.OutputGraph._call_user_compiler",
            wrap(_call_backend),
            "Any graph that takes a guarded tensor is rewritten to take its rows.",
        ),
        Patch(
            "torch._dynamo.symbolic_convert.InstructionTranslator.run",
            wrap(_selections.run_frame),
            "If such a loop is no loop over experts that `unpad` can rewrite, the frame is traced again with its breaks.",
        ),
        Patch(
            "torch._dynamo.variables.tensor.TensorVariable.call_method",
            wrap(_leaves.call_method),
            "In an unpadded model, `requires_grad_()` on a tensor that stays in the graph breaks no graph.",
        ),
    ],
    "floats that change under unpad": [
        Patch(
            "torch._dynamo.variables.lazy.LazyConstantVariable._maybe_realize_for_type",
            wrap(_type_of_lazy),
            "In an unpadded model, a float that has changed is known to be an input before it is compared.",
            since="2.13",
        )
    ],
    "a second backward pass under unpad": [
        Patch(
            "torch._functorch._aot_autograd.graph_compile.collect_bw_donated_buffer_idxs",
            wrap(_donated),
            "The backward pass of an unpadded model's layer writes over nothing that it saved, so `retain_graph` works.",
        )
    ],
    "custom functions on guarded tensors": [
        Patch(
            "torch.autograd.function._SingleLevelFunction.apply",
            add(classmethod(apply)),
            "A custom function that is given a guarded tensor may write it into buffers of its own.",
            until="2.14",
        ),
        Patch(
            "torch.autograd.function.Function.apply",
            add(classmethod(apply)),
            "The same, where no Python comes before it.",
            since="2.14",
        ),
    ],
    "RNNs under unpad": [
        Patch(
            "torch._dynamo.variables.builder.VariableBuilder.wrap_module",
            wrap(_recurrences.wrap_module),
            "In an unpadded model, the mere sight of an RNN module does not end the tracing of a frame.",
        ),
        Patch(
            "torch.nn.modules.rnn.RNNBase.__call__",
            add(_recurrences.call_module),
            "The graph breaks at its call instead, and a forward RNN skips the padding of a plain tensor too.",
        ),
    ],
    "loggers under unpad": [
        Patch(
            "torch._dynamo.variables.misc.LoggingLoggerVariable.call_method",
            wrap(_log_later),
            "A message with no tensor in it is logged after the graph, which it would otherwise break.",
            reads=["torch._dynamo.variables.misc.DebuggingVariable: call_function"],
        )
    ],
}
