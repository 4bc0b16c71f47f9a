"""What every back end is given.

A back end is a module with two functions::

    forward(problem, query, key, value) -> out, lse
    backward(problem, query, key, value, out, lse, grad_out) -> grad_query, grad_key, grad_value

Tensors are (rows, heads, width), not empty, with a last stride of 1. Results are contiguous. `lse` is
(heads, rows): the natural log of each softmax's denominator, and 0 for a row that sees no key. It means the
same on every back end, so the two passes need not use the same one. `forward` reports bad offsets.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._layout.checks import checked_bounds
from ..._layout.dtypes import accumulator

Gradients = tuple[Tensor, Tensor, Tensor]


class Sequences(NamedTuple):
    offsets: Tensor
    lengths: Tensor | None
    max_seqlen: int | None  # A hint, which may be wrong.


class Problem(NamedTuple):
    queries: Sequences
    keys: Sequences  # The very object `queries` in self-attention.
    causal: bool
    scale: float
    dropout_p: float
    seed: Tensor | None  # Present exactly when there is dropout.

    @property
    def batch(self) -> int:
        return self.queries.offsets.shape[0] - 1


def check_bounds(problem: Problem, query: Tensor, key: Tensor) -> None:
    checked_bounds(*problem.queries[:2], query.shape[0])
    if problem.keys is not problem.queries:
        checked_bounds(*problem.keys[:2], key.shape[0])


def empty_results(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    rows, heads, _ = query.shape
    out = query.new_empty((rows, heads, value.shape[2]))
    return out, query.new_empty((heads, rows), dtype=accumulator(query.dtype))


def empty_gradients(query: Tensor, key: Tensor, value: Tensor) -> Gradients:
    grad_query, grad_key, grad_value = (
        torch.empty_like(x, memory_format=torch.contiguous_format) for x in (query, key, value)
    )
    return grad_query, grad_key, grad_value
