"""The mods and the window of a dense batch, evaluated in ATen ops for one block of scores at a time."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._layout.dtypes import accumulator
from .call import Call
from .mods.evaluate import Evaluator
from .mods.formula import Formula
from .mods.terms import Term

_MOST_SHARED = 1 << 24  # Elements of a bias that is computed once for all sequences.


class Block(NamedTuple):
    sequences: slice
    queries: slice
    keys: slice

    def of_queries(self, x: Tensor) -> Tensor:
        return x[self.sequences, :, self.queries]

    def of_keys(self, x: Tensor) -> Tensor:
        return x[self.sequences, :, self.keys]


@functools.lru_cache(maxsize=256)
def _addends(score: Term) -> tuple[Term, ...] | None:
    """What is added to the score, or None if more is done to it."""
    if score.op != "add":
        return () if score.op == "score" else None
    bias, rest = sorted(score.args, key=lambda term: "score" in term.uses)
    found = None if "score" in bias.uses else _addends(rest)
    return None if found is None else (*found, bias)


class Masks:
    """For sequences of so many queries and keys."""

    def __init__(
        self, call: Call, formula: Formula | None, sequences: Tensor, queries: int, keys: int
    ) -> None:
        self.call, self.formula, self.sequences, self.lengths = call, formula, sequences, (queries, keys)
        self.has_window = call.left is not None or call.right is not None
        shift = keys - queries if call.align_end else 0
        # Query i sees keys i + lowest to i + highest.
        self.lowest = -queries if call.left is None else max(shift - call.left, -queries)
        self.highest = keys if call.right is None else min(shift + call.right, keys)
        self.addends = () if formula is None else _addends(formula.score)

    @functools.cached_property
    def shared_bias(self) -> Tensor | None:
        """The whole bias, if each shorter sequence's is a corner of it."""
        if self.formula is None or self.has_window:
            return None
        uses = self.formula.score.uses | (self.formula.mask or self.formula.score).uses
        count = self.lengths[0] * self.lengths[1] * (self.call.query.shape[1] if "head" in uses else 1)
        if "sequence" in uses or count > _MOST_SHARED:
            return None
        return self.bias(Block(slice(1), *(slice(0, length) for length in self.lengths))).expand(
            -1, -1, *self.lengths
        )

    def evaluator(self, block: Block) -> Evaluator:
        return Evaluator(
            self.call.mods, self.sequences[block.sequences], self.call.query.shape[1], *block[1:]
        )

    def seen(self, block: Block, evaluate: Evaluator) -> Tensor | None:
        """None if every key is."""
        _, queries, keys = block
        height, width, corner = (
            queries.stop - queries.start,
            keys.stop - keys.start,
            queries.start - keys.start,
        )
        seen = None if self.formula is None or self.formula.mask is None else evaluate(self.formula.mask)
        if corner + self.lowest > 1 - height or corner + self.highest < width - 1:
            band = self.sequences.new_ones((height, width), dtype=torch.bool)
            band = band.triu_(corner + self.lowest).tril_(corner + self.highest)
            seen = band if seen is None else seen & band
        return seen

    def bias(self, block: Block) -> Tensor:
        """For mods that only add to the scores or mask them."""
        evaluate = self.evaluator(block)
        addends = [evaluate(term) for term in self.addends or ()]
        bias = (
            sum(addends[1:], addends[0])
            if addends
            else self.sequences.new_zeros((), dtype=accumulator(self.call.query.dtype))
        )
        if (seen := self.seen(block, evaluate)) is not None:
            bias = torch.where(seen, bias, -torch.inf)
        bias = bias[(None,) * (4 - bias.dim())]
        return bias if bias.stride(3) == 1 else bias.contiguous()
