"""The scans other than a sum. Each is written once, and evaluated on tensors or spelled out for a kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._layout.dtypes import extreme

# Tensors, or expressions of a kernel. The `math` of a rule is torch, or a `text.Spelling`.
State = Sequence[Any]


class Scan(NamedTuple):
    identity: Callable[[torch.dtype], State]  # For an accumulator of this dtype.
    enter: Callable[..., State]  # (math, position, an element of each operand) -> the state of that row alone
    combine: Callable[[Any, State, State], State]  # (math, earlier, later). It is associative.
    result: Callable[[Any, State], Any] = lambda math, state: state[-1]
    is_position: bool = False  # The last part of the state, and the result, are int64.

    def dtypes(self, wide: torch.dtype) -> list[torch.dtype]:
        return [wide, torch.int64] if self.is_position else [wide] * len(self.identity(wide))


def _extreme(largest: bool) -> Scan:
    def combine(math: Any, a: State, b: State) -> State:
        return [math.where((b[0] > a[0] if largest else b[0] < a[0]) | math.isnan(b[0]), b[0], a[0])]

    return Scan(lambda dtype: [extreme(dtype, not largest)], lambda math, position, x: [x], combine)


def _place_of_extreme(largest: bool) -> Scan:
    """As in torch, the last of equal elements wins, and NaN beats any number."""
    reaches = operator.ge if largest else operator.le

    def combine(math: Any, a: State, b: State) -> State:
        wins = (reaches(b[0], a[0]) | math.isnan(b[0])) & (b[1] >= 0)
        return [math.where(wins, later, earlier) for earlier, later in zip(a, b)]

    return Scan(
        lambda dtype: [extreme(dtype, not largest), -1],
        lambda math, position, x: [x, position],
        combine,
        is_position=True,
    )


def _add_exponentials(math: Any, a: State, b: State) -> State:
    """A state is a peak, and the sum of exp(element - peak). An infinite peak must not be taken from itself."""
    peak = math.where(b[0] > a[0], b[0], a[0])
    earlier, later = (math.where(x[0] == peak, x[1], x[1] * math.exp(x[0] - peak)) for x in (a, b))
    return [peak, earlier + later]


SCANS = {
    "prod": Scan(lambda dtype: [1], lambda math, position, x: [x], lambda math, a, b: [a[0] * b[0]]),
    "amax": _extreme(True),
    "amin": _extreme(False),
    "argmax": _place_of_extreme(True),
    "argmin": _place_of_extreme(False),
    "logsumexp": Scan(
        lambda dtype: [extreme(dtype, False), 0],
        lambda math, position, x: [x, math.ones_like(x)],
        _add_exponentials,
        lambda math, state: state[0] + math.log(state[1]),
    ),
}
# A state (gate, x) stands for the map h -> gate * h + x.
RECURRENCE = Scan(
    lambda dtype: [1, 0],
    lambda math, position, x, gate: [math.where(position > 0, gate, math.zeros_like(gate)), x],
    lambda math, a, b: [a[0] * b[0], a[1] * b[0] + b[1]],
)
