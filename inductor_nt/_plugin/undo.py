"""Changes to PyTorch that can be taken back."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import Any


class UndoLog:
    """Every patch is made through one, so that ``disable()`` restores everything."""

    def __init__(self) -> None:
        self._actions: list[Callable[[], object]] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._actions.append(action)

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
        if name in vars(owner):
            old = vars(owner)[name]
            self.on_undo(lambda: setattr(owner, name, old))
        else:  # New, or inherited from a class that others share.
            self.on_undo(lambda: delattr(owner, name))
        setattr(owner, name, value)

    def undo(self) -> None:
        while self._actions:
            self._actions.pop()()
