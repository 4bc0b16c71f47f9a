"""The ways to fold a sequence's rows into one. Each back end's templates spell out `combine` and `weight`."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .._layout.dtypes import extreme


class Fold(NamedTuple):
    combine: str  # "add", "mul", "max" or "min". The last two pass NaN on.
    # A paired fold keeps a peak, by "max", and the sum of each element's weight against that peak. With "exp"
    # the weight is exp(element - peak). With "equal" it is 1 for an element that is the peak or NaN, else 0.
    weight: str | None = None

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
    "sum": Fold("add"),
    "prod": Fold("mul"),
    "amax": Fold("max"),
    "amin": Fold("min"),
    "softmax": Fold("max", "exp"),
    "ties": Fold("max", "equal"),
}
