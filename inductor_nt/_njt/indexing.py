"""Indexing of an NJT and by one, and joining and reordering along the ragged dim."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _primitives, ops
from .._layout.sequences import offsets_of, read_size
from .conversions import pack
from .copies import mark_as_slice
from .derived import name_offsets
from .dispatch import decline, overrides
from .errors import along
from .jagged import Jagged, hint, is_njt, is_ragged, wrap_dim, wrap_dims
from .rowwise import map_rows
from .unused import valid_indices

_INTEGERS = (int, torch.SymInt)


def _is_integer(index: object) -> bool:
    return isinstance(index, _INTEGERS) and not isinstance(index, bool)


def _is_whole(index: object) -> bool:
    return isinstance(index, slice) and index.start is None and index.stop is None and index.step is None


def _is_basic(index: object) -> bool:
    if isinstance(index, slice):
        return all(bound is None or _is_integer(bound) for bound in (index.start, index.stop, index.step))
    return index is None or index is Ellipsis or _is_integer(index)


def _dims_taken(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.dim()
    return part is not None and part is not Ellipsis


def per_dim(input: Tensor, index: Any) -> list[Any] | None:
    """The parts of an index, with lists as tensors and no ellipsis. None if it is malformed."""
    parts = list(index) if isinstance(index, tuple) else [index]
    for at, part in enumerate(parts):
        if isinstance(part, (list, tuple, range)) or type(part).__name__ == "ndarray":
            parts[at] = torch.as_tensor(part, dtype=None if len(part) else torch.int64, device=input.device)
    ellipses = [at for at, part in enumerate(parts) if part is Ellipsis]
    spare = input.dim() - sum(map(_dims_taken, parts))
    if (
        spare < 0
        or len(ellipses) > 1
        or not all(isinstance(part, Tensor) or _is_basic(part) for part in parts)
    ):
        return None
    at = ellipses[0] if ellipses else len(parts)
    return [*parts[:at], *[slice(None)] * spare, *parts[at + 1 :]]


@overrides("__getitem__")
def getitem(input: Any, index: Any) -> Tensor:
    if not is_njt(input):
        return _look_up(input, index if isinstance(index, tuple) else (index,))
    if (parts := per_dim(input, index)) is None:
        return NotImplemented
    if not _is_whole(parts[0]):
        decline("indexing", along(input, [0]))
    ends = itertools.accumulate(map(_dims_taken, parts))
    at = next(at for at, end in enumerate(ends) if end > input._ragged_idx)
    before, ragged, after = parts[:at], parts[at], parts[at + 1 :]
    if isinstance(ragged, Tensor) or (isinstance(ragged, slice) and ragged.step not in (None, 1)):
        decline("indexing", f"{along(input, [input._ragged_idx])} with a tensor or a step")
    if not all(map(_is_whole, [*before, *after])):
        input = _index_features(input, before, after)
    if _is_whole(ragged):
        return input
    x = Jagged.of(input)
    if _is_integer(ragged):
        return _pick(x, ragged)
    x = _slice(input, x, ragged.start, ragged.stop)
    return mark_as_slice(x.wrap(x.values, zeroed=True))


def _index_features(input: Any, before: list[Any], after: list[Any]) -> Tensor:
    """`before` and `after` index the dims on either side of the ragged one."""
    parts = [*before, slice(None), *after]
    kept = [part for part in parts if not _is_integer(part) and getattr(part, "ndim", 1) > 0]
    tensors = [at for at, part in enumerate(kept) if isinstance(part, Tensor)]
    if any(map(is_njt, kept)) or (tensors and tensors[-1] - tensors[0] >= len(tensors)):
        decline(
            "indexing", "its indices are jagged or lie apart, which would put their dim before the batch dim"
        )

    def place(change: int) -> int:
        # Count from the side that has no index tensor, where each part makes one dim.
        if any(isinstance(part, Tensor) for part in before):
            return input.dim() + change - 1 - sum(part is None or isinstance(part, slice) for part in after)
        return sum(not _is_integer(part) for part in before)

    return map_rows(lambda rows: rows[tuple(parts[1:])], input, [input], place=place, is_view=True)


def _look_up(table: Tensor, parts: tuple[Any, ...]) -> Tensor:
    """``table[ids]``, also with more indices after `ids`, or beside it."""
    indices = list(itertools.takewhile(lambda part: isinstance(part, Tensor), parts))
    rest = parts[len(indices) :]
    if not all(map(_is_basic, rest)) or any(part.dtype in (torch.bool, torch.uint8) for part in indices):
        decline("indexing", "a jagged index into a dense tensor must hold integers, and come first")
    like = next(filter(is_njt, indices))
    return map_rows(lambda *ids: table[(*ids, *rest)], like, indices, weights=[table], safe=valid_indices)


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


@overrides("select")
def select(input: Any, dim: int, index: int) -> Tensor:
    return _pick(Jagged.of(input), index) if is_ragged(input, dim) else NotImplemented


@overrides("cat", "concat", "concatenate")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    like: Any = next(filter(is_njt, tensors))
    if (dim := wrap_dim(like, dim)) == 0:
        decline("cat", along(like, [0]))
    if dim == like._ragged_idx:
        return _join(tensors, like)

    def join(*parts: Tensor) -> Tensor:  # Dense parts broadcast.
        sizes = next(part for part, tensor in zip(parts, tensors) if tensor is like).shape
        shape = [-1 if d == dim - 1 else size for d, size in enumerate(sizes)]
        return torch.cat([part[(None,) * (len(shape) - part.dim())].expand(shape) for part in parts], dim - 1)

    return map_rows(join, like, tensors)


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
def flip(input: Any, *listed: Any, dims: Any = None) -> Tensor:
    dims = dims if dims is not None else listed[0] if len(listed) == 1 else listed
    if isinstance(dims, Sequence) and not dims:
        return input.clone()
    if 0 in (dims := wrap_dims(input, dims)) or input._ragged_idx not in dims:
        return NotImplemented
    x = Jagged.of(input)
    values = ops.flip(x.values, x.offsets, lengths=x.lengths)
    others = [x.values_dim(dim) for dim in dims if dim != x.ragged_dim]
    return x.wrap(values.flip(others) if others else values)


@overrides("cumsum")
def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    if not is_ragged(input, dim):
        return NotImplemented
    x = Jagged.of(input)
    return x.wrap(ops.cumsum(x.values, x.offsets, lengths=x.lengths, dtype=dtype))
