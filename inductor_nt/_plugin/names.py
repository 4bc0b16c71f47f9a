"""Look up PyTorch's private names, which any release may rename."""

from __future__ import annotations

import dis
import importlib
import inspect
import sys
from typing import Any


def resolve(name: str) -> Any:
    """The module, or the attribute of one, with this dotted name."""
    if name in sys.modules:
        return importlib.import_module(name)
    parent, _, last = name.rpartition(".")
    owner = resolve(parent) if parent else None
    if hasattr(owner, last):
        return getattr(owner, last)
    if owner is None or hasattr(owner, "__path__"):
        return importlib.import_module(name)
    raise AttributeError(name)


def probe(names: str) -> None:
    """Raise unless all exist. They are given as ``"torch.fx.Node: meta users"``, and may be those of instances."""
    path, _, members = names.partition(":")
    owner = resolve(path)
    for member in members.split():
        if not hasattr(owner, member) and not (isinstance(owner, type) and _instances_have(owner, member)):
            raise AttributeError(f"{path}.{member}")


def _instances_have(owner: type, name: str) -> bool:
    return any(
        name in inspect.get_annotations(base) or any(_assigns(method, name) for method in vars(base).values())
        for base in owner.__mro__
    )


def _assigns(method: Any, name: str) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None) if inspect.isfunction(method) else None
    if code is None or name not in code.co_names:
        return False
    return bytes([dis.opmap["STORE_ATTR"], code.co_names.index(name) % 256]) in code.co_code
