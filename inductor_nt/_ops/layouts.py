"""Offsets from other descriptions of a batch, and layouts that come in few sizes."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _primitives
from .._layout.checks import BAD_OFFSETS, check_indices, check_jagged, check_rank
from .._layout.sequences import read_size
from .._primitives.gather.op import group
from .._primitives.offsets.op import offsets_of
from .moves import check_count, is_known

_SMALLEST_STEP = 512


def offsets_from_lengths(lengths: Tensor, *, dtype: torch.dtype = torch.int64) -> Tensor:
    """(B,) -> (B + 1,): sequences of these lengths, with nothing between them."""
    check_indices("lengths", lengths, lengths.device)
    offsets = offsets_of(lengths).to(dtype)
    check_indices("offsets", offsets, lengths.device)
    return offsets


def offsets_from_ids(ids: Tensor, batch: int | None = None) -> Tensor:
    """(N,) -> (batch + 1,), from each row's sequence, in ascending order. A negative id leaves its row unused.

    Here and below, the default `batch` is the highest id plus one, and learning it syncs with the host.
    """
    batch = _checked_batch(ids, batch)
    torch._assert_async(
        (ids[1:] >= ids[:-1]).all(), "inductor_nt: ids must not decrease; group_by takes them in any order"
    )
    return torch.searchsorted(ids.contiguous(), torch.arange(batch + 1, device=ids.device))


def group_by(values: Tensor, ids: Tensor, batch: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Make a sequence of the rows with each id, keeping their order. Returns (values[order], offsets, order)."""
    check_rank("values", values, 1)
    check_indices("ids", ids, values.device)
    check_count("ids", ids.shape[0], values.shape[0], "rows")
    order, offsets = group(ids, _checked_batch(ids, batch))
    return _primitives.gather_rows(values, order, True), offsets, order


def _checked_batch(ids: Tensor, batch: int | None) -> int:
    check_indices("ids", ids, ids.device)
    if batch is None:
        # Only where it must: Inductor unrolls a short reduction of a `cat` into loads past the end.
        some = ids if is_known(ids.shape[0] > 0) else torch.cat([ids, ids.new_full((1,), -1)])
        batch = read_size((some.amax() + 1).clamp(min=0))
    elif is_known(batch < 0):
        raise ValueError(f"inductor_nt: expected batch of 0 or more, but got {batch}")
    else:
        torch._assert_async((ids < batch).all(), "inductor_nt: ids must be below the number of sequences")
    return batch


def bucket_size(total: int) -> int:
    """`total`, rounded up to a multiple of 512, and from 4,096 on to one of four sizes for each doubling."""
    step = max(_SMALLEST_STEP, (1 << int(total).bit_length()) // 8)
    return max(-(-total // step), 1) * step


def bucket(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, batch_multiple: int = 1
) -> tuple[Tensor, ...]:
    """Add unused rows of zeros, so that N is one of a few sizes and CUDA graphs are replayed.

    Empty sequences are added until B is a multiple of `batch_multiple`. Returns (values, offsets), followed by
    the lengths if they were given.
    """
    check_jagged(values, offsets, lengths)
    if batch_multiple < 1:
        raise ValueError(f"inductor_nt: expected batch_multiple of 1 or more, but got {batch_multiple}")
    total = values.shape[0]
    torch._assert_async(offsets[-1] <= total, BAD_OFFSETS)  # The new rows would hide it.
    values = torch.cat([values, values.new_zeros(bucket_size(total) - total, *values.shape[1:])])
    if added := -(offsets.shape[0] - 1) % batch_multiple:
        offsets = torch.cat([offsets, offsets[-1:].expand(added)])
        lengths = None if lengths is None else torch.cat([lengths, lengths.new_zeros(added)])
    return (values, offsets) if lengths is None else (values, offsets, lengths)
