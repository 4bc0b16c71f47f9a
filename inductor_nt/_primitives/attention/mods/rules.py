"""What each ATen op means for one element. An op that is not here goes through torch's decomposition of it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .operations import OPERATIONS, reciprocal, sign
from .terms import Term, constant, where

Index = tuple[Term, ...]
ZERO = constant(0, torch.int32)


class CannotFuse(NotImplementedError):
    """Its message names the op."""


def _remainder(a: Term, b: Term) -> Term:
    rest = a.apply("fmod", b)
    return where(rest.apply("ne", 0) & (rest < 0).apply("xor", b < 0), rest + b, rest)


def _floor_divide(a: Term, b: Term) -> Term:
    if a.dtype.is_floating_point:
        return ((a - _remainder(a, b)) / b).apply("round")
    return a / b - _remainder(a, b).apply("ne", a.apply("fmod", b)).to(a.dtype)


def _divide(a: Term, b: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    return a / b if rounding_mode is None else _rounded("trunc", a / b)


def _rounded(op: str, x: Term, decimals: int = 0) -> Term:
    if decimals:
        raise CannotFuse("round with decimals")
    return x.apply(op) if x.dtype.is_floating_point else x


def _power(a: Term, b: Term) -> Term:
    if b.op == "constant" and b.value in range(9):
        return functools.reduce(operator.mul, [a] * int(b.value), a.like(1))
    if a.dtype.is_floating_point:
        return a.apply("pow", b)
    result = a.like(1)  # By squaring. With more than 6 bits in the exponent, any base but 0 and 1 overflows.
    for bit in range(6):
        result, a = where((b & (1 << bit)).apply("ne", 0), result * a, result), a * a
    return result


def _clamp(x: Term, min: Term | None = None, max: Term | None = None) -> Term:
    """A float at either bound gets the whole gradient, which "maximum" would share."""
    is_float = x.dtype.is_floating_point
    if min is not None:
        x = where(x < min, min, x) if is_float else x.apply("maximum", min)
    if max is not None:
        x = where(x > max, max, x) if is_float else x.apply("minimum", max)
    return x


def _by_name(op: str) -> Callable[..., Term]:
    return lambda x, *others: x.apply(op, *others)


def _or_on_bool(usual: Callable[..., Term], on_bool: str) -> Callable[..., Term]:
    return lambda a, b, **named: a.apply(on_bool, b) if a.dtype == torch.bool else usual(a, b, **named)


# Each takes its operands in the dtype that torch computes in.
POINTWISE: dict[str, Callable[..., Term]] = {
    **{op: _by_name(op) for op in OPERATIONS},
    **{op: functools.partial(_rounded, op) for op in ("floor", "ceil", "trunc", "round")},
    **{f"{kind}_{op}": _by_name(op) for kind in ("bitwise", "logical") for op in ("and", "or", "xor")},
    **dict.fromkeys(("bitwise_not", "logical_not"), operator.invert),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _by_name("shift_left")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _by_name("shift_right")),
    "add": _or_on_bool(lambda a, b, alpha=1: a + b * alpha, "or"),
    "mul": _or_on_bool(operator.mul, "and"),
    "maximum": _or_on_bool(_by_name("maximum"), "or"),
    "minimum": _or_on_bool(_by_name("minimum"), "and"),
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "pow": _power,
    "gt": operator.gt,
    "ge": lambda a, b: b.apply("le", a),
    "where": where,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "reciprocal": reciprocal,
    "rsqrt": lambda x: reciprocal(x.apply("sqrt")),
    "sign": sign,
    "isnan": lambda x: x.apply("ne", x),
    "relu": lambda x: where(x.apply("le", 0), x.like(0), x),
    "silu": lambda x: x * x.apply("sigmoid"),
}
# Their operands keep a common dtype of their own.
COMPARING = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "isnan"})


def wrapped(term: Term, dtype: torch.dtype) -> Term:
    """A term is at least 32 bits wide, but arithmetic in a narrower integer wraps."""
    if dtype.is_floating_point or dtype == torch.bool or dtype.itemsize == term.dtype.itemsize:
        return term
    limits = torch.iinfo(dtype)
    return ((term - limits.min) & (limits.max - limits.min)) + limits.min


# Views. Each takes the viewed tensor's shape and the op's arguments, and gives the view's shape and a function
# from an index of the view to one of the tensor.
View = tuple[Sequence[Any], Callable[[Index], Sequence[Term]]]


def size_term(size: Any) -> Term:
    return Term("size", torch.int64, value=size)


def is_one(size: Any) -> bool:
    """Asking would specialise a size that depends on the data, and no other symbolic size is 1."""
    return isinstance(size, int) and size == 1


def broadcast_index(shape: Sequence[Any], index: Index) -> Index:
    return tuple(ZERO if is_one(size) else i for size, i in zip(shape, index[len(index) - len(shape) :]))


def _expand(shape: Sequence[Any], size: Sequence[Any], implicit: bool = False) -> View:
    padded = [1] * (len(size) - len(shape)) + list(shape)
    sizes = [old if isinstance(new, int) and new == -1 else new for old, new in zip(padded, size)]
    return sizes, lambda index: broadcast_index(shape, index)


def _reshape(shape: Sequence[Any], size: Sequence[Any]) -> View:
    """Only dims of size 1 may come and go."""
    old, new = ([dim for dim, extent in enumerate(x) if not is_one(extent)] for x in (shape, size))
    if len(old) + 1 == len(new):  # A size of -1 stands for 1.
        new = [dim for dim in new if str(size[dim]) != "-1"]
    if len(old) != len(new) or any(str(size[b]) not in ("-1", str(shape[a])) for a, b in zip(old, new)):
        raise CannotFuse("a reshape that merges or splits dims")
    source = dict(zip(old, new))
    sizes = [shape[old[new.index(dim)]] if dim in new else 1 for dim in range(len(size))]
    return sizes, lambda index: [index[source[dim]] if dim in source else ZERO for dim in range(len(shape))]


def _unsqueeze(shape: Sequence[Any], dim: int) -> View:
    dim %= len(shape) + 1
    return _reshape(shape, [*shape[:dim], 1, *shape[dim:]])


def _squeeze(shape: Sequence[Any], dims: int | Sequence[int] | None = None) -> View:
    chosen = range(len(shape)) if dims is None else [dims] if isinstance(dims, int) else dims
    gone = {dim % max(len(shape), 1) for dim in chosen}
    return _reshape(shape, [size for dim, size in enumerate(shape) if not (dim in gone and is_one(size))])


def _permute(shape: Sequence[Any], dims: Sequence[int]) -> View:
    order = [dim % len(shape) for dim in dims]
    return [shape[dim] for dim in order], lambda index: [index[order.index(dim)] for dim in range(len(shape))]


def _select(shape: Sequence[Any], dim: int, at: Any) -> View:
    dim %= len(shape)
    given = constant(at, torch.int64) if isinstance(at, int) else size_term(at)
    chosen = Term("within", torch.int64, given, size_term(shape[dim]))
    return [*shape[:dim], *shape[dim + 1 :]], lambda index: [*index[:dim], chosen, *index[dim:]]


def _slice(shape: Sequence[Any], dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> View:
    dim %= len(shape)
    if all(isinstance(x, int | None) for x in (shape[dim], start, end, step)):
        kept = range(shape[dim])[start:end:step]
        start, size = kept.start, len(kept)
    elif start in (None, 0) and step == 1 and (end is None or end >= 0):
        start, size = 0, shape[dim] if end is None else torch.sym_min(end, shape[dim])
    else:
        raise CannotFuse("a slice with a symbolic start")
    sizes = [*shape[:dim], size, *shape[dim + 1 :]]
    return sizes, lambda index: [*index[:dim], index[dim] * step + start, *index[dim + 1 :]]


VIEWS: dict[str, Callable[..., View]] = {
    "expand": _expand,
    **dict.fromkeys(("view", "reshape", "_unsafe_view"), _reshape),
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "permute": _permute,
    "select": _select,
    "slice": _slice,
}
