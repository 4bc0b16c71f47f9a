"""Changes to PyTorch's tables that can be taken back."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

_MISSING_NAME = (ImportError, AttributeError, KeyError)
_warned: set[str] = set()


def _warn_once(feature: str, error: Exception) -> None:
    if feature not in _warned:
        _warned.add(feature)
        warnings.warn(
            f"inductor_nt: {feature} stays on stock PyTorch, because torch {torch.__version__} "
            f"lacks a name that it needs ({error!r})",
            stacklevel=3,
        )


def import_feature(module: str) -> ModuleType | None:
    """One of our modules, or None and a warning if this torch lacks a name that it imports."""
    try:
        return importlib.import_module(module)
    except _MISSING_NAME as error:
        _warn_once(module, error)
        return None


class Patches:
    """An undo log. Every change to PyTorch goes through one, so that ``disable()`` restores everything."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def set_item(self, table: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        if key in table:
            old = table[key]
            self.on_undo(lambda: table.__setitem__(key, old))
        else:
            self.on_undo(lambda: table.pop(key, None))
        table[key] = value

    def remove_item(self, table: MutableMapping[Any, Any], key: Any) -> None:
        if key in table:
            old = table.pop(key)
            self.on_undo(lambda: table.__setitem__(key, old))

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        """Replace an attribute that `owner` itself defines."""
        old = vars(owner)[name]
        self.on_undo(lambda: setattr(owner, name, old))
        setattr(owner, name, value)

    def add_attribute(self, owner: Any, name: str, value: Any) -> None:
        """Add an attribute, or replace it if this torch has one."""
        if name in vars(owner):
            return self.set_attribute(owner, name, value)
        self.on_undo(lambda: delattr(owner, name))
        setattr(owner, name, value)

    def wrap_method(self, owner: type, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls go to `wrapper`, with the stock method as its first argument."""
        stock = getattr(owner, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        self.add_attribute(owner, name, method)  # It may be inherited from a class that others share.

    def append(self, items: list[Any], value: Any) -> None:
        self.on_undo(lambda: items.remove(value))
        items.append(value)

    def undo(self, keep: int = 0) -> None:
        while len(self._undo) > keep:
            self._undo.pop()()

    @contextmanager
    def feature(self, name: str) -> Iterator[None]:
        """Install one feature whole or not at all: a torch that lacks a name it needs stays stock there."""
        before = len(self._undo)
        try:
            yield
        except _MISSING_NAME as error:
            self.undo(keep=before)
            _warn_once(name, error)
