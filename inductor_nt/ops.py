"""Jagged ops on plain tensors. They work in eager mode and fuse under ``torch.compile``.

``values`` has shape (N, ...) and holds the rows of B sequences, one after another. ``offsets`` holds B + 1
int32 or int64 numbers on the same device: sequence ``b`` is ``values[offsets[b] : offsets[b + 1]]``. With
``lengths``, it is only the first ``lengths[b]`` of those rows.

Rows outside every sequence are ignored, are zero in results and get a zero gradient. Each op gives what the
torch op of its name gives on each sequence, result dtype included.
"""

from __future__ import annotations

import torch
from torch import Tensor

from . import _primitives
from ._layout import dtypes as _dtypes
from ._layout import sequences as _sequences
from ._primitives.attention import attention
from ._primitives.windows import op as _write

__all__ = [
    "amax",
    "amin",
    "argmax",
    "argmin",
    "attention",
    "broadcast",
    "contract",
    "copy_from_padded_",
    "copy_to_padded_",
    "cumsum",
    "flip",
    "from_padded",
    "log_softmax",
    "logsumexp",
    "matmul",
    "mean",
    "positions",
    "prod",
    "row_ids",
    "softmax",
    "sum",
    "to_padded",
]


def to_padded(
    values: Tensor,
    offsets: Tensor,
    width: int | None = None,
    padding: bool | int | float | complex = 0,
    *,
    lengths: Tensor | None = None,
) -> Tensor:
    """(N, ...) -> (B, width, ...), cutting longer sequences.

    The default width is the longest length, and learning it syncs with the host.
    """
    if width is None:
        sizes = _sequences.lengths_of(offsets, lengths)
        width = _sequences.read_size(sizes.amax()) if sizes.shape[0] != 0 else 0
    return _primitives.to_padded(values, offsets, lengths, width, padding)


def from_padded(
    padded: Tensor, offsets: Tensor, total: int | None = None, *, lengths: Tensor | None = None
) -> Tensor:
    """(B, S, ...) -> (total, ...). Positions past S are zero.

    Here and below, the default `total` is ``offsets[-1]``, and learning it syncs with the host.
    """
    return _primitives.from_padded(padded, offsets, lengths, _total(offsets, total))


def copy_to_padded_(
    padded: Tensor, values: Tensor, offsets: Tensor, starts: Tensor, *, lengths: Tensor | None = None
) -> Tensor:
    """Copy sequence ``b`` into ``padded[b]`` from position ``starts[b]`` on, casting it. Returns `padded`.

    The rest of `padded` is left alone. A sequence that does not fit is an error.
    """
    _write.check_not_shared(padded, offsets)
    return _write.copy_into_windows(padded, values, offsets, lengths, starts)


def copy_from_padded_(
    values: Tensor, padded: Tensor, offsets: Tensor, starts: Tensor, *, lengths: Tensor | None = None
) -> Tensor:
    """Fill sequence ``b`` from position ``starts[b]`` of ``padded[b]`` on, casting it. Returns `values`.

    Rows outside every sequence are left alone. A sequence that does not fit is an error.
    """
    _write.check_not_shared(padded, offsets)
    return values.copy_(_write.read_padded(values, padded, offsets, lengths, starts))


def broadcast(
    dense: Tensor, offsets: Tensor, total: int | None = None, *, lengths: Tensor | None = None
) -> Tensor:
    """(B, ...) -> (total, ...): ``dense[b]`` in every row of sequence ``b``."""
    return _primitives.broadcast(dense, offsets, lengths, _total(offsets, total))


def row_ids(offsets: Tensor, total: int | None = None, *, lengths: Tensor | None = None) -> Tensor:
    """The sequence that each row belongs to, as int64, or -1 for a row outside every sequence."""
    return _primitives.row_ids(offsets, lengths, _total(offsets, total))


def positions(offsets: Tensor, total: int | None = None, *, lengths: Tensor | None = None) -> Tensor:
    """Each row's position in its sequence, as int64."""
    return _primitives.positions(offsets, lengths, _total(offsets, total))


def sum(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (B, ...). An empty sequence gives 0."""
    result = _dtypes.result_dtype(torch.sum, values, dtype=dtype)
    return _primitives.segment_reduce(_cast(values, result), offsets, lengths, "sum", result)


def mean(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (B, ...). An empty sequence gives NaN."""
    result = _dtypes.result_dtype(torch.mean, values, dtype=dtype)
    sums = _primitives.segment_reduce(
        _cast(values, result), offsets, lengths, "sum", _dtypes.accumulator(result)
    )
    return (sums / _sequences.along_rows(_sequences.lengths_of(offsets, lengths), sums)).to(result)


def prod(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (B, ...). An empty sequence gives 1."""
    result = _dtypes.result_dtype(torch.prod, values, dtype=dtype)
    return _primitives.segment_reduce(_cast(values, result), offsets, lengths, "prod", result)


def amax(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (B, ...). An empty sequence gives the dtype's lowest finite value."""
    return _primitives.segment_reduce(values, offsets, lengths, "amax", values.dtype)


def amin(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (B, ...). An empty sequence gives the dtype's highest finite value."""
    return _primitives.segment_reduce(values, offsets, lengths, "amin", values.dtype)


def argmax(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (B, ...): the first position of each maximum. An empty sequence gives 0."""
    return _first_extreme(values, offsets, lengths, largest=True)


def argmin(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (B, ...): the first position of each minimum. An empty sequence gives 0."""
    return _first_extreme(values, offsets, lengths, largest=False)


def logsumexp(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (B, ...). An empty sequence gives -inf."""
    result = _dtypes.result_dtype(torch.logsumexp, values)
    # The gradient is computed from the result, so that is kept wide.
    wide = _dtypes.accumulator(result)
    return _primitives.segment_reduce(_cast(values, result), offsets, lengths, "logsumexp", wide).to(result)


def softmax(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (N, ...)"""
    result = _dtypes.result_dtype(torch.softmax, values, dtype=dtype)
    return _primitives.segment_softmax(values.to(result), offsets, lengths, False)


def log_softmax(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (N, ...)"""
    result = _dtypes.result_dtype(torch.log_softmax, values, dtype=dtype)
    return _primitives.segment_softmax(values.to(result), offsets, lengths, True)


def cumsum(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """(N, ...) -> (N, ...)"""
    result = _dtypes.result_dtype(torch.cumsum, values, dtype=dtype)
    return _primitives.segment_cumsum(values.to(result), offsets, lengths, False)


def flip(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (N, ...): each sequence in reverse order."""
    sizes = _sequences.lengths_of(offsets, lengths)
    return _primitives.repack(values, offsets, offsets, sizes, values.shape[0], True)


def matmul(values: Tensor, dense: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, *heads, K) and (B, *heads, K, E) -> (N, *heads, E): ``sequence @ dense[b]``."""
    return _primitives.matmul(
        _dtypes.autocast_operand(values), _dtypes.autocast_operand(dense), offsets, lengths
    )


def contract(left: Tensor, right: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, *heads, K) and (N, *heads, E) -> (B, *heads, K, E): ``left.T @ right`` for each sequence."""
    return _primitives.contract(
        _dtypes.autocast_operand(left), _dtypes.autocast_operand(right), offsets, lengths
    )


def _total(offsets: Tensor, total: int | None) -> int:
    return _sequences.read_size(offsets[-1]) if total is None else total


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Reductions cast their input first. The kernels widen on their own, which saves a copy."""
    same_kind = _dtypes.accumulator(values.dtype) == _dtypes.accumulator(dtype)
    return values if same_kind and dtype == _dtypes.accumulator(dtype) else values.to(dtype)


def _first_extreme(values: Tensor, offsets: Tensor, lengths: Tensor | None, largest: bool) -> Tensor:
    ties = _primitives.segment_ties(values.detach(), offsets, lengths, largest)
    rows = _sequences.along_rows(torch.arange(values.shape[0], device=values.device), values)
    nowhere = torch.iinfo(torch.int64).max
    first = amin(torch.where(ties > 0, rows, nowhere), offsets, lengths=lengths)
    return torch.where(first == nowhere, 0, first - _sequences.along_rows(offsets[:-1], first))
