"""What one pass over the rows computes: some folds, and then values that follow from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from ..._kernels.launch import Operand
from ..._layout.dtypes import accumulator
from .folds import Fold


class Member(NamedTuple):
    """One fold of a chain. In a template it prints as its name, which each of its variables starts with."""

    name: str
    fold: Fold
    dtype: torch.dtype  # Of what it folds.
    operands: tuple[str, ...] = ("values",)  # Triton folds the product of several.

    def __str__(self) -> str:
        return self.name

    @property
    def wide(self) -> torch.dtype:
        return accumulator(self.dtype)

    @property
    def identity(self) -> float:
        return self.fold.identity(self.wide)

    @property
    def empty(self) -> float:
        return self.fold.empty(self.dtype)

    @property
    def lowest(self) -> float:
        return torch.finfo(self.wide).min

    @property
    def parts(self) -> dict[str, torch.dtype]:
        return {f"{self}_{part}": self.dtype_of(part) for part in self.fold.parts}

    @property
    def results(self) -> dict[str, torch.dtype]:
        return {f"{self}_{result}": self.dtype_of(result) for result in self.fold.results}

    def dtype_of(self, part: str) -> torch.dtype:
        return self.fold.dtype_of(part, self.dtype)


class Chain(NamedTuple):
    """All operands have rows of one shape. Only compiled code has `dense` and `rows`, which read variables."""

    members: Sequence[Member]
    operands: Mapping[str, Operand]  # What the members fold. One of them is "values".
    results: Mapping[str, torch.dtype]  # The members' results and `dense` values that are stored.
    dense: Mapping[str, Operand] = MappingProxyType({})  # (B, ...), from the members' results.
    rows: Mapping[str, Operand] = MappingProxyType({})  # (N, ...), from `dense`, which is 0 in unused rows.

    @staticmethod
    def of(fold: Fold, values: Operand, dtype: torch.dtype | None = None) -> Chain:
        """One fold alone, with its results in `dtype`."""
        member = Member("m0", fold, values.dtype)
        return Chain(
            [member], {"values": values}, {name: dtype or own for name, own in member.results.items()}
        )

    @property
    def values(self) -> Operand:
        return self.operands["values"]

    def context(self) -> dict[str, Any]:
        return {
            "members": tuple(self.members),
            "results": tuple(self.results),
            "result_dtypes": tuple(self.results.values()),
            "dense": tuple(self.dense),
            "rows": tuple(self.rows),
        }
