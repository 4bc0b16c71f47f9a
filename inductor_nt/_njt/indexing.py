"""Picking, slicing, joining and reordering along any dim but the batch dim."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _primitives, ops
from .._layout.sequences import offsets_of, read_size
from .conversions import pack
from .derived import name_offsets
from .dispatch import decline, overrides
from .jagged import Jagged, hint, is_njt, wrap_dim, wrap_dims
from .operands import conform

_INTEGERS = (int, torch.SymInt)


def _is_integer(index: object) -> bool:
    return isinstance(index, _INTEGERS) and not isinstance(index, bool)


def _is_whole(index: object) -> bool:
    return isinstance(index, slice) and index.start is None and index.stop is None and index.step is None


def _is_basic(index: object) -> bool:
    if isinstance(index, slice):
        return all(bound is None or _is_integer(bound) for bound in (index.start, index.stop, index.step))
    return index is None or index is Ellipsis or _is_integer(index)


@overrides("__getitem__")
def getitem(input: Tensor, index: Any) -> Tensor:
    parts = list(index) if isinstance(index, tuple) else [index]
    spare = input.dim() - sum(part is not None and part is not Ellipsis for part in parts)
    if not is_njt(input) or not all(map(_is_basic, parts)) or spare < 0 or parts.count(Ellipsis) > 1:
        return NotImplemented
    at = parts.index(Ellipsis) if Ellipsis in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * spare
    if not _is_whole(parts[0]):
        return NotImplemented
    x = Jagged.of(input)
    at = [i for i, part in enumerate(parts) if part is not None][x.ragged_dim]
    ragged = parts[at]
    if isinstance(ragged, slice) and ragged.step not in (None, 1):
        return decline("slice", "a step along the ragged dim is not supported")
    x = x._replace(
        values=x.values[(slice(None), *parts[1:at], *parts[at + 1 :])],
        ragged_dim=sum(not _is_integer(part) for part in parts[:at]),
    )
    if _is_integer(ragged):
        return _pick(x, ragged)
    if not _is_whole(ragged):
        x = _slice(input, x, ragged.start, ragged.stop)
    return x.wrap(x.values)


def _shifted(x: Jagged, by: Tensor) -> Tensor:
    return torch.cat([x.offsets[:-1] + by, x.offsets[-1:].long()])


def _pick(x: Jagged, position: int) -> Tensor:
    sizes = x.sizes()
    at = sizes + position if position < 0 else torch.full_like(sizes, position)
    found = (at >= 0) & (at < sizes)
    torch._assert_async(
        found.all(), "inductor_nt: an index into the ragged dim is out of range for a sequence"
    )
    return ops.to_padded(x.values, _shifted(x, at * found), 1, lengths=found.long())[:, 0]


def _slice(input: Tensor, x: Jagged, start: int | None, stop: int | None) -> Jagged:
    """A packed copy, which all of stock's ops accept. A view would have holes."""

    def span(size: Any, low: Callable[..., Any], high: Callable[..., Any]) -> tuple[Any, Any]:
        def place(bound: int) -> Any:
            return high(size + bound, 0) if bound < 0 else low(size, bound)

        first = place(start or 0)
        return first, high((size if stop is None else place(stop)) - first, 0)

    def sliced(length: Tensor | None) -> Tensor | None:
        # Only in x[:, -a:b] can a longer sequence give a shorter slice.
        if length is None or ((start or 0) < 0 and stop is not None and stop >= 0):
            return None
        return hint(span(length.shape[0], torch.sym_min, torch.sym_max)[1])

    first, sizes = span(x.sizes(), torch.clamp_max, torch.clamp_min)
    packed = pack(x, _shifted(x, first), sizes, input, *_effect_on_length(start or 0, stop))
    return packed._replace(min_hint=sliced(x.min_hint), max_hint=sliced(x.max_hint))


def _effect_on_length(start: int, stop: int | None) -> tuple[Any, ...]:
    """The same for slices that give the same lengths, such as x[:, 1:] and x[:, :-1]."""
    if start >= 0 and (stop is None or stop < 0):
        return "drop", start - (stop or 0)
    return ("span", 0, -start) if stop is None else ("span", start, stop)


def _along(input: Tensor, dim: int, index: Any) -> Tensor:
    return getitem(input, (*[slice(None)] * wrap_dim(input, dim), index))


@overrides("select")
def select(input: Tensor, dim: int, index: int) -> Tensor:
    return _along(input, dim, index)


@overrides("cat", "concat", "concatenate")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    like = next(tensor for tensor in tensors if is_njt(tensor))
    if (dim := wrap_dim(like, dim)) == 0:
        return decline("cat", "joining along the batch dim is not supported")
    x = Jagged.of(like)
    if dim == x.ragged_dim:
        return _join(tensors, like)
    parts = [conform(tensor, like, x) for tensor in tensors]
    dim = x.values_dim(dim)
    shape = [-1 if d == dim else size for d, size in enumerate(x.values.shape)]
    return x.wrap(torch.cat([part[(None,) * (len(shape) - part.dim())].expand(shape) for part in parts], dim))


def _as_jagged(tensor: Any, like: Any) -> Jagged:
    """A dense operand of ``cat`` is a batch of sequences of one length."""
    ragged = like._ragged_idx
    fits = tensor.dim() == like.dim() and (not is_njt(tensor) or tensor._ragged_idx == ragged)
    if not fits or any(tensor.shape[d] != like.shape[d] for d in range(like.dim()) if d != ragged):
        raise RuntimeError(f"cat(): shapes {like.shape} and {tensor.shape} may differ only in dim {ragged}")
    if is_njt(tensor):
        return Jagged.of(tensor)
    batch, width = tensor.shape[0], tensor.shape[ragged]
    offsets = torch.arange(batch + 1, device=tensor.device) * width
    return Jagged(tensor.movedim(ragged, 1).flatten(0, 1), offsets, None, ragged, hint(width), hint(width))


def _join(tensors: Sequence[Tensor], like: Any) -> Tensor:
    parts = [_as_jagged(tensor, like) for tensor in tensors]
    offsets = offsets_of(functools.reduce(torch.add, [part.sizes() for part in parts]))
    name_offsets(offsets, "cat", *(t if is_njt(t) else t.shape[like._ragged_idx] for t in tensors))
    holes = any(part.lengths is not None for part in parts)
    total = read_size(offsets[-1]) if holes else sum(part.total for part in parts)
    dtype = functools.reduce(torch.promote_types, [part.values.dtype for part in parts])
    target, moved = offsets, []
    for part in parts:
        moved.append(
            _primitives.repack(part.values.to(dtype), part.offsets, target, part.sizes(), total, False)
        )
        target = torch.cat([target[:-1] + part.sizes(), offsets[-1:]])
    # The longest length is known only if at most one part is ragged. A mere bound would widen the padding.
    bounds = [part.max_seqlen for part in parts]
    known = sum(map(is_njt, tensors)) == 1 and all(bound is not None for bound in bounds)
    longest = sum(bounds) if known else None  # type: ignore[arg-type]
    values = functools.reduce(torch.add, moved)  # Each row is zero in all parts but one.
    return Jagged(values, offsets, None, parts[0].ragged_dim, None, hint(longest)).wrap(values)


@overrides("flip")
def flip(input: Tensor, *listed: Any, dims: Any = None) -> Tensor:
    dims = dims if dims is not None else listed[0] if len(listed) == 1 else listed
    if isinstance(dims, Sequence) and not dims:
        return input.clone()
    if 0 in (dims := wrap_dims(input, dims)):
        return decline("flip", "reversing the batch dim is not supported")
    x = Jagged.of(input)
    values = ops.flip(x.values, x.offsets, lengths=x.lengths) if x.ragged_dim in dims else x.values
    others = [x.values_dim(dim) for dim in dims if dim != x.ragged_dim]
    return x.wrap(values.flip(others) if others else values)


@overrides("cumsum")
def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    if (dim := wrap_dim(input, dim)) == 0:
        return decline("cumsum", "a scan along the batch dim is not supported")
    x = Jagged.of(input)
    if dim == x.ragged_dim:
        return x.wrap(ops.cumsum(x.values, x.offsets, lengths=x.lengths, dtype=dtype))
    return x.wrap(x.values.cumsum(x.values_dim(dim), dtype=dtype))
