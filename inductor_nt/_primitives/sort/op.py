"""Sorting within each sequence."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._kernels.launch import Output
from ..._layout.dtypes import accumulator
from ..._layout.rows import plain_rows
from ..._layout.sequences import Sequences, along_rows
from ..planned import define_planned
from .plan import ARGSORT


def sort_keys(values: Tensor, descending: bool) -> Tensor:
    """Integers that ascend in torch's order of the values: NaN is the largest, and -0 equals 0."""
    if values.is_complex():
        raise TypeError(f"inductor_nt: cannot sort values of dtype {values.dtype}")
    if values.is_floating_point():
        wide = values.detach().to(accumulator(values.dtype))
        bits = wide.view(torch.int64 if wide.dtype == torch.float64 else torch.int32)
        highest = torch.iinfo(bits.dtype).max
        keys = torch.where(bits < 0, -(bits & highest), bits).masked_fill(wide.isnan(), highest)
    elif values.dtype == torch.uint64:
        keys = values.view(torch.int64) ^ torch.iinfo(torch.int64).min
    else:
        keys = values.to(torch.int64 if values.dtype in (torch.int64, torch.uint32) else torch.int32)
    return ~keys if descending else keys


def _result(sequences: Sequences, keys: Tensor, limit: int | None) -> Output:
    if keys.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"inductor_nt: expected keys of dtype int32 or int64, but got {keys.dtype}")
    return Output(keys.shape, torch.int64)


def _aten(sequences: Sequences, keys: Tensor, limit: int | None) -> Tensor:
    """A sort of all rows, first by the row at which their sequence starts. An unused row is its own sequence."""
    _, position, inside = sequences.locate()
    position = position.masked_fill_(~inside, 0)
    first = torch.arange(sequences.total, device=keys.device) - position
    columns = plain_rows(keys.contiguous())
    if keys.dtype == torch.int32 and sequences.total < 2**31:
        order = ((along_rows(first, columns) << 32) + columns).argsort(dim=0, stable=True)
    else:
        order = columns.argsort(dim=0, stable=True)
        order = order.gather(0, first[order].argsort(dim=0, stable=True))
    order = order.reshape(keys.shape).contiguous().sub_(along_rows(first, keys))
    return order if limit is None else order.masked_fill_(along_rows(position >= limit, keys), 0)


# For each column of each sequence, the positions of its keys in ascending order, and of equal keys in their own.
# With `limit`, only that many are found, and the rest are 0.
segment_argsort = define_planned(
    "segment_argsort(Tensor keys, Tensor offsets, Tensor? lengths, SymInt? limit) -> Tensor",
    result=_result,
    aten=_aten,
    plan=ARGSORT,
)
