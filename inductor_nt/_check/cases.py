"""One short program for each kind of kernel, and what it means for sequences taken one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from .batch import SMALL, Batch, Case, Inputs


def _njt(values: Tensor, offsets: Tensor) -> Any:
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def _conversions(batch: Batch) -> Iterator[Case]:
    shape, total = (batch.size, batch.longest, batch.width), batch.total

    def padding(name: str, inputs: Inputs, value: Any) -> Case:
        return Case(
            name,
            inputs,
            lambda offsets, values: _njt(values, offsets).to_padded_tensor(value, shape),
            lambda values: batch.pad(values, value),
        )

    yield padding("pad floats", batch.floats(batch.rows), -1.5)
    yield padding("pad bool", lambda: [torch.rand(batch.rows) < 0.5], True)
    yield padding("pad int64", lambda: [torch.randint(2**62, batch.rows)], -(2**53) - 1)
    yield Case(
        "from_padded bfloat16",
        batch._replace(dtype=torch.bfloat16).floats(shape),
        lambda offsets, padded: ops.from_padded(padded, offsets, total),
        batch.unpad,
    )


def _folds(batch: Batch) -> Iterator[Case]:
    rows, lowest = batch.floats(batch.rows), torch.finfo(batch.dtype).min

    def amax(x: Tensor) -> Tensor:
        return x.amax(0) if len(x) else x.new_full(x.shape[1:], lowest)

    yield Case(
        "sum of a product, dynamic shapes",
        batch.floats(batch.rows, batch.rows),
        lambda offsets, x, y: _njt(x * y, offsets).sum(1),
        lambda x, y: torch.stack(batch.each(lambda each: each.sum(0), x * y)),
        lambda mask, x, y: (x * y * mask).sum(1),
        dynamic=True,
    )
    yield Case(
        "amax",
        rows,
        lambda offsets, x: _njt(x, offsets).amax(1),
        lambda x: torch.stack(batch.each(amax, x)),
        lambda mask, x: x.masked_fill(~mask, lowest).amax(1),
    )
    yield Case(
        "softmax",
        rows,
        lambda offsets, x: _njt(x, offsets).softmax(1).values(),
        lambda x: torch.cat(batch.each(lambda each: each.softmax(0), x)),
        lambda mask, x: x.masked_fill(~mask, lowest).softmax(1),
    )


def _scans(batch: Batch) -> Iterator[Case]:
    yield Case(
        "cumsum",
        batch.floats(batch.rows),
        lambda offsets, x: _njt(x, offsets).cumsum(1).values(),
        lambda x: torch.cat(batch.each(lambda each: each.cumsum(0), x)),
        lambda mask, x: x.cumsum(1),
    )


def _products(batch: Batch) -> Iterator[Case]:
    yield Case(
        "matmul",  # Its gradient is the contraction over the ragged dim.
        batch.floats(batch.rows, (batch.size, batch.width, batch.width * 3 // 2)),
        lambda offsets, x, dense: torch.bmm(_njt(x, offsets), dense).values(),
        lambda x, dense: torch.cat([each @ matrix for each, matrix in zip(x.split(batch.lengths), dense)]),
        lambda mask, x, dense: x @ dense,
    )


def _attention(batch: Batch) -> Iterator[Case]:
    def causal(*inputs: Any) -> Any:
        query, key, value = (x.transpose(-3, -2) for x in inputs)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(-3, -2)

    yield Case(
        "causal attention",
        batch.floats(*[(batch.total, 2, batch.width)] * 3),
        lambda offsets, *inputs: causal(*(_njt(x, offsets) for x in inputs)).values(),
        lambda *inputs: torch.cat(batch.each(causal, *inputs)),
        lambda mask, *inputs: causal(*inputs),
    )


def _plain(batch: Batch) -> Iterator[Case]:
    def bag(offsets: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        return F.embedding_bag(ids, table, offsets, mode="sum", include_last_offset=True)

    yield Case(
        "embedding_bag",
        lambda: [*batch.floats((1000, batch.width))(), torch.randint(1000, (batch.total,))],
        bag,
        lambda table, ids: torch.stack(batch.each(lambda each: table[each].sum(0), ids)),
        lambda mask, table, ids: (table[ids] * mask).sum(1),
    )


def _scatters(batch: Batch) -> Iterator[Case]:
    count, width = batch.total // 4, batch.width

    def inputs() -> list[Tensor]:
        destination = torch.zeros(batch.total, 2 * width, dtype=torch.float16)
        return [destination, torch.randperm(batch.total)[:count], torch.randn(count, width)]

    def scatter(destination: Tensor, rows: Tensor, source: Tensor) -> Tensor:
        destination[:count, ::2] = source
        destination[:, 1::2][rows] = source.to(destination.dtype)
        return destination

    yield Case("casting scatter", inputs, lambda offsets, *given: scatter(*given), scatter)


_FAMILIES: tuple[Callable[[Batch], Iterator[Case]], ...] = (
    _conversions,
    _folds,
    _scans,
    _products,
    _attention,
    _plain,
    _scatters,
)


def cases(batch: Batch = SMALL) -> dict[str, Case]:
    return {case.name: case._replace(batch=batch) for family in _FAMILIES for case in family(batch)}
