"""Between rows, padded tensors, and one entry for each sequence."""

from __future__ import annotations

from torch import Tensor

from .. import _primitives
from .._layout.sequences import lengths_of, read_size
from .._primitives.windows import op as windows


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
        sizes = lengths_of(offsets, lengths)
        width = read_size(sizes.amax()) if sizes.shape[0] != 0 else 0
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
    windows.check_not_shared(padded, offsets)
    return windows.copy_into_windows(padded, values, offsets, lengths, starts)


def copy_from_padded_(
    values: Tensor, padded: Tensor, offsets: Tensor, starts: Tensor, *, lengths: Tensor | None = None
) -> Tensor:
    """Fill sequence ``b`` from position ``starts[b]`` of ``padded[b]`` on, casting it. Returns `values`.

    Rows outside every sequence are left alone. A sequence that does not fit is an error.
    """
    windows.check_not_shared(padded, offsets)
    return values.copy_(windows.read_padded(values, padded, offsets, lengths, starts))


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


def _total(offsets: Tensor, total: int | None) -> int:
    return read_size(offsets[-1]) if total is None else total
