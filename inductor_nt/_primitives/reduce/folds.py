"""The ways to fold a sequence's rows into one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._layout.dtypes import accumulator, extreme
from ..._layout.sequences import Sequences
from . import aten, gradients


class Fold(NamedTuple):
    text: str  # Its name in texts/, which has a file for each language.
    parts: tuple[str, ...]  # Of its state.
    results: tuple[str, ...] = ("value",)
    combine: str = "add"  # Or "mul", "max" or "min". The last two pass NaN on.
    # With "exp" an element weighs exp(element - peak). With "equal" it weighs 1 if it is the peak or NaN, else 0.
    weight: str | None = None
    # Elements come less an origin, so that a large mean costs no precision. It is the sequence's first or last
    # element, whichever is nearer to 0, since the other may be an outlier.
    shifted: bool = False
    aten: Callable[[Sequences, Tensor], Tensor] | None = None  # With this, ``segment_reduce`` takes its name.
    gradient: Callable[[Tensor, gradients.Saved], Tensor] | None = None

    def identity(self, accumulator: torch.dtype) -> float:
        if self.combine in ("max", "min"):
            return extreme(accumulator, highest=self.combine == "min")
        return int(self.combine == "mul")

    def empty(self, values: torch.dtype) -> float:
        """The results for an empty sequence of such values."""
        if self.text == "position":
            return 0
        if self.text == "plain" and self.combine in ("max", "min"):
            return extreme(values, highest=self.combine == "min", finite=True) + 0
        return self.identity(accumulator(values))

    def dtype_of(self, part: str, values: torch.dtype) -> torch.dtype:
        """Of a part or a result."""
        return torch.int64 if self.text == "position" and part != "peak" else accumulator(values)


_plain = partial(Fold, "plain", ("value",))
_weighted = partial(Fold, "weighted", ("peak", "weight"), combine="max")
_position = partial(Fold, "position", ("peak", "row"))

FOLDS = {
    "sum": _plain(aten=aten.sum_, gradient=gradients.of_sum),
    "prod": _plain(combine="mul", aten=aten.prod, gradient=gradients.of_prod),
    "amax": _plain(combine="max", aten=aten.amax, gradient=partial(gradients.of_extreme, largest=True)),
    "amin": _plain(combine="min", aten=aten.amin, gradient=partial(gradients.of_extreme, largest=False)),
    "argmax": _position(combine="max", aten=partial(aten.position, largest=True)),
    "argmin": _position(combine="min", aten=partial(aten.position, largest=False)),
    "logsumexp": _weighted(weight="exp", aten=aten.logsumexp, gradient=gradients.of_logsumexp),
    "softmax": _weighted(("peak", "weight"), weight="exp"),
    "ties": _weighted(("peak", "weight"), weight="equal"),
    "moments": Fold("moments", ("squares", "mean", "count"), ("squares", "mean"), shifted=True),
}
