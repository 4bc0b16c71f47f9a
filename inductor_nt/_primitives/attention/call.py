"""The arguments of the operator, by name, as every back end gets them.

Tensors are (rows, heads, width), and results are contiguous. `lse` is (heads, rows): the natural log of each
softmax's denominator, -inf for a query that sees no key, and 0 in unused rows and where there is no softmax. It
means the same on every back end, so the two passes need not use the same one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._layout.dtypes import accumulator
from ..._layout.sequences import Size
from .mods.program import Mods

SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor offsets, Tensor? lengths, Tensor? key_offsets, "
    "Tensor? key_lengths, Tensor? seed, Tensor[] captured, SymInt[] sizes, str program, SymInt? max_seqlen, "
    "SymInt? key_max_seqlen, SymInt? left, SymInt? right, bool align_end, bool softmax, float? scale, "
    "float dropout_p"
)


class Call(NamedTuple):
    """In the order of `SCHEMA`. While compiling, the tensors are IR nodes."""

    query: Tensor
    key: Tensor
    value: Tensor
    offsets: Tensor
    lengths: Tensor | None
    key_offsets: Tensor | None  # Without them, the keys are laid out like the queries.
    key_lengths: Tensor | None
    seed: Tensor | None  # Two int32 words, for dropout.
    captured: list[Tensor]
    sizes: list[Size]
    program: str
    max_seqlen: Size | None  # Hints, which may be wrong.
    key_max_seqlen: Size | None
    # Query i sees keys i - left to i + right. With `align_end`, i counts so that the last query is at the last key.
    left: Size | None
    right: Size | None
    align_end: bool
    softmax: bool
    scale: float | None
    dropout_p: float

    @property
    def mods(self) -> Mods:
        return Mods(self.program, self.captured, self.sizes)

    @property
    def factor(self) -> float:
        """On the scores."""
        return 1 / math.sqrt(self.query.shape[2]) if self.scale is None else self.scale

    @property
    def is_plain(self) -> bool:
        """Whether PyTorch's flash kernels can compute the weights, given a mask."""
        # They scale after they have masked with -inf, which only a positive scale leaves intact.
        return (
            self.softmax
            and self.dropout_p == 0
            and self.factor > 0
            and bool(self.query.shape[2] == self.value.shape[2])
        )

    @property
    def is_unmasked_or_causal(self) -> bool:
        return not self.program and self.left is None and self.right in (None, 0)

    def empty_results(self) -> list[Tensor]:
        rows, heads, _ = self.query.shape
        out = self.query.new_empty((rows, heads, self.value.shape[2]))
        return [out, out.new_empty((heads, rows), dtype=accumulator(out.dtype))]

    def empty_gradients(self, copies: Sequence[int]) -> list[Tensor]:
        """Of query, key and value, and then of the captured tensors that have any copies."""
        wide = accumulator(self.query.dtype)
        inputs = [x.new_empty(x.shape) for x in (self.query, self.key, self.value)]
        return inputs + [x.new_empty((n, *x.shape), dtype=wide) for x, n in zip(self.captured, copies) if n]


class Backward(NamedTuple):
    """The backward operator's arguments, ahead of those of `Call`."""

    grad_out: Tensor
    grad_lse: Tensor | None
    out: Tensor
    lse: Tensor
    # The gradient of each captured tensor comes as this many partial sums, or not at all. Atomic additions to
    # one small table would queue up.
    copies: list[int]


BACKWARD_SCHEMA = f"Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, int[] copies, {SCHEMA}"


def split(arguments: Sequence[Any]) -> tuple[Call, Backward]:
    """The backward operator's arguments."""
    count = len(Backward._fields)
    return Call(*arguments[count:]), Backward(*arguments[:count])
