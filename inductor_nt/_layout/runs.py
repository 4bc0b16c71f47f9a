"""Scans over runs of rows, in ATen ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .sequences import along_rows

State = Sequence[Tensor]


def scan_runs(values: Tensor, first: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """An inclusive scan that starts again at each row where `first` is true.

    Differences of one long cumsum would lose precision and let a NaN into later sequences. This pairs up
    neighbours instead, which takes O(N) work in all.
    """
    return scan_states([values], first, lambda a, b: [combine(a[0], b[0])])[0]


def scan_states(state: State, first: Tensor, combine: Callable[[State, State], State]) -> State:
    """`scan_runs` of several tensors together."""
    total = first.shape[0]
    if total < 2:
        return [part.clone(memory_format=torch.contiguous_format) for part in state]

    def extend(before: State, rows: slice) -> State:
        own, starts = [part[rows] for part in state], along_rows(first[rows], state[0])
        return [torch.where(starts, *choice) for choice in zip(own, combine(before, own))]

    left, right, later = slice(0, total - 1, 2), slice(1, None, 2), slice(2, None, 2)
    pairs = scan_states(extend([part[left] for part in state], right), first[left] | first[right], combine)
    rest = extend([part[: (total - 1) // 2] for part in pairs], later)
    results = [part.new_empty(part.shape) for part in state]
    for result, part, odd, even in zip(results, state, pairs, rest):
        result[0], result[right], result[later] = part[0], odd, even
    return results
