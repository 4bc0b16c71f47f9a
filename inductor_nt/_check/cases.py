"""One short program for each kind of kernel, and what it means for sequences taken one at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops

# An empty sequence, a single row, and one that spans several tiles.
LENGTHS = (3, 0, 1, 600, 17, 64)
_B, _N, _S, _D = len(LENGTHS), sum(LENGTHS), max(LENGTHS), 16


class Case(NamedTuple):
    name: str
    inputs: Callable[[], Sequence[Tensor]]  # On the CPU. Gradients are checked for those that require one.
    program: Callable[..., Tensor]  # (offsets, *inputs)
    reference: Callable[..., Tensor]  # (*inputs), with floats widened to float64.
    dynamic: bool = False


def offsets() -> Tensor:
    return torch.tensor([0, *itertools.accumulate(LENGTHS)])


def _floats(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Callable[[], list[Tensor]]:
    return lambda: [torch.randn(shape, dtype=dtype).requires_grad_() for shape in shapes]


def _njt(values: Tensor, offsets: Tensor) -> Any:
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def _each(function: Callable[..., Tensor], *values: Tensor) -> list[Tensor]:
    return [function(*sequences) for sequences in zip(*(rows.split(LENGTHS) for rows in values))]


def _padded(values: Tensor, padding: Any) -> Tensor:
    return torch.stack(_each(lambda x: torch.cat([x, x.new_full((_S - len(x), _D), padding)]), values))


def _padding(name: str, inputs: Callable[[], Sequence[Tensor]], padding: Any) -> Case:
    def program(offsets: Tensor, values: Tensor) -> Tensor:
        return _njt(values, offsets).to_padded_tensor(padding, (_B, _S, _D))

    return Case(name, inputs, program, lambda values: _padded(values, padding))


def _amax(sequence: Tensor) -> Tensor:
    return sequence.amax(0) if len(sequence) else sequence.new_full((_D,), torch.finfo(torch.float32).min)


def _attention(offsets: Tensor, *inputs: Tensor) -> Tensor:
    query, key, value = (_njt(rows, offsets).transpose(1, 2) for rows in inputs)
    return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).values()


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = torch.einsum("qhd,khd->hqk", query, key) / _D**0.5
    future = torch.ones(len(query), len(key), dtype=torch.bool).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), value)


def _scatter_inputs() -> list[Tensor]:
    return [torch.zeros(40, 8, dtype=torch.float16), torch.randperm(40)[:9], torch.randn(9, 4)]


def _scatter(destination: Tensor, rows: Tensor, source: Tensor) -> Tensor:
    destination[:9, ::2] = source
    destination[:, 1::2][rows] = source.to(destination.dtype)
    return destination


CASES = (
    _padding("pad float32", _floats((_N, _D)), -1.5),
    _padding("pad bool", lambda: [torch.rand(_N, _D) < 0.5], True),
    _padding("pad int64", lambda: [torch.randint(2**62, (_N, _D))], -(2**53) - 1),
    Case(
        "unpad bfloat16",
        _floats((_B, _S, _D), dtype=torch.bfloat16),
        lambda offsets, padded: ops.from_padded(padded, offsets, _N),
        lambda padded: torch.cat([rows[:length] for rows, length in zip(padded, LENGTHS)]),
    ),
    Case(
        "sum of a product, dynamic shapes",
        _floats((_N, _D), (_N, _D)),
        lambda offsets, x, y: _njt(x * y, offsets).sum(1),
        lambda x, y: torch.stack(_each(lambda rows: rows.sum(0), x * y)),
        dynamic=True,
    ),
    Case(
        "amax",
        _floats((_N, _D)),
        lambda offsets, x: _njt(x, offsets).amax(1),
        lambda x: torch.stack(_each(_amax, x)),
    ),
    Case(
        "softmax",
        _floats((_N, _D)),
        lambda offsets, x: _njt(x, offsets).softmax(1).values(),
        lambda x: torch.cat(_each(lambda rows: rows.softmax(0), x)),
    ),
    Case(
        "cumsum",
        _floats((_N, _D)),
        lambda offsets, x: _njt(x, offsets).cumsum(1).values(),
        lambda x: torch.cat(_each(lambda rows: rows.cumsum(0), x)),
    ),
    Case(
        "matmul",  # Its gradient is the contraction over the ragged dim.
        _floats((_N, _D), (_B, _D, 24)),
        lambda offsets, x, dense: torch.bmm(_njt(x, offsets), dense).values(),
        lambda x, dense: torch.cat([rows @ matrix for rows, matrix in zip(x.split(LENGTHS), dense)]),
    ),
    Case(
        "causal attention",
        _floats(*[(_N, 2, _D)] * 3),
        _attention,
        lambda *inputs: torch.cat(_each(_attend, *inputs)),
    ),
    Case("casting scatter", _scatter_inputs, lambda offsets, *inputs: _scatter(*inputs), _scatter),
)
