"""The cases of ops along the ragged dim: folds and their chains, moves, scans, sorts and windows."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from .batch import Batch, Case, njt


def _folds(batch: Batch) -> Iterator[Case]:
    rows, lowest = batch.floats(batch.rows), torch.finfo(batch.dtype).min

    def amax(x: Tensor) -> Tensor:
        return x.amax(0) if len(x) else x.new_full(x.shape[1:], lowest)

    yield Case(
        "sum of a product, dynamic shapes",
        batch.floats(batch.rows, batch.rows),
        lambda offsets, x, y: njt(x * y, offsets).sum(1),
        lambda x, y: torch.stack(batch.each(lambda each: each.sum(0), x * y)),
        lambda mask, x, y: (x * y * mask).sum(1),
        dynamic=True,
    )
    yield Case(
        "amax",
        rows,
        lambda offsets, x: njt(x, offsets).amax(1),
        lambda x: torch.stack(batch.each(amax, x)),
        lambda mask, x: x.masked_fill(~mask, lowest).amax(1),
    )
    yield Case(
        "softmax",
        rows,
        lambda offsets, x: njt(x, offsets).softmax(1).values(),
        lambda x: torch.cat(batch.each(lambda each: each.softmax(0), x)),
        lambda mask, x: x.masked_fill(~mask, lowest).softmax(1),
    )


def _chains(batch: Batch) -> Iterator[Case]:
    rows, total = batch.floats(batch.rows), batch.total

    def standardise(offsets: Tensor, x: Tensor) -> Tensor:
        scale = (ops.var(x, offsets, correction=0) + 1).rsqrt()
        return (x - ops.broadcast(ops.mean(x, offsets), offsets, total)) * ops.broadcast(
            scale, offsets, total
        )

    def standardise_dense(mask: Tensor, x: Tensor) -> Tensor:
        count = mask.sum(-2, keepdim=True)
        centred = (x - (x * mask).sum(-2, keepdim=True) / count) * mask
        return centred * (centred.square().sum(-2, keepdim=True) / count + 1).rsqrt()

    def pool(offsets: Tensor, x: Tensor, query: Tensor) -> Tensor:
        scores = (x * ops.broadcast(query, offsets, total)).sum(-1, keepdim=True) / batch.width
        return ops.sum(ops.softmax(scores, offsets) * x, offsets)

    def pool_dense(mask: Tensor, x: Tensor, query: Tensor) -> Tensor:
        scores = (x * query.unsqueeze(-2)).sum(-1, keepdim=True) / batch.width
        return (scores.masked_fill(~mask, torch.finfo(x.dtype).min).softmax(-2) * x).sum(-2)

    def all_of(x: Tensor) -> Tensor:
        return torch.ones(len(x), 1, dtype=torch.bool)

    yield Case(
        "standardise",
        rows,
        standardise,
        lambda x: torch.cat(batch.each(lambda each: standardise_dense(all_of(each), each), x)),
        standardise_dense,
    )
    yield Case(
        "argmax",
        rows,
        lambda offsets, x: ops.argmax(x, offsets).to(x.dtype),
        lambda x: torch.stack(
            batch.each(lambda each: F.pad(each, (0, 0, 0, 1), value=-99).argmax(0), x)
        ).double(),
        lambda mask, x: x.masked_fill(~mask, -torch.inf).argmax(1).to(x.dtype),
    )
    yield Case(
        "attention with one query",
        batch.floats(batch.rows, (batch.size, batch.width)),
        pool,
        lambda x, queries: torch.stack(
            [pool_dense(all_of(each), each, query) for each, query in zip(x.split(batch.lengths), queries)]
        ),
        pool_dense,
    )


def _moves(batch: Batch) -> Iterator[Case]:
    shorter = sum(max(length - 1, 0) for length in batch.lengths)
    yield Case(
        "diff",
        batch.floats(batch.rows),
        lambda offsets, x: ops.diff(x, offsets, total=shorter)[0],
        lambda x: torch.cat(batch.each(lambda each: each[1:] - each[:-1], x)),
        lambda mask, x: x.diff(dim=1),
    )
    # The last sequence is left out, and the first is chosen often enough for its gradient to have partial sums.
    picks = [*reversed(range(batch.size - 1)), *[0] * 40]
    chosen = sum(batch.lengths[b] for b in picks)
    yield Case(
        "index_select",
        lambda: [*batch.floats(batch.rows)(), torch.tensor(picks)],
        lambda offsets, x, index: ops.index_select(x, offsets, index, total=chosen)[0],
        lambda x, index: torch.cat(operator.itemgetter(*picks)(x.split(batch.lengths))),
    )


def _scans(batch: Batch) -> Iterator[Case]:
    yield Case(
        "cumsum",
        batch.floats(batch.rows),
        lambda offsets, x: njt(x, offsets).cumsum(1).values(),
        lambda x: torch.cat(batch.each(lambda each: each.cumsum(0), x)),
        lambda mask, x: x.cumsum(1),
    )
    yield Case(
        "logcumsumexp",
        batch.floats(batch.rows),
        lambda offsets, x: ops.logcumsumexp(x, offsets),
        lambda x: torch.cat(batch.each(lambda each: each.logcumsumexp(0), x)),
        lambda mask, x: x.logcumsumexp(1),
    )


def _order(batch: Batch) -> Iterator[Case]:
    yield Case(
        "sort",
        batch.floats((batch.total, 1)),
        lambda offsets, x: ops.sort(x, offsets)[0],
        lambda x: torch.cat(batch.each(lambda each: each.sort(dim=0, stable=True)[0], x)),
        lambda mask, x: x.masked_fill(~mask, torch.inf).sort(1)[0],
    )


def _windows(batch: Batch) -> Iterator[Case]:
    def case(name: str, taps: int, padding: int) -> Case:
        total, width = batch.total + (2 * padding - taps + 1) * batch.size, batch.width

        def convolve(x: Tensor, weight: Tensor) -> Tensor:
            """A zero more than it takes, since the dense op refuses an empty result."""
            return F.conv1d(F.pad(x.mT, (padding, padding + 1)), weight, groups=width).mT[..., :-1, :]

        return Case(
            name,
            batch.floats(batch.rows, (width, 1, taps)),
            lambda offsets, x, weight: ops.conv1d(
                x, offsets, weight, padding=padding, groups=width, total=total
            )[0],
            lambda x, weight: torch.cat(batch.each(lambda each: convolve(each, weight), x)),
            lambda mask, x, weight: convolve(x, weight),
        )

    yield case("depthwise conv1d", 3, 2)
    yield case("conv1d of 31 taps", 31, 15)


FAMILIES = (_folds, _chains, _moves, _scans, _order, _windows)
