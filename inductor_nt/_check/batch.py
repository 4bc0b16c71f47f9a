"""The sizes that a case runs at, and what a case is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Inputs = Callable[[], Sequence[Tensor]]


class Batch(NamedTuple):
    lengths: tuple[int, ...]
    width: int
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return len(self.lengths)

    @property
    def total(self) -> int:
        return sum(self.lengths)

    @property
    def longest(self) -> int:
        return max(self.lengths)

    @property
    def rows(self) -> tuple[int, int]:
        return self.total, self.width

    def offsets(self) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(self.lengths)])

    def floats(self, *shapes: tuple[int, ...]) -> Inputs:
        return lambda: [torch.randn(shape, dtype=self.dtype).requires_grad_() for shape in shapes]

    def each(self, function: Callable[..., Tensor], *values: Tensor) -> list[Tensor]:
        return [function(*sequences) for sequences in zip(*(rows.split(self.lengths) for rows in values))]

    def pad(self, values: Tensor, padding: Any = 0) -> Tensor:
        def padded(rows: Tensor) -> Tensor:
            return torch.cat([rows, rows.new_full((self.longest - len(rows), *rows.shape[1:]), padding)])

        return torch.stack(self.each(padded, values))

    def unpad(self, padded: Tensor) -> Tensor:
        return torch.cat([rows[:length] for rows, length in zip(padded, self.lengths)])

    def padded_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """What `Case.padded` takes: a (B, S, 1) mask of the real rows, then the inputs, with rows padded by zeros."""
        mask = torch.ones(self.total, 1, dtype=torch.bool)
        return [self.pad(x) if len(x) == self.total else x for x in (mask, *inputs)]


class Case(NamedTuple):
    name: str
    inputs: Inputs  # On the CPU. Gradients are checked for those that require one.
    program: Callable[..., Tensor]  # (offsets, *inputs)
    reference: Callable[..., Tensor]  # (*inputs), with floats widened to float64.
    padded: Callable[..., Tensor] | None = None  # The same in dense ops, for comparing speed.
    dynamic: bool = False
    unpads: bool = False  # The program is a padded model, and `unpad` stands in for ``torch.compile``.
    batch: Batch = Batch((), 0, torch.float32)  # `cases` fills it in.


def njt(values: Tensor, offsets: Tensor) -> Any:
    return torch.nested.nested_tensor_from_jagged(values, offsets)


# An empty sequence, a single row, and one that spans several tiles.
SMALL = Batch((3, 0, 1, 600, 17, 64), 16, torch.float32)
