"""The ways to fold a sequence's rows into one. The fold templates spell out each `combine` and `weight`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._layout.dtypes import extreme
from ..._layout.sequences import Sequences
from . import aten, gradients


class Fold(NamedTuple):
    combine: str  # "add", "mul", "max" or "min". The last two pass NaN on.
    # A paired fold keeps a peak, by "max", and the sum of each element's weight against that peak. With "exp"
    # the weight is exp(element - peak). With "equal" it is 1 for an element that is the peak or NaN, else 0.
    weight: str | None = None
    # With these two, ``segment_reduce`` takes the fold by its name.
    aten: Callable[[Sequences, Tensor], Tensor] | None = None
    gradient: Callable[[Tensor, gradients.Saved], Tensor] | None = None

    @property
    def paired(self) -> bool:
        return self.weight is not None

    def identity(self, accumulator: torch.dtype) -> float:
        if self.combine in ("max", "min"):
            return extreme(accumulator, highest=self.combine == "min")
        return int(self.combine == "mul")

    def empty(self, values: torch.dtype) -> float:
        """The result for an empty sequence of such values, if the fold is not paired."""
        if self.combine in ("max", "min"):
            return extreme(values, highest=self.combine == "min", finite=True) + 0
        return self.identity(values)


FOLDS = {
    "sum": Fold("add", None, aten.sum_, gradients.of_sum),
    "prod": Fold("mul", None, aten.prod, gradients.of_prod),
    "amax": Fold("max", None, aten.amax, partial(gradients.of_extreme, largest=True)),
    "amin": Fold("min", None, aten.amin, partial(gradients.of_extreme, largest=False)),
    "logsumexp": Fold("max", "exp", aten.logsumexp, gradients.of_logsumexp),
    "ties": Fold("max", "equal"),
}
