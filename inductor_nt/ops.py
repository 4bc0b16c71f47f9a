"""Jagged ops on plain tensors. They work in eager mode and fuse under ``torch.compile``.

``values`` has shape (N, ...) and holds the rows of B sequences, one after another. ``offsets`` holds B + 1
int32 or int64 numbers on the same device: sequence ``b`` is ``values[offsets[b] : offsets[b + 1]]``. With
``lengths``, it is only the first ``lengths[b]`` of those rows.

Rows outside every sequence are ignored, are zero in results and get a zero gradient. Each op gives what the
torch op of its name gives on each sequence, result dtype included.

An op that changes the lengths returns new values and offsets, with nothing between the sequences. Its `total` is
their number of rows, or more. Without it, learning that number may sync with the host.
"""

from ._ops.conversions import (
    broadcast,
    copy_from_padded_,
    copy_to_padded_,
    from_padded,
    positions,
    row_ids,
    to_padded,
)
from ._ops.folds import amax, amin, argmax, argmin, log_softmax, logsumexp, mean, prod, softmax, std, sum, var
from ._ops.layouts import bucket, group_by, offsets_from_ids, offsets_from_lengths
from ._ops.matmul import contract, matmul
from ._ops.order import argsort, kthvalue, median, quantile, sort, topk
from ._ops.scans import cummax, cummin, cumprod, cumsum, logcumsumexp
from ._ops.selection import gather, index_select, masked_select, slice
from ._ops.shifts import cat, diff, flip, pad, repeat_interleave, roll
from ._ops.windows import adaptive_avg_pool1d, adaptive_max_pool1d, avg_pool1d, conv1d, max_pool1d
from ._primitives.attention import attention

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_max_pool1d",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "argsort",
    "attention",
    "avg_pool1d",
    "broadcast",
    "bucket",
    "cat",
    "contract",
    "conv1d",
    "copy_from_padded_",
    "copy_to_padded_",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "diff",
    "flip",
    "from_padded",
    "gather",
    "group_by",
    "index_select",
    "kthvalue",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "masked_select",
    "matmul",
    "max_pool1d",
    "mean",
    "median",
    "offsets_from_ids",
    "offsets_from_lengths",
    "pad",
    "positions",
    "prod",
    "quantile",
    "repeat_interleave",
    "roll",
    "row_ids",
    "slice",
    "softmax",
    "sort",
    "std",
    "sum",
    "to_padded",
    "topk",
    "var",
]
