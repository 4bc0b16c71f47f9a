"""``unpad`` itself. It imports the rest, and with it Dynamo, when the model is first called."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=Callable[..., Any])
Mask = str | Callable[..., Tensor | None]


def unpad(model: Model, mask: Mask | tuple[Mask, ...] = "attention_mask", **compile_options: Any) -> Model:
    """Compile a padded model so that it computes only its real positions. Use it in place of ``torch.compile``.

    Outputs at real positions, outputs with no sequence dim, and all gradients are the padded model's. Padded
    positions of an output are unspecified but finite, and take no gradient. Whatever does depend on padded
    positions runs padded, with one warning.

    Args:
        model: a module, which is changed in place and returned, or a function, which is wrapped.
        mask: the name of the (B, S) argument that is nonzero at real positions, or a function of the arguments
            that returns such a mask. A tuple gives several. A call without a mask runs as it is.
        compile_options: those of ``torch.compile``. `dynamic` defaults to True.
    """
    masks = tuple(mask) if isinstance(mask, (tuple, list)) else (mask,)
    if not callable(model):
        raise TypeError(
            f"inductor_nt.unpad: expected a module or a function, but got a {type(model).__name__}"
        )
    if not masks or not all(isinstance(one, str) or callable(one) for one in masks):
        raise TypeError(
            "inductor_nt.unpad: mask must be an argument's name, a function of the arguments, or a tuple of those, "
            f"but got a {type(mask).__name__}"
        )
    if unknown := compile_options.keys() - inspect.signature(torch.compile).parameters.keys():
        raise TypeError(f"inductor_nt.unpad: torch.compile has no option {', '.join(sorted(unknown))}")
    if isinstance(model, nn.Module):
        own = vars(model).get("forward")
        forward = _Forward(model, own.original if isinstance(own, _Forward) else own, masks, compile_options)
        _check_names(forward, masks)
        model.forward = forward
        return model
    _check_names(model, masks)
    unpadded = Unpadded(model, masks, compile_options)

    @functools.wraps(model, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return unpadded(*args, **kwargs)

    wrapper._unpadded = unpadded  # type: ignore[attr-defined]
    return wrapper  # type: ignore[return-value]


def unpadded_in(model: Any) -> Unpadded | None:
    found = vars(model).get("forward") if isinstance(model, nn.Module) else getattr(model, "_unpadded", model)
    return found if isinstance(found, Unpadded) else None


def _check_names(function: Callable[..., Any], masks: tuple[Mask, ...]) -> None:
    """A lone argument may be a dict that holds the mask."""
    parameters = inspect.signature(function).parameters
    if len(parameters) < 2 or any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters.values()):
        return
    for name in masks:
        if isinstance(name, str) and name not in parameters:
            raise ValueError(
                f"inductor_nt.unpad: the model has no argument {name!r}. Give as mask one of "
                f"{', '.join(parameters)}, or a function of them"
            )


class Unpadded:
    def __init__(
        self, function: Callable[..., Any], masks: tuple[Mask, ...], options: dict[str, Any]
    ) -> None:
        self.function, self.masks, self.options = function, masks, options
        self._runner: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling() or torch.jit.is_tracing()
        ):  # An outer graph takes the model as it is.
            return self.function(*args, **kwargs)
        if self._runner is None:
            self._runner = self.runner(self.options)
        return self._runner(args, kwargs)

    def runner(self, options: dict[str, Any]) -> Any:
        return importlib.import_module(".runner", __package__).Runner(self.function, self.masks, options)


class _Forward(Unpadded):
    """Stands for a module's bound `forward`. Pickles name this class."""

    def __init__(
        self, module: nn.Module, original: Any, masks: tuple[Mask, ...], options: dict[str, Any]
    ) -> None:
        super().__init__(original or type(module).forward.__get__(module), masks, options)
        self.module, self.original = module, original

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self.module, self.original, self.masks, self.options)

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
