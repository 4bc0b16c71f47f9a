"""Sums of rows that are gathered from a table. Only the rewrite of ``embedding_bag`` calls it, after autograd."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._layout.checks import check_jagged
from ..._layout.dtypes import accumulator
from ..gather.op import gather_rows
from ..guards.op import require
from ..library import define
from ..reduce.op import segment_reduce
from ..row_ids.op import inside

BAD_INDEX = "embedding_bag: an index is negative, or not below the number of embeddings"


def checked_rows(table: Tensor, rows: Tensor) -> Tensor:
    return require(rows, rows < table.shape[0], None, "RuntimeError", BAD_INDEX)


def _fake(table: Tensor, rows: Tensor, weights: Tensor | None, offsets: Tensor, strict: bool) -> Tensor:
    check_jagged(rows, offsets, None)
    return table.new_empty(offsets.shape[0] - 1, table.shape[1], dtype=accumulator(table.dtype))


def _eager(table: Tensor, rows: Tensor, weights: Tensor | None, offsets: Tensor, strict: bool) -> Tensor:
    if strict:
        rows = torch.where(inside(offsets, None, len(rows)), rows.masked_fill(rows < 0, len(table)), -1)
    terms = gather_rows(table, checked_rows(table, rows), False).to(accumulator(table.dtype))
    terms = terms if weights is None else terms * weights[:, None]
    return segment_reduce(terms, offsets, None, "sum", terms.dtype)


# (V, D), (N,), (N,) -> (B, D), in float32 or wider: each sequence's sum of ``table[row] * weight``. A negative row
# counts as zeros, and must have a finite weight. One past the end of the table is an error. With `strict` so is a
# negative one, and rows outside every sequence are not looked at.
bag_sum = define(
    "bag_sum(Tensor table, Tensor rows, Tensor? weights, Tensor offsets, bool strict) -> Tensor",
    eager=_eager,
    fake=_fake,
)
