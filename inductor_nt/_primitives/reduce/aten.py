"""Reductions of each sequence in plain ATen ops: O(N), with no host sync, and the same from run to run."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._layout.dtypes import accumulator, extreme, has_dtype
from ..._layout.rows import take_rows
from ..._layout.runs import scan_runs
from ..._layout.sequences import Sequences, along_rows

# A float sum adds this many rows at a time, and then the partial sums. With more, it would be less accurate
# than torch's dense sum.
_PIECE = 16
Combine = Callable[[Tensor, Tensor], Tensor]


def sum_(sequences: Sequences, values: Tensor) -> Tensor:
    wide = values.to(accumulator(values.dtype))
    if wide.dtype == torch.int64:
        return _scatter(sequences, wide, "sum", torch.add, 0)
    if wide.is_complex() or values.device.type == "mps" or values.numel() == 0:
        return _fold(sequences, wide, torch.add, 0)
    total = values.shape[0]
    starts, ends = sequences.bounds()
    # Cut the rows at every boundary and every _PIECE rows. Each sequence is then a range of pieces.
    grid = torch.arange(0, total, _PIECE, device=values.device)
    edges = (
        torch.cat([starts, ends[-1:]])
        if sequences.lengths is None
        else torch.stack([starts, ends], 1).flatten()
    )
    if edges.numel() == 0:
        return wide.new_zeros(0, *values.shape[1:])
    cuts = torch.cat([grid, edges]).sort().values
    pieces = _sum_ranges(wide.reshape(total, -1), cuts)
    if total > _PIECE**2 and has_dtype(values.device, torch.float64):
        pieces = pieces.double()  # One sequence may have very many.
    sums = _sum_ranges(pieces, torch.searchsorted(cuts, torch.cat([grid[:1], edges])))
    return (
        (sums[1:-1] if sequences.lengths is None else sums[1::2])
        .to(wide.dtype, copy=True)
        .view(-1, *values.shape[1:])
    )


def _sum_ranges(rows: Tensor, starts: Tensor) -> Tensor:
    indices = torch.arange(rows.shape[0], device=rows.device)
    return torch.nn.functional.embedding_bag(indices, rows.contiguous(), starts, mode="sum")


def prod(sequences: Sequences, values: Tensor) -> Tensor:
    return _fold(sequences, values.to(accumulator(values.dtype)), torch.mul, 1)


def amax(sequences: Sequences, values: Tensor) -> Tensor:
    return _extreme(sequences, values, largest=True)


def amin(sequences: Sequences, values: Tensor) -> Tensor:
    return _extreme(sequences, values, largest=False)


def logsumexp(sequences: Sequences, values: Tensor) -> Tensor:
    peak = amax(sequences, values).to(accumulator(values.dtype))
    peak = peak.masked_fill_(peak.isinf(), 0)
    ids, inside = sequences.owners()
    return sum_(sequences, (values - take_rows(peak, ids, inside)).exp_()).log_() + peak


def position(sequences: Sequences, values: Tensor, largest: bool) -> Tensor:
    """Of the first extreme, or the first NaN."""
    ids, positions, inside = sequences.locate()
    peaks = take_rows(_extreme(sequences, values, largest).to(values.dtype), ids, inside)
    found = torch.where((values == peaks) | values.isnan(), along_rows(positions, values), sequences.total)
    first = amin(sequences, found)
    return first.masked_fill_(first >= sequences.total, 0)


def moments(sequences: Sequences, values: Tensor) -> tuple[Tensor, Tensor]:
    starts, ends = sequences.bounds()
    mean = sum_(sequences, values)
    mean = mean / along_rows((ends - starts).clamp_(min=1), mean)
    return sum_(sequences, take_rows(mean, *sequences.owners()).sub_(values).square_()), mean


def _extreme(sequences: Sequences, values: Tensor, largest: bool) -> Tensor:
    fold, empty = "max" if largest else "min", extreme(values.dtype, highest=not largest, finite=True)
    if values.is_cuda and values.is_floating_point() and values.numel() > 0 and sequences.batch > 0:
        # With no Triton. Atomics on one address for each row of a sequence are ten times slower than this.
        starts, ends = sequences.bounds()
        edges = torch.stack([starts, ends], 1).flatten()
        peaks = torch.segment_reduce(values, fold, offsets=edges, unsafe=True)[::2]
        return peaks.masked_fill(along_rows(starts == ends, peaks), empty)
    is_narrow = values.is_floating_point() and 0 < math.prod(values.shape[1:]) < 8
    if is_narrow and (sizes := sequences.packed_sizes()) is not None:
        # Scalar code, but it needs no index for each row.
        peaks = torch.segment_reduce(values, fold, lengths=sizes, unsafe=True)
        return peaks.masked_fill_(along_rows(sizes == 0, peaks), empty)
    return _scatter(sequences, values, f"a{fold}", torch.maximum if largest else torch.minimum, empty)


def _scatter(sequences: Sequences, values: Tensor, reduction: str, combine: Combine, empty: float) -> Tensor:
    """For reductions whose result does not depend on the order."""
    if values.device.type == "mps":  # Metal has no 64-bit atomics.
        return _fold(sequences, values, combine, empty)
    batch, total, trailing = sequences.batch, values.shape[0], values.shape[1:]
    rows = (values.byte() if values.dtype == torch.bool else values).reshape(total, math.prod(trailing))
    ids, inside = sequences.owners()
    index = ids.masked_fill_(~inside, batch)[:, None].expand(rows.shape)
    result = rows.new_full((batch + 1, rows.shape[1]), empty)
    result.scatter_reduce_(0, index, rows, reduction, include_self=False)
    return result[:batch].view(batch, *trailing)


def _fold(sequences: Sequences, values: Tensor, combine: Combine, empty: float) -> Tensor:
    """For any device and dtype: the last row of a scan."""
    total = values.shape[0]
    starts, ends = sequences.bounds()
    first = torch.zeros(total + 1, dtype=torch.bool, device=values.device).index_fill_(0, starts, True)
    result = take_rows(scan_runs(values, first[:total], combine), ends - 1, ends > starts)
    return result.masked_fill_(along_rows(ends == starts, result), empty)
