"""The ATen form: sequences of equal length make one dense batch, which blocks.py computes.

Nothing is padded, and many short sequences take few calls. It reads the offsets on the host, so GPUs use it only
for what their own kernels cannot do.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._layout.checks import checked_bounds
from .blocks import Batch
from .call import Backward, Call
from .masks import Masks
from .mods.formula import FAULT, OUT_OF_RANGE, Limits, formula_of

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
        return x.unflatten(0, (self.starts.shape[0], self.length)).transpose(1, 2)

    def write(self, x: Tensor, batch: Tensor) -> None:
        x[self.rows] = batch.transpose(1, 2).flatten(0, 1)


class _Group(NamedTuple):
    sequences: Tensor
    queries: _Rows
    keys: _Rows

    def batch(self, longest: Masks) -> Batch:
        call = longest.call
        masks = Masks(call, longest.formula, self.sequences, self.queries.length, self.keys.length)
        inputs = self.queries.read(call.query), self.keys.read(call.key), self.keys.read(call.value)
        return Batch(masks, longest, self.queries.starts, *inputs)


def forward(call: Call) -> list[Tensor]:
    out, lse = call.empty_results()
    groups = list(_groups(call))
    longest = _longest(call, groups)
    _clear_unless_covered([group.queries for group in groups], out, lse.T)
    for group in groups:
        results = group.batch(longest).forward()
        group.queries.write(out, results[0])
        group.queries.write(lse.T, results[1])
    if longest.formula is not None and longest.formula.can_fault and (lse == FAULT).any():
        raise RuntimeError(OUT_OF_RANGE)
    return [out, lse]


def backward(call: Call, given: Backward) -> list[Tensor]:
    grads = grad_query, grad_key, grad_value, *partials = call.empty_gradients(given.copies)
    groups = list(_groups(call))
    longest = _longest(call, groups)
    _clear_unless_covered([group.queries for group in groups], grad_query)
    _clear_unless_covered([group.keys for group in groups], grad_key, grad_value)
    wanted = (number for number, count in enumerate(given.copies) if count)
    targets = {number: partial.zero_()[0] for number, partial in zip(wanted, partials)}
    for group in groups:
        read = group.queries.read
        grad_lse = None if given.grad_lse is None else read(given.grad_lse.T)
        dense = Backward(read(given.grad_out), grad_lse, read(given.out), read(given.lse.T), given.copies)
        results = group.batch(longest).backward(dense, targets)
        group.queries.write(grad_query, results[0])
        group.keys.write(grad_key, results[1])
        group.keys.write(grad_value, results[2])
    return grads


def _longest(call: Call, groups: list[_Group]) -> Masks:
    queries = max((group.queries.length for group in groups), default=0)
    keys = max((group.keys.length for group in groups), default=0)
    limits = Limits(tuple(call.sizes), call.offsets.shape[0] - 1, call.query.shape[1], queries, keys)
    formula = formula_of(call.program, limits) if call.program and groups else None
    return Masks(call, formula, call.offsets, queries, keys)


def _groups(call: Call) -> Iterator[_Group]:
    """Batches of sequences with equal lengths, that have any queries."""
    query_starts, query_ends = key_starts, key_ends = checked_bounds(
        call.offsets, call.lengths, call.query.shape[0]
    )
    if call.key_offsets is not None:
        key_starts, key_ends = checked_bounds(call.key_offsets, call.key_lengths, call.key.shape[0])
    shapes, order = ((query_ends - query_starts) * 2**32 + (key_ends - key_starts)).sort(stable=True)
    shapes, counts = shapes.unique_consecutive(return_counts=True)
    members = torch.stack([order, query_starts[order], key_starts[order]]).split(counts.tolist(), 1)
    row_size = call.query.shape[1] * call.query.shape[2]
    for shape, equal in zip(shapes.tolist(), members):
        query_length, key_length = divmod(shape, 2**32)
        if not (query_length and row_size):
            continue
        most_rows = _ELEMENTS_PER_THREAD * torch.get_num_threads() // row_size
        for sequences, starts, others in equal.split(max(most_rows // max(query_length, key_length), 1), 1):
            queries = _Rows.of(starts, query_length)
            keys = queries if call.key_offsets is None else _Rows.of(others, key_length)
            yield _Group(sequences, queries, keys)


def _clear_unless_covered(groups: list[_Rows], *results: Tensor) -> None:
    if sum(group.starts.shape[0] * group.length for group in groups) < results[0].shape[0]:
        for result in results:
            result.zero_()
