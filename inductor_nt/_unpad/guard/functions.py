"""A custom ``autograd.Function`` that is given a guarded tensor runs on a tape, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map_only

from ..api import ACTIVE
from . import guarded, tensor
from .gradients import Sealed
from .guarded import Guarded
from .tape import Tape, Taped

_KNOWN = {Tensor, torch.nn.Parameter, Guarded, Sealed, Taped}


def function_for(function: Any, args: Sequence[Any]) -> Any:
    """The class to apply. Torch's own pass tensors on, or call a model, and so do those inside a model."""
    if function.__module__.partition(".")[0] in ("torch", "inductor_nt") or getattr(ACTIVE, "call", None):
        return function
    device = next((x.device for x in args if type(x) is Guarded and not tensor.is_settled(x)), None)
    return _on_tape(function, device) if device and not torch.compiler.is_compiling() else function


@functools.lru_cache(256)
def _on_tape(function: Any, device: torch.device) -> Any:
    name = "backward" if function.vjp is torch.autograd.Function.vjp else "vjp"
    methods = {
        "forward": staticmethod(functools.partial(_run, function.forward, device, False)),
        name: staticmethod(functools.partial(_run, getattr(function, name), device, True)),
    }
    return type(function.__name__, (function,), methods)


@torch.compiler.disable(recursive=False)
def _run(method: Callable[..., Any], device: torch.device, is_backward: bool, *args: Any) -> Any:
    if is_backward and torch.is_inference_mode_enabled():  # A view could not be taped there.
        with torch.inference_mode(False), torch.no_grad():
            return _run(method, device, is_backward, *args)
    tape = Tape(device)
    with _Mode(tape):
        result = method(*args)
    return _leave(tape, args[0], result, is_backward)


@torch.compiler.disable
def _leave(tape: Tape, ctx: Any, result: Any, is_backward: bool) -> Any:
    """A gradient must be plain. Autograd knows the tensors that `ctx` holds among the results by their identity."""
    with torch._C.DisableTorchFunctionSubclass():
        if is_backward:
            tape.stop()
        tape.finish(Guarded)
    if isinstance(ctx, torch.autograd.function.FunctionCtx) and not is_backward:
        for name in ("to_save", "non_differentiable", *vars(ctx)):
            if tree_any_only(Taped, lambda x: True, held := getattr(ctx, name)):
                setattr(ctx, name, tree_map_only(Taped, Taped.plain, held))
    return tree_map_only(Taped, Taped.plain, result)


class _Mode(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self._call(func, types, args, kwargs or {})

    @torch.compiler.disable
    def _call(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        tape = self._tape
        if func in guarded.QUESTIONS and type(args[0]) is Taped:
            return func(args[0].held, *args[1:], **kwargs)
        if func not in guarded.QUESTIONS and tape.is_running:
            is_foreign = not _KNOWN.issuperset(types) or getattr(ACTIVE, "call", None)
            if not (is_foreign or torch.is_grad_enabled()) and guarded.is_by_ops(func):
                args, kwargs = tree_map_only(Sealed, lambda x: x.held.opened(), (args, kwargs))
                with torch._C.DisableTorchFunctionSubclass():
                    return guarded.by_ops(tape.apply, func, args, kwargs)
            tape.stop()
        return func(*args, **kwargs)
