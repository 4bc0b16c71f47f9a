"""Whether two modules of one container look the same to Dynamo, and how what it knows of one carries over."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.guards import _get_closure_vars
from torch._guards import ChainedSource, Source

_LITERALS = (int, float, str, bytes, torch.dtype, torch.device, set, frozenset)
# They number and name layers, and Dynamo guards each that it reads.
_LABELS = {int}, {str}
# Guards that hold for any object that `counterparts` accepts.
_ON_STRUCTURE = {"TYPE_MATCH", "SEQUENCE_LENGTH", "HASATTR", "NOT_PRESENT_IN_GENERIC_DICT", "DICT_KEYS_MATCH"}
_ON_STRUCTURE |= {"DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"}
_ON_STRUCTURE |= {"EMPTY_NN_MODULE_HOOKS_DICT"}
_ON_VALUE = {"EQUALS_MATCH", "CONSTANT_MATCH"}


class Unlike(Exception):
    """The call must be traced."""


def require(holds: Any) -> None:
    if not holds:
        raise Unlike


class Sizes(tuple[Any, ...]):
    """Compared with no guard, and by what is known of their symbols at that time."""

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)


def described(x: Tensor) -> Any:
    require(x.layout == torch.strided and not x.is_nested)
    sizes = Sizes((*x.shape, *x.stride(), x.storage_offset()))
    return type(x), x.dtype, x.device, x.requires_grad, x.is_leaf, sizes


def counterparts(a: Any, b: Any, found: dict[int, tuple[Any, Any]]) -> dict[int, tuple[Any, Any]]:
    """Adds each mutable part of `a`, with that of `b`. Only integers and strings in attributes and dicts may differ."""
    if a is b or (id(a) in found and found[id(a)][1] is b):
        return found
    require(type(a) is type(b) and id(a) not in found)
    parts: Any = ()
    if isinstance(a, (nn.Module, Tensor)):
        require(isinstance(a, nn.Module) or described(a) == described(b))
        parts = [(vars(a), vars(b))]
    elif isinstance(a, dict):
        require(list(a) == list(b) and not getattr(a, "__dict__", None) and not getattr(b, "__dict__", None))
        parts = [(x, y) for x, y in zip(a.values(), b.values()) if {type(x), type(y)} not in _LABELS]
    elif type(a) in (list, tuple, torch.Size):
        require(len(a) == len(b))
        parts = zip(a, b)
    else:
        require(type(a) in _LITERALS and repr(a) == repr(b))
    if isinstance(a, (nn.Module, Tensor, dict, list, set)):
        found[id(a)] = a, b
    for x, y in parts:
        counterparts(x, y, found)
    return found


def value_at(output: Any, source: Source) -> Any:
    try:
        return eval(source.name, {"L": output.local_scope, "G": output.global_scope} | _get_closure_vars())
    except Exception:
        raise Unlike from None


class Move:
    """Gives the same path from `new` as a source is from `old`. One that does not start there stays as it is."""

    def __init__(self, old: Source, new: Source) -> None:
        self._old, self._new = old.name, new
        self._found: dict[Source, Source] = {}

    def __call__(self, source: Any) -> Any:
        if not isinstance(source, ChainedSource) or self._old not in source.name:
            return source
        if source.name == self._old:
            return self._new
        if source not in self._found:
            own = {one.name: getattr(source, one.name) for one in dataclasses.fields(source) if one.init}
            self._found[source] = dataclasses.replace(source, **{name: self(x) for name, x in own.items()})
        return self._found[source]


def holds_at(output: Any, guard: Any, source: Source) -> bool:
    kind = guard.create_fn_name()
    if kind in _ON_STRUCTURE:
        return True
    a, b = value_at(output, guard.originating_source), value_at(output, source)
    return a is b or (kind in _ON_VALUE and type(a) is type(b) and type(a) in (tuple, *_LITERALS) and a == b)
