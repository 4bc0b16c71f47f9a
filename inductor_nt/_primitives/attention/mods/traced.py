"""A tensor that holds no data, only the term for each of its elements. Ops on it build further terms."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import rules
from .rules import CannotFuse, Index
from .terms import Term, compute_dtype, constant

# A sum over a captured vector is written out term by term.
_MOST_SUMMED = 256
_COPIES = {"_to_copy", "convert_element_type", "clone", "alias", "lift_fresh", "view_of"}
_FILLS = {"zeros_like": 0, "new_zeros": 0, "ones_like": 1, "new_ones": 1, "full_like": None, "new_full": None}
_FOLDS = {"sum": operator.add, "prod": operator.mul, "any": operator.or_, "all": operator.and_}


class Traced(Tensor):
    at: Callable[[Index], Term]
    sizes: Sequence[Any]
    extent: Callable[[int], Term]

    @staticmethod
    def __new__(cls, sizes: Sequence[Any], dtype: torch.dtype, at: Callable[[Index], Term]) -> Traced:
        strides = [0] * len(sizes)
        x: Any = Tensor._make_wrapper_subclass(cls, sizes, strides, dtype=dtype, device=torch.device("cpu"))
        x.at, x.sizes = functools.cache(at), sizes
        x.extent = functools.cache(lambda dim: rules.size_term(sizes[dim]))
        return x

    @staticmethod
    def of(term: Term, dtype: torch.dtype | None = None, sizes: Sequence[Any] = ()) -> Traced:
        return Traced(sizes, dtype or term.dtype, lambda index: term)

    @staticmethod
    def stored(source: Any, sizes: Sequence[Any], dtype: torch.dtype) -> Traced:
        """The elements of a captured tensor."""
        if dtype.is_complex:
            raise CannotFuse("a complex tensor")
        return Traced(sizes, dtype, lambda index: Term("load", compute_dtype(dtype), *index, value=source))

    def checked(self, dim: int, index: Term) -> Term:
        return Term("within", index.dtype, index, self.extent(dim))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({tuple(self.sizes)}, {self.dtype})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return apply(func, args, kwargs or {})


def apply(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__ if func.namespace in ("aten", "prims") else ""
    if name in rules.POINTWISE and "out" not in kwargs:
        return _pointwise(name, func, args, kwargs)
    if name in rules.VIEWS and func.namespace == "aten" and func._overloadname != "dtype":
        x, at = args[0], args[0].at
        sizes, source = rules.VIEWS[name](x.sizes, *args[1:], **kwargs)
        return Traced(sizes, x.dtype, lambda index: at(tuple(source(index))))
    if name in _COPIES:
        return _cast(args[0], args[1] if len(args) > 1 else kwargs.get("dtype") or args[0].dtype)
    if name in _FILLS:
        fill, sizes = _FILLS[name], args[1] if name.startswith("new") else args[0].sizes
        return full(sizes, args[-1] if fill is None else fill, kwargs.get("dtype") or args[0].dtype)
    if name == "index":
        return _index(*args)
    if name in _FOLDS:
        return _fold(name, func, *args, **kwargs)
    if name == "dot":
        return (args[0] * args[1]).sum(dtype=args[0].dtype)
    if name.endswith("_") and func._schema.is_mutable and args[0].dim() == 0:
        functional = name.replace("__i", "__") if name.startswith("__i") else name[:-1]
        result = args[1] if name == "copy_" else getattr(torch.ops.aten, functional)(*args, **kwargs)
        if isinstance(args[0], Traced):
            args[0].at = _cast(_as_traced(result, args[0].dtype), args[0].dtype).at
            return args[0]
    return _decomposed(func, args, kwargs)


def _decomposed(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    from torch._decomp import decomposition_table

    if func is torch.ops.aten._local_scalar_dense.default:
        raise CannotFuse("a tensor as a Python number or condition; write torch.where, & and | instead")
    if torch.Tag.nondeterministic_seeded not in func.tags and not func._schema.is_mutable:
        result = func.decompose(*args, **kwargs)
        if result is NotImplemented and func in decomposition_table:
            result = decomposition_table[func](*args, **kwargs)
        if result is not NotImplemented:
            return result
    raise CannotFuse(str(func.overloadpacket))


def full(sizes: Sequence[Any], fill: Any, dtype: torch.dtype) -> Traced:
    return Traced.of(_as_traced(fill, dtype).at(()).to(compute_dtype(dtype)), dtype, sizes)


def _as_traced(x: Any, dtype: torch.dtype) -> Traced:
    """Captured tensors are `Traced` by now, so any other is a number that torch has wrapped."""
    if isinstance(x, Traced):
        return x
    x = x.item() if isinstance(x, Tensor) else x
    if isinstance(x, torch.SymInt):
        return Traced.of(rules.size_term(x))
    if not isinstance(x, int | float):
        raise CannotFuse(f"a number of type {type(x).__name__}")
    return Traced.of(constant(x, compute_dtype(dtype)), dtype)


def _cast(x: Traced, dtype: torch.dtype) -> Traced:
    at = x.at
    if dtype == x.dtype:
        return Traced(x.sizes, dtype, at)
    return Traced(x.sizes, dtype, lambda index: rules.wrapped(at(index).to(compute_dtype(dtype)), dtype))


def _sample(x: Any) -> Any:
    """Something real that promotes dtypes as `x` does."""
    if isinstance(x, Traced):
        return torch.ones((1,) * x.dim(), dtype=x.dtype, device="cpu")
    return 1 if isinstance(x, torch.SymInt) else x


def _pointwise(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Traced:
    samples = [_sample(x) for x in args]
    result = dtype = func(*samples, **kwargs).dtype
    if name in rules.COMPARING:
        dtype = torch.result_type(samples[0], samples[-1])
        dtype = torch.int32 if dtype == torch.bool else dtype  # Back ends differ in whether true is 1 or -1.
    dtypes = [torch.bool if name == "where" else dtype] + [dtype] * (len(args) - 1)
    operands = [x if x is None else _as_traced(x, kind) for x, kind in zip(args, dtypes)]
    # Taken now, because an op in place gives its tensor a new `at`.
    reads = [None if x is None else (x.at, x.sizes) for x in operands]

    def at(index: Index) -> Term:
        terms = [
            read and read[0](rules.broadcast_index(read[1], index)).to(compute_dtype(kind))
            for read, kind in zip(reads, dtypes)
        ]
        return rules.wrapped(rules.POINTWISE[name](*terms, **kwargs), result)

    return Traced(_broadcast([x.sizes for x in operands if x is not None]), result, at)


def _broadcast(shapes: Sequence[Sequence[Any]]) -> list[Any]:
    sizes = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [extent for extent in extents if not rules.is_one(extent)] or [1]
        for other in others:
            torch._check(first == other, lambda: f"inductor_nt: shapes {shapes} in a mod do not broadcast")
        sizes.append(first)
    return sizes[::-1]


def _index(x: Traced, indices: Sequence[Any]) -> Traced:
    chosen = {dim: _as_traced(i, torch.int64) for dim, i in enumerate(indices) if i is not None}
    if any(i.dtype not in (torch.int32, torch.int64) for i in chosen.values()):
        raise CannotFuse("an index that is not int32 or int64")
    at, rank, reads = x.at, x.dim(), {dim: (i.at, i.sizes) for dim, i in chosen.items()}
    gathered = _broadcast([i.sizes for i in chosen.values()])
    # As in NumPy, the indices' dims go first unless the indexed dims are neighbours.
    first = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    last = first + len(gathered)

    def element(index: Index) -> Term:
        rest = iter((*index[:first], *index[last:]))
        found = {dim: i(rules.broadcast_index(sizes, index[first:last])) for dim, (i, sizes) in reads.items()}
        return at(tuple([x.checked(dim, found[dim]) if dim in found else next(rest) for dim in range(rank)]))

    kept = [size for dim, size in enumerate(x.sizes) if dim not in chosen]
    return Traced([*kept[:first], *gathered, *kept[first:]], x.dtype, element)


def _fold(name: str, func: Any, x: Traced, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Traced:
    dtype = getattr(torch, name)(_sample(x), **kwargs).dtype
    listed = [dim] if isinstance(dim, int) else dim or range(x.dim())
    dims = sorted(each % x.dim() for each in listed) if x.dim() else []
    extents = [int(x.sizes[each]) for each in dims]
    if not 0 < math.prod(extents) <= _MOST_SUMMED:
        raise CannotFuse(f"{func.overloadpacket} over {math.prod(extents)} elements")
    at, rank = _cast(x, dtype).at, x.dim()

    def element(index: Index) -> Term:
        kept = dict(zip((each for each in range(rank) if keepdim or each not in dims), index))
        places = itertools.product(*([constant(i, torch.int32) for i in range(n)] for n in extents))
        indices = (kept | dict(zip(dims, place)) for place in places)
        return functools.reduce(_FOLDS[name], (at(tuple(map(i.__getitem__, range(rank)))) for i in indices))

    sizes = [1 if each in dims else size for each, size in enumerate(x.sizes) if keepdim or each not in dims]
    return Traced(sizes, dtype, element)
