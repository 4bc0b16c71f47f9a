"""Quick answers to questions about an NJT's shape, and quick views of its values.

Every eager op takes two such views. The guards and wrappers of a compiled call ask about thirty questions.
Torch 2.11 takes each through ``__torch_function__``, the dispatcher, ``__torch_dispatch__`` and a schema check.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal import ops as stock
from torch.nested._internal.nested_tensor import NestedTensor

from .._plugin.patches import Patches
from .dispatch import never_trace, on_install

aten = torch.ops.aten


def _whole_or_one(items: tuple[Any, ...], dim: Any = None) -> Any:
    if dim is None:
        return items
    return items[dim] if type(dim) is int and -len(items) <= dim < len(items) else NotImplemented


def _unchanged(getter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def get(x: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return getter(x)

    return get


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    Tensor.size: lambda x, *dim: _whole_or_one(torch.Size(x._size), *dim),
    Tensor.stride: lambda x, *dim: _whole_or_one(x._strides, *dim),
    Tensor.dim: lambda x: len(x._size),
    _getter("ndim"): lambda x: len(x._size),
    _getter("shape"): lambda x: torch.Size(x._size),
    torch._nested_get_values: _unchanged(torch._nested_get_values),  # type: ignore[attr-defined]
    **{
        _getter(name): _unchanged(_getter(name))
        for name in ("requires_grad", "dtype", "device", "is_nested", "_base", "grad_fn")
    },
}


def _view(
    values: Tensor,
    offsets: Tensor,
    dummy: Tensor,
    lengths: Tensor | None = None,
    ragged_idx: int = 1,
    min_seqlen: Tensor | None = None,
    max_seqlen: Tensor | None = None,
) -> Tensor:
    hints = {"min_seqlen": min_seqlen, "max_seqlen": max_seqlen}
    cache = {name: hint for name, hint in hints.items() if hint is not None}
    return NestedTensor(values, offsets, lengths=lengths, _ragged_idx=ragged_idx, _metadata_cache=cache)


_ATEN: dict[Any, Callable[..., Any]] = {
    aten.sym_size.default: lambda x: x._size,
    aten.sym_stride.default: lambda x: x._strides,
    aten.dim.default: lambda x: len(x._size),
    torch.ops.prim.layout.default: lambda x: torch.jagged,
    aten._nested_get_values.default: lambda x: x._values.detach(),
    aten._nested_view_from_jagged.default: _view,
}


@on_install
def _answer_at_once(patches: Patches) -> None:
    stock_function = vars(NestedTensor)["__torch_function__"].__func__

    def __torch_function__(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        answer = _FUNCTIONS.get(func)
        # While tracing, the values are of another type, and stock's route keeps the sizes tracked.
        if answer is not None and not kwargs and type(getattr(args[0], "_values", None)) is Tensor:
            result = answer(*args)
            if result is not NotImplemented:
                return result
        return stock_function(cls, func, types, args, kwargs)

    never_trace(__torch_function__)
    patches.set_attribute(NestedTensor, "__torch_function__", classmethod(__torch_function__))
    for op, answer in _ATEN.items():
        patches.set_item(stock.JAGGED_OPS_TABLE, op, answer)
