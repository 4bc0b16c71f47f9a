"""Scans over runs of rows, in ATen ops."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .sequences import along_rows


def scan_runs(values: Tensor, first: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """An inclusive scan that starts again at each row where `first` is true.

    Differences of one long cumsum would lose precision and let a NaN into later sequences. This pairs up
    neighbours instead, which takes O(N) work in all.
    """
    total = values.shape[0]
    if total < 2:
        return values.clone(memory_format=torch.contiguous_format)

    def extend(before: Tensor, rows: slice) -> Tensor:
        return torch.where(along_rows(first[rows], values), values[rows], combine(before, values[rows]))

    left, right, later = slice(0, total - 1, 2), slice(1, None, 2), slice(2, None, 2)
    pairs = scan_runs(extend(values[left], right), first[left] | first[right], combine)
    result = values.new_empty(values.shape)
    result[0] = values[0]
    result[right] = pairs
    result[later] = extend(pairs[: (total - 1) // 2], later)
    return result
