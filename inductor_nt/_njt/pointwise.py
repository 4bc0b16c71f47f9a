"""Pointwise ops whose operands differ along the batch or the ragged dim."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal import ops as stock
from torch.nested._internal.nested_tensor import NestedTensor

from .._plugin.patches import Patches
from .dispatch import on_install, overrides
from .jagged import Jagged, is_njt
from .operands import conform, is_per_row, same_rows

_WITH_IN_PLACE = """add sub subtract mul multiply div divide true_divide remainder fmod pow
    float_power atan2 hypot copysign xlogy eq ne lt le gt ge logical_and logical_or logical_xor bitwise_and
    bitwise_or bitwise_xor""".split()  # noqa: SIM905
_OTHERS = """maximum minimum fmax fmin logaddexp clamp_min clamp_max floor_divide rsub __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__
    __truediv__ __rtruediv__ __floordiv__ __rfloordiv__ __mod__ __rmod__ __pow__ __rpow__ __and__ __or__ __xor__
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__""".split()  # noqa: SIM905
# Stock has no gradient for these, or only takes some mixes of NJTs, dense tensors and numbers.
_TERNARY = ["addcmul", "addcdiv", "lerp", "masked_fill", "clamp", "clip"]
_STOCK_LACKS = ("rsub", "__rsub__", "floor_divide", "__floordiv__", "__rfloordiv__")
_SAFE_AT_ZERO = re.compile("^_*r?(add|sub|mul|where|masked_fill)(?!c)")
_POLE_AT_ZERO = re.compile("div|mod|remainder|pow|xlog")


def _stock_lines_up(operands: list[Any], like: Any) -> bool:
    return all(
        operand is like or (operand.dim() == like.dim() and same_rows(operand, like))
        if is_njt(operand)
        else not isinstance(operand, Tensor) or is_per_row(operand, like)
        for operand in operands
    )


def _first_njt(operands: list[Any]) -> Any:
    return next(operand for operand in operands if is_njt(operand))


def _too_many_dims(operands: list[Any], like: Tensor) -> bool:
    return any(isinstance(operand, Tensor) and operand.dim() > like.dim() for operand in operands)


def _needs_ones(func: Callable[..., Tensor], operand: Any, like: Any) -> bool:
    """Broadcasts and ragged ops leave zeros in unused rows. Dividing by those raises for integers. For floats
    it gives NaN, which would reach this op's gradient and that of the next layer's weights."""
    if not _POLE_AT_ZERO.search(func.__name__):
        return False
    has_rows = is_njt(operand) or (isinstance(operand, Tensor) and not is_per_row(operand, like))
    return has_rows and (torch.is_grad_enabled() or not operand.is_floating_point())


def _stock_takes(func: Callable[..., Tensor], others: list[Any], like: Any) -> bool:
    """Whether stock can apply `func` with these operands, which may be divisors."""
    return _stock_lines_up(others, like) and not any(
        _needs_ones(func, other, like) and not other.is_floating_point() for other in others
    )


def _values_of(func: Callable[..., Tensor], operand: Any, like: Any, x: Jagged) -> Any:
    values = conform(operand, like, x)
    if _needs_ones(func, operand, like):
        return x._replace(values=values.expand(x.total, *values.shape[1:])).filled(1)
    return values


def on_values(func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    like = _first_njt([*args, *kwargs.values()])
    x = Jagged.of(like)
    # An unused row may hold NaN, which most ops would send back with the gradient.
    if x.values.requires_grad and not (_SAFE_AT_ZERO.search(func.__name__) or _needs_ones(func, like, like)):
        x = x._replace(values=x.filled())
    named = {name: _values_of(func, value, like, x) for name, value in kwargs.items()}
    return x.wrap(func(*(_values_of(func, arg, like, x) for arg in args), **named))


@overrides(*_WITH_IN_PLACE, *_OTHERS, with_func=True)
def _binary(func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    operands = [*args, *kwargs.values()]
    like = _first_njt(operands)
    left, *others = operands[::-1] if func.__name__ == "__rmod__" else operands
    suits_stock = func.__name__ not in _STOCK_LACKS and _stock_lines_up([left], like)
    if (suits_stock and _stock_takes(func, others, like)) or _too_many_dims(operands, like):
        return NotImplemented
    return on_values(func, *args, **kwargs)


@overrides(*_TERNARY, "where", "isclose", with_func=True)
def _ternary(func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if (
        sum(isinstance(operand, Tensor) for operand in [*args, *kwargs.values()]) == 1
        and func is not torch.where
    ):
        return NotImplemented
    return on_values(func, *args, **kwargs) if len(args) + len(kwargs) > 1 else NotImplemented


def _as_njt(func: Callable[..., Tensor], operand: Any, like: Any, x: Jagged) -> Any:
    if _stock_takes(func, [operand], like):
        return operand
    values = _values_of(func, operand, like, x)
    return x.wrap(values.expand(x.total, *values.shape[1:]))


@overrides(*(name + "_" for name in _WITH_IN_PLACE), "__iand__", "__ior__", "__ixor__", with_func=True)
def _in_place(func: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not is_njt(input) or _stock_takes(func, [*args, *kwargs.values()], input):
        return NotImplemented
    x = Jagged.of(input)
    operands = [_as_njt(func, arg, input, x) for arg in args]
    named = {name: _as_njt(func, value, input, x) for name, value in kwargs.items()}
    with torch._C.DisableTorchFunctionSubclass():
        return func(input, *operands, **named)


@overrides("floor_divide_", "__ifloordiv__")
def _floor_divide_(input: Tensor, other: Any) -> Tensor:
    return input.div_(other, rounding_mode="floor") if is_njt(input) else NotImplemented


@overrides("expand_as")
def expand_as(input: Tensor, other: Any) -> Tensor:
    if is_njt(input):
        return NotImplemented
    x = Jagged.of(other)
    return x.wrap(conform(input, other, x).expand(x.values.shape))


@on_install
def _broadcast_without_padding(patches: Patches) -> None:
    """The same for binary ops that are not listed above, or that a composite op calls."""
    stock_binary = stock.jagged_binary_pointwise

    def binary(func: Callable[..., Tensor], a: Any, b: Any, *args: Any, **kwargs: Any) -> Tensor:
        like, other = (a, b) if is_njt(a) else (b, a)
        if is_njt(like) and not is_njt(other) and not _too_many_dims([other], like):
            # Asked first, because taking the NJT apart costs a view on every op with a scalar.
            other = other if _stock_lines_up([other], like) else _as_njt(func, other, like, Jagged.of(like))
            a, b = (like, other) if like is a else (other, like)
        if (
            is_njt(a)
            and is_njt(b)
            and a._ragged_idx == b._ragged_idx > 1
            and a.dim() == b.dim()
            and same_rows(a, b)
        ):
            # Stock wants the dims before the ragged one equal, where they need only broadcast.
            return NestedTensor(func(a._values, b._values, *args, **kwargs), **stock.extract_kwargs(a))
        return stock_binary(func, a, b, *args, **kwargs)

    patches.set_attribute(stock, "jagged_binary_pointwise", binary)
