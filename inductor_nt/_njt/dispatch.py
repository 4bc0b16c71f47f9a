"""Where our implementations take over from stock's.

``@overrides`` acts in ``__torch_function__``, above autograd. The override computes on ``x.values()``, so
autograd records dense ops and primitives, and never needs a formula for an NJT.

``@overrides_aten`` acts in ``__torch_dispatch__``, below autograd. It is for calls that the first kind never
sees: those made by stock's gradient formulas and by composite ops.

Either kind returns ``NotImplemented``, usually through ``decline``, to leave a call to stock.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nested._internal import ops as stock

from .._plugin import decisions
from .._plugin.patches import Patches

F = TypeVar("F", bound=Callable[..., Any])

_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
_ATEN: dict[Any, Callable[..., Any]] = {}
_INSTALLERS: list[Callable[[Patches], None]] = []

_NAMESPACES = (torch, torch.Tensor, torch.nn.functional, torch.special, torch.linalg)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def overrides(*names: str, with_func: bool = False) -> Callable[[F], F]:
    """Take over every torch function and tensor method of these names.

    With `with_func`, the override gets the function that was called as its first argument.
    """

    def register(override: F) -> F:
        for name in names:
            found = [vars(space)[name] for space in _NAMESPACES if name in vars(space)]
            found += [getattr(torch.Tensor, name)] if hasattr(torch.Tensor, name) else []
            if not found:
                raise AttributeError(f"torch has no function named {name}")
            for func in found:
                _FUNCTIONS[func] = functools.partial(override, func) if with_func else override
        return override

    return register


def overrides_aten(*aten_ops: Any) -> Callable[[F], F]:
    def register(override: F) -> F:
        _ATEN.update(dict.fromkeys(aten_ops, override))
        return override

    return register


def on_install(installer: Callable[[Patches], None]) -> Callable[[Patches], None]:
    """For a change that fits neither table."""
    _INSTALLERS.append(installer)
    return installer


def decline(op: str, why: str) -> Any:
    decisions.declined(op, why)
    return NotImplemented


def never_trace(function: Callable[..., Any]) -> None:
    """An op that breaks the graph runs eagerly. Dynamo would otherwise compile each of our frames beneath it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _or_stock(op: Any, override: Callable[..., Any]) -> Callable[..., Any]:
    stock_entry = stock.JAGGED_OPS_TABLE.get(op)

    def entry(*args: Any, **kwargs: Any) -> Any:
        result = override(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if stock_entry is None:
            raise NotImplementedError(op)
        return stock_entry(*args, **kwargs)

    return entry


def install(patches: Patches) -> None:
    stock_function = stock.jagged_torch_function

    def jagged_torch_function(func: Any, /, *args: Any, **kwargs: Any) -> Any:
        override = _FUNCTIONS.get(func)
        if override is not None and kwargs.get("out") is None:
            named = {_NUMPY_NAMES.get(key, key): value for key, value in kwargs.items() if key != "out"}
            result = override(*args, **named)
            if result is not NotImplemented:
                return result
        return stock_function(func, *args, **kwargs)

    patches.set_attribute(stock, "jagged_torch_function", jagged_torch_function)
    for op, override in _ATEN.items():
        patches.set_item(stock.JAGGED_OPS_TABLE, op, _or_stock(op, override))
    for installer in _INSTALLERS:
        installer(patches)
