"""Works out the shape of an op's result once, however many layers repeat the op.

With symbolic sizes that is most of the time that tracing takes, and torch's own cache spends as long on its keys.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_active = threading.local()
_UNSAFE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_LITERALS = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Result(NamedTuple):
    sizes: Sequence[Any]
    strides: Sequence[Any]
    offset: Any
    extent: Any  # Of its memory, in elements.
    dtype: torch.dtype
    device: torch.device
    base: int | None  # The operand whose memory it shares.
    is_base: bool


class _Unusual(Exception):
    pass


@contextmanager
def remembering() -> Iterator[None]:
    outer = getattr(_active, "results", None)
    _active.results = {} if outer is None else outer
    try:
        yield
    finally:
        _active.results = outer


def remembered(
    mode: Any, run: Callable[[], Any], func: Any, args: Any, kwargs: Any, context: Any = None
) -> Any:
    """``run()``, which gives the op's fake result. Any guards that it adds, it has added the first time."""
    results = getattr(_active, "results", None)
    if results is None or mode.shape_env is None or not _is_plain(func):
        return run()
    tensors: list[FakeTensor] = []
    try:
        key = mode.shape_env, func, context, torch.get_default_dtype(), _key((args, *kwargs.items()), tensors)
    except _Unusual:
        return run()
    if found := results.get(key):
        kind, parts = found
        made = [_made(mode, part, tensors) for part in parts]
        return made[0] if kind is FakeTensor else kind(made)
    was_enabled, mode.cache_enabled = mode.cache_enabled, False  # To fill it takes as long again.
    try:
        result = run()
    finally:
        mode.cache_enabled = was_enabled
    parts = result if type(result) in (tuple, list) else [result]
    if all(_is_usual(x) and not free_unbacked_symbols(x) for x in parts):
        described = [_described(x, tensors) for x in parts]
        if all(one.base is None or tensors[one.base].dtype == one.dtype for one in described):
            results[key] = type(result), described
    return result


@functools.cache
def _is_plain(func: Any) -> bool:
    is_aten = isinstance(func, torch._ops.OpOverload) and func.namespace in ("aten", "prims")
    return is_aten and not func._schema.is_mutable and _UNSAFE.isdisjoint(func.tags)


def _is_usual(x: Any) -> bool:
    is_strided = type(x) is FakeTensor and x.layout == torch.strided and not x.is_nested
    return is_strided and x.constant is None and not (x.is_conj() or x.is_neg() or x._is_zerotensor())


def _key(x: Any, tensors: list[FakeTensor]) -> Any:
    if type(x) in _LITERALS:
        return type(x), x
    if isinstance(x, (list, tuple)):
        return tuple([_key(item, tensors) for item in x])
    if type(x) is torch.SymInt:
        return x.node._expr if hasattr(x.node, "_expr") else _refuse()
    if not _is_usual(x):
        _refuse()
    tensors.append(x)
    return x.dtype, x.fake_device, _key((x.shape, x.stride(), x.storage_offset()), tensors)


def _refuse() -> None:
    raise _Unusual


def _described(x: FakeTensor, operands: list[FakeTensor]) -> _Result:
    memory = x.untyped_storage()._cdata
    shared = [number for number, own in enumerate(operands) if own.untyped_storage()._cdata == memory]
    base = shared[0] if shared else None
    extent = x.untyped_storage().size() // x.element_size()
    is_base = base is not None and x is operands[base]
    return _Result(x.shape, x.stride(), x.storage_offset(), extent, x.dtype, x.fake_device, base, is_base)


def _made(mode: Any, result: _Result, operands: list[FakeTensor]) -> FakeTensor:
    if result.is_base:
        return operands[result.base]  # type: ignore[index]
    # Unlike empty_strided and set_, these two work out nothing about the sizes.
    with in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards():
        if result.base is None:
            memory = torch.empty([result.extent], dtype=result.dtype, device="meta")
        else:
            memory = operands[result.base]
        meta = memory.as_strided(result.sizes, result.strides, result.offset)
    return FakeTensor(mode, meta, result.device)
