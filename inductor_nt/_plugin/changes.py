"""What a patch can do to its target. Each function here makes the `change` of a `Patch`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .undo import UndoLog

# It gets the log, and the target as its owner and its name there.
Change = Callable[[UndoLog, Any, str], None]


class SignatureError(TypeError):
    """This torch calls a function with arguments that our wrapper of it does not take."""


def replace(make: Callable[[Any], Any]) -> Change:
    """The target becomes ``make(stock)``. A static or class method stays one: `make` takes and gives its function."""

    def change(log: UndoLog, owner: Any, name: str) -> None:
        stock = inspect.getattr_static(owner, name)
        if isinstance(stock, (staticmethod, classmethod)):
            log.set_attribute(owner, name, type(stock)(make(stock.__func__)))
        else:
            log.set_attribute(owner, name, make(stock))

    return change


def wrap(wrapper: Callable[..., Any]) -> Change:
    """Calls of the target, a function or method, go to ``wrapper(stock, *args, **kwargs)``."""
    return replace(functools.partial(_wrapped, wrapper))


def add(value: Any) -> Change:
    """The target, which this torch need not have, becomes `value`."""
    return lambda log, owner, name: log.set_attribute(owner, name, value)


def set_items(items: Mapping[Any, Any]) -> Change:
    """The target, a table, gains these entries."""

    def change(log: UndoLog, owner: Any, name: str) -> None:
        for key, value in items.items():
            log.set_item(getattr(owner, name), key, value)

    return change


def replace_items(makers: Mapping[Any, Callable[[Any], Any]]) -> Change:
    """Each of these entries of the target, a table, becomes ``make(stock)``."""

    def change(log: UndoLog, owner: Any, name: str) -> None:
        table = getattr(owner, name)
        for key, make in makers.items():
            log.set_item(table, key, make(table[key]))

    return change


def wrap_items(wrappers: Mapping[Any, Callable[..., Any]]) -> Change:
    """Like `wrap`, for functions in the target, a table."""
    return replace_items({key: functools.partial(_wrapped, wrapper) for key, wrapper in wrappers.items()})


def append(value: Any) -> Change:
    """The target, a list, gains a last item."""

    def change(log: UndoLog, owner: Any, name: str) -> None:
        items = getattr(owner, name)
        items.append(value)
        log.on_undo(lambda: items.remove(value))

    return change


def add_kernels(kernels: Iterable[tuple[Any, str, Callable[..., Any]]]) -> Change:
    """Operators in the target, a namespace, gain kernels: (operator, dispatch key, kernel). Torch's own are kept."""
    kernels = list(kernels)

    def change(log: UndoLog, owner: Any, name: str) -> None:
        library = torch.library.Library(name, "IMPL")
        log.on_undo(library._destroy)
        for op, key, kernel in kernels:
            if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
                library.impl(op, kernel, key)

    return change


def _wrapped(wrapper: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    _check_arguments(wrapper, stock)

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return call


def _check_arguments(wrapper: Callable[..., Any], stock: Callable[..., Any]) -> None:
    if not inspect.isfunction(stock):
        return  # A builtin need not say what it takes.
    signature = inspect.signature(stock)
    parameters = signature.parameters.values()
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = {p.name: None for p in parameters if p.kind is p.KEYWORD_ONLY}
    takes_more = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    ours = inspect.signature(wrapper)
    try:
        (ours.bind_partial if takes_more else ours.bind)(stock, *positional, **named)
    except TypeError:
        raise SignatureError(f"{stock.__qualname__} takes {', '.join(signature.parameters)}") from None
