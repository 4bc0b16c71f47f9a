"""The CPU back end: sequences of equal length form one dense batch.

Nothing is padded, and many short sequences take few calls. It reads the offsets on the host, so other devices
use it only for what their own kernels cannot do.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._layout.checks import checked_bounds
from . import dense
from .problem import Gradients, Problem, Sequences, empty_gradients, empty_results

# A batch is copied together, and should still be in the cache when the kernel reads it.
_ELEMENTS_PER_THREAD = 1 << 17


class _Rows(NamedTuple):
    """The rows of some sequences that all have one length."""

    starts: Tensor
    length: int
    rows: Tensor | slice

    @staticmethod
    def of(starts: Tensor, length: int) -> _Rows:
        if starts.shape[0] == 1:
            start = int(starts)
            return _Rows(starts, length, slice(start, start + length))
        return _Rows(starts, length, (starts[:, None] + torch.arange(length, device=starts.device)).view(-1))

    def read(self, x: Tensor) -> Tensor:
        """(rows, heads, ...) -> (sequences, heads, length, ...)"""
        x = x[self.rows] if isinstance(self.rows, slice) else x.index_select(0, self.rows)
        return x.unflatten(0, (-1, self.length)).transpose(1, 2)

    def write(self, x: Tensor, batch: Tensor) -> None:
        x[self.rows] = batch.transpose(1, 2).flatten(0, 1)


def forward(problem: Problem, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = empty_results(query, value)
    groups = list(_groups(problem, query, key))
    _clear_unless_covered([queries for queries, _ in groups], out, lse.T)
    for queries, keys in groups:
        batch = dense.forward(problem, queries.starts, queries.read(query), keys.read(key), keys.read(value))
        queries.write(out, batch[0])
        queries.write(lse.T, batch[1])
    return out, lse


def backward(
    problem: Problem, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor
) -> Gradients:
    grad_query, grad_key, grad_value = empty_gradients(query, key, value)
    groups = list(_groups(problem, query, key))
    _clear_unless_covered([queries for queries, _ in groups], grad_query)
    _clear_unless_covered([keys for _, keys in groups], grad_key, grad_value)
    for queries, keys in groups:
        inputs = queries.read(query), keys.read(key), keys.read(value)
        results = queries.read(out), queries.read(lse.T), queries.read(grad_out)
        batch = dense.backward(problem, queries.starts, *inputs, *results)
        queries.write(grad_query, batch[0])
        keys.write(grad_key, batch[1])
        keys.write(grad_value, batch[2])
    return grad_query, grad_key, grad_value


def _groups(problem: Problem, query: Tensor, key: Tensor) -> Iterator[tuple[_Rows, _Rows]]:
    """The queries and keys of batches of sequences with equal lengths, none of them 0."""
    is_self = problem.keys is problem.queries
    query_starts, query_lengths = bounds = _bounds(problem.queries, query.shape[0])
    key_starts, key_lengths = bounds if is_self else _bounds(problem.keys, key.shape[0])
    shapes, order = (query_lengths * 2**32 + key_lengths).sort(stable=True)
    shapes, counts = shapes.unique_consecutive(return_counts=True)
    sizes = counts.tolist()
    starts = zip(query_starts[order].split(sizes), key_starts[order].split(sizes))
    most_rows = _ELEMENTS_PER_THREAD * torch.get_num_threads() // (query.shape[1] * query.shape[2])
    for shape, both in zip(shapes.tolist(), starts):
        query_length, key_length = divmod(shape, 2**32)
        if not (query_length and key_length):
            continue
        size = max(most_rows // max(query_length, key_length), 1)
        for query_start, key_start in zip(*(start.split(size) for start in both)):
            queries = _Rows.of(query_start, query_length)
            yield queries, queries if is_self else _Rows.of(key_start, key_length)


def _bounds(sequences: Sequences, rows: int) -> tuple[Tensor, Tensor]:
    starts, ends = checked_bounds(sequences.offsets, sequences.lengths, rows)
    return starts, ends - starts


def _clear_unless_covered(groups: list[_Rows], *results: Tensor) -> None:
    if sum(group.starts.shape[0] * group.length for group in groups) < results[0].shape[0]:
        for result in results:
            result.zero_()
