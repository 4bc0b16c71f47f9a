"""Sorting each sequence, and picking elements by their rank."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _primitives
from .._layout.dtypes import accumulator
from .._layout.sequences import Sequences, along_rows
from .._primitives.sort.op import sort_keys
from .moves import Places, Source, require
from .selection import gather_elements

_INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")


def argsort(
    values: Tensor, offsets: Tensor, descending: bool = False, *, lengths: Tensor | None = None
) -> Tensor:
    """(N, ...) -> (N, ...): the positions that sort each column of each sequence. Equal elements keep their order."""
    return _primitives.segment_argsort(sort_keys(values, descending), offsets, lengths, None)


def sort(
    values: Tensor, offsets: Tensor, descending: bool = False, *, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The sorted values, and `argsort`."""
    order = argsort(values, offsets, descending, lengths=lengths)
    ids, position = Places.of(Sequences(offsets, lengths, values.shape[0]))
    first = torch.where(ids >= 0, torch.arange(values.shape[0], device=ids.device) - position, -1)
    return gather_elements(values, along_rows(first, order) + order), order


def topk(
    values: Tensor, offsets: Tensor, k: int, largest: bool = True, *, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """(N, ...) -> (B, k, ...) twice: the elements in sorted order, and their positions."""
    if k < 0:
        raise RuntimeError("selected index k out of range")
    source = _at_least(values, offsets, lengths, k, "selected index k out of range")
    order = _primitives.segment_argsort(sort_keys(values, largest), offsets, source.sizes, k)
    order = _primitives.to_padded(order, offsets, source.sizes, k, 0)
    return _at(values, source, order), order


def kthvalue(
    values: Tensor, offsets: Tensor, k: int, *, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """(N, ...) -> (B, ...) twice: the k-th smallest element, counting from 1, and its position."""
    if k < 1:
        raise RuntimeError("kthvalue(): selected number k out of range")
    source = _at_least(values, offsets, lengths, k, "kthvalue(): selected number k out of range")
    order = _primitives.segment_argsort(sort_keys(values, False), offsets, source.sizes, k)
    rank = order.new_full((source.sizes.shape[0], 1, *order.shape[1:]), k - 1)
    found, position = _ranked(values, source, order, rank)
    return found.squeeze(1), position.squeeze(1)


def median(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, ignore_nan: bool = False
) -> tuple[Tensor, Tensor]:
    """(N, ...) -> (B, ...) twice: the lower median, and its position."""
    source = _at_least(
        values, offsets, lengths, 1, "median(): expected the ragged dim to have non-zero size", IndexError
    )
    numbers, sizes = _count_numbers(values, offsets, source)
    rank = (numbers - 1).clamp(min=0) // 2
    rank = rank if ignore_nan else torch.where(numbers < sizes, numbers, rank)
    found, position = _ranked(values, source, argsort(values, offsets, lengths=source.sizes), rank)
    return found.squeeze(1), position.squeeze(1)


def quantile(
    values: Tensor,
    offsets: Tensor,
    q: Tensor | float,
    *,
    lengths: Tensor | None = None,
    interpolation: str = "linear",
    ignore_nan: bool = False,
) -> Tensor:
    """(N, ...) -> (B, ...), or for a 1-D `q` (len(q), B, ...)."""
    if interpolation not in _INTERPOLATIONS:
        raise RuntimeError(
            f"quantile() interpolation must be one of {_INTERPOLATIONS}, but got {interpolation}"
        )
    if not values.is_floating_point():
        raise RuntimeError("quantile() input tensor must be of a floating-point dtype")
    exact = accumulator(values.dtype)
    if isinstance(q, Tensor):
        if q.dim() > 1:
            raise RuntimeError("quantile() q must be a scalar or 1D tensor")
        torch._assert_async(((q >= 0) & (q <= 1)).all(), "quantile() q values must be in the range [0, 1]")
    elif not 0 <= q <= 1:
        raise RuntimeError(f"quantile() q must be in the range [0, 1] but got {q}")
    shares = q.to(values.device, exact) if isinstance(q, Tensor) else values.new_full((), q, dtype=exact)
    source = _at_least(values, offsets, lengths, 1, "quantile() input tensor must be non-empty")
    numbers, sizes = _count_numbers(values, offsets, source)
    rank = shares.reshape(1, -1, *[1] * (values.dim() - 1)) * (numbers - 1).clamp(min=0)
    rank = rank if ignore_nan else torch.where(numbers < sizes, sizes - 1, rank)
    order = argsort(values, offsets, lengths=source.sizes)

    def at(whole: Tensor) -> Tensor:
        return _ranked(values, source, order, torch.minimum(whole.long(), sizes - 1))[0]

    if interpolation in ("linear", "midpoint"):
        weight = 0.5 if interpolation == "midpoint" else (rank - rank.floor()).to(values.dtype)
        result = torch.lerp(at(rank.floor()), at(rank.ceil()), weight)
    else:
        result = at({"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}[interpolation](rank))
    return result.movedim(1, 0) if shares.dim() == 1 else result.squeeze(1)


def _at_least(
    values: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    count: int,
    message: str,
    error: type[Exception] = RuntimeError,
) -> Source:
    source = Source.of(values, offsets, lengths)
    return source._replace(sizes=require(source.sizes, source.sizes >= count, message, error))


def _count_numbers(values: Tensor, offsets: Tensor, source: Source) -> tuple[Tensor, Tensor]:
    """As (B, 1, ...): how many elements are not NaN, and how many there are. Sorted, NaN comes last."""
    numbers = _primitives.segment_reduce(values == values, offsets, source.sizes, "sum", torch.int64)
    return numbers.unsqueeze(1), along_rows(source.sizes, numbers).unsqueeze(1)


def _at(values: Tensor, source: Source, position: Tensor) -> Tensor:
    """The elements at (B, K, ...) positions."""
    rows = along_rows(source.starts, position) + position
    return gather_elements(values, rows.flatten(0, 1)).view(position.shape)


def _ranked(values: Tensor, source: Source, order: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
    position = _at(order, source, rank)
    return _at(values, source, position), position
