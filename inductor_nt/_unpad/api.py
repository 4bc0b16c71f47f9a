"""``unpad`` itself. It imports the rest, and with it Dynamo, only when it is used."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=Callable[..., Any])
Mask = str | Callable[..., Tensor | None]
# The thread's `call`, if an unpadded model is running in it.
ACTIVE = threading.local()
Padding = Literal["exact", "zeros", "computed"]


def unpad(
    model: Model,
    mask: Mask | tuple[Mask, ...] = "attention_mask",
    *,
    padding: Padding = "exact",
    **compile_options: Any,
) -> Model:
    """Compile a padded model so that it computes only its real positions. Use it in place of ``torch.compile``.

    It changes cost, not values. Whatever depends on padded positions, inside the model or outside it, gets the
    padded model's values and gradients at the padded model's cost, with one warning.

    Args:
        model: a module, which is changed in place and returned, or a function, which is wrapped.
        mask: the name of the (B, S) argument that is nonzero at real positions, or a function of the arguments
            that returns such a mask. A tuple gives several. A call without a mask runs as it is.
        padding: what the padded positions of an output hold. With "exact" they are computed if they are read.
            "zeros" gives plain tensors with zeros wherever positions were skipped, and "computed" never skips any
            that an output has.
        compile_options: those of ``torch.compile``. `dynamic` defaults to True.
    """
    masks = tuple(mask) if isinstance(mask, (tuple, list)) else (mask,)
    _check_model(model, masks)
    if not masks or not all(isinstance(one, str) or callable(one) for one in masks):
        raise TypeError(
            "inductor_nt.unpad: mask must be an argument's name, a function of the arguments, or a tuple of those, "
            f"but got a {type(mask).__name__}"
        )
    if padding not in get_args(Padding):
        raise ValueError(
            f'inductor_nt.unpad: padding must be "exact", "zeros" or "computed", but got {padding!r}'
        )
    if unknown := compile_options.keys() - inspect.signature(torch.compile).parameters.keys():
        raise TypeError(f"inductor_nt.unpad: torch.compile has no option {', '.join(sorted(unknown))}")
    # As torch.compile does, refuse a bad back end or mode now, and not in the first call.
    Unpadded(lambda: None, (), {}, padding).runner(compile_options)
    if isinstance(model, nn.Module):
        own = vars(model).get("forward")
        original = own.original if isinstance(own, _Forward) else own
        forward = _Forward(model, original, masks, compile_options, padding)
        _check_names(forward, masks)
        forward.install()
        _reach_parts(model, masks, compile_options, padding)
        return model
    _check_names(model, masks)
    unpadded = Unpadded(model, masks, compile_options, padding)

    @functools.wraps(model, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return unpadded(*args, **kwargs)

    wrapper._unpadded = unpadded  # type: ignore[attr-defined]
    return wrapper  # type: ignore[return-value]


def unpadded_in(model: Any) -> Unpadded | None:
    found = vars(model).get("forward") if isinstance(model, nn.Module) else getattr(model, "_unpadded", model)
    return found if isinstance(found, Unpadded) else None


def _reach_parts(module: nn.Module, masks: tuple[Mask, ...], options: dict[str, Any], padding: str) -> None:
    """Trainers and ``generate`` go round a model's `forward` to a part that takes the mask too, but never to one layer."""
    for part in module.children():
        own = vars(part).get("forward")
        if isinstance(part, nn.ModuleList) or (isinstance(own, _Forward) and not own.is_part):
            continue
        forward = own.function if isinstance(own, _Forward) else part.forward
        names = inspect.signature(forward).parameters if inspect.ismethod(forward) else {}
        if found := tuple(mask for mask in masks if isinstance(mask, str) and mask in names):
            _Forward(
                part, own.original if isinstance(own, _Forward) else own, found, options, padding, True
            ).install()
        _reach_parts(part, masks, options, padding)


def _check_model(model: Any, masks: tuple[Any, ...]) -> None:
    """A pipeline can be called too, but on text. So an object that holds a module must name a mask among its arguments."""
    if isinstance(model, (nn.Module, functools.partial)) or inspect.isroutine(model):
        return
    held = [name for name, part in getattr(model, "__dict__", {}).items() if isinstance(part, nn.Module)]
    if callable(model) and (
        not held or any(callable(x) or x in inspect.signature(model).parameters for x in masks)
    ):
        return
    pointer = f". Pass its model: unpad(x.{'model' if 'model' in held else held[0]})" if held else ""
    raise TypeError(
        f"inductor_nt.unpad: expected a module or a function of tensors, but got a {type(model).__name__}{pointer}"
    )


def _check_names(function: Callable[..., Any], masks: tuple[Mask, ...]) -> None:
    """A lone argument may be a dict that holds the mask. Without the usual name, the mask is sought in the graph."""
    parameters = inspect.signature(function).parameters
    if len(parameters) < 2 or any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters.values()):
        return
    for name in masks:
        if isinstance(name, str) and name not in (*parameters, "attention_mask"):
            raise ValueError(
                f"inductor_nt.unpad: the model has no argument {name!r}. Give as mask one of "
                f"{', '.join(parameters)}, or a function of them"
            )


class Unpadded:
    is_part = False

    def __init__(
        self, function: Callable[..., Any], masks: tuple[Mask, ...], options: dict[str, Any], padding: str
    ) -> None:
        self.function, self.masks, self.options, self.padding = function, masks, options, padding
        # Shallow copies share it, and with it all that has been compiled.
        self._runners: list[Any] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # An outer graph takes the model as it is.
        if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting() or torch.jit.is_tracing():
            return self.function(*args, **kwargs)
        if self.is_part and getattr(ACTIVE, "call", None):
            return self.function(*args, **kwargs)
        if not self._runners:
            self._runners.append(self.runner(self.options))
        return self._runners[0](self.function, args, kwargs, self.is_part)

    def runner(self, options: dict[str, Any]) -> Any:
        runner = importlib.import_module(".run.runner", __package__).Runner
        return runner(self.function, self.masks, self.padding, options)


class _Forward(Unpadded):
    """Stands for a module's bound `forward`. Pickles name this class."""

    def __init__(
        self,
        module: nn.Module,
        original: Any,
        masks: tuple[Mask, ...],
        options: dict[str, Any],
        padding: str = "exact",
        is_part: bool = False,
    ) -> None:
        super().__init__(original or type(module).forward.__get__(module), masks, options, padding)
        self.module, self.original, self.is_part = module, original, is_part
        # Both ways to a shallow copy would leave it with this very `forward`, and so with the weights of `module`.
        for name in _COPIERS:
            vars(module)[name] = _Copier(module, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self.module, self.original, self.masks, self.options, self.padding, self.is_part)

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def for_copy(self, module: nn.Module) -> _Forward:
        is_method = getattr(self.original, "__self__", None) is self.module
        original = self.original.__func__.__get__(module) if is_method else self.original
        forward = _Forward(module, original, self.masks, self.options, self.padding, self.is_part)
        forward._runners = self._runners
        return forward

    @property
    def __code__(self) -> Any:
        """``torch.export`` names what it traces by it."""
        return inspect.unwrap(type(self.module).forward).__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate takes a method apart to put autocast around it, and later puts it together again."""

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return (self if module is self.module else type(module).forward.__get__(module))(*args, **kwargs)

        forward.__signature__ = inspect.signature(type(self.module).forward)  # type: ignore[attr-defined]
        return forward


_COPIERS = ("_replicate_for_data_parallel", "__reduce_ex__")


class _Copier:
    """Stands for one of a module's `_COPIERS`, and gives the copy a `forward` of its own."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self, *args: Any) -> Any:
        made = getattr(type(self.module), self.name)(self.module, *args)
        if isinstance(made, nn.Module):
            return _with_own_forward(made, vars(self.module).get("forward"))
        make, arguments, state, *rest = made
        if not isinstance(state, dict):
            return made
        state = {name: value for name, value in state.items() if name not in _COPIERS}
        if sys._getframe(1).f_code is not copy.copy.__code__:  # A deep copy or a pickle makes `forward` anew.
            return make, arguments, state, *rest
        new = _with_own_forward(make(*arguments), state.get("forward"))
        return (
            lambda: new,
            (),
            state | {name: vars(new)[name] for name in vars(new).keys() & {"forward"}},
            *rest,
        )


def _with_own_forward(module: nn.Module, forward: Any) -> nn.Module:
    if isinstance(forward, _Forward):
        forward.for_copy(module).install()
    else:
        for name in _COPIERS:
            vars(module).pop(name, None)
    return module
