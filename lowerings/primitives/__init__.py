"""How each primitive is lowered. One that is a plan needs no entry here."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from inductor_nt import _primitives
from inductor_nt._aten import CONVERSIONS
from inductor_nt._primitives.planned import PLANNED

from ..ir.registry import or_fallback
from . import attention, convolve, copies, gathers, offsets, padding, planned, reduce

_LOWER: dict[Any, Callable[..., Any]] = {
    **{op: partial(planned.lower, row) for op, row in PLANNED.items()},
    **attention.LOWER,
    _primitives.to_padded: padding.to_padded,
    _primitives.from_padded: padding.from_padded,
    **convolve.LOWER,
    **gathers.LOWER,
    _primitives.sum_copies: copies.sum_copies,
    _primitives.sum_groups: copies.sum_groups,
    **offsets.LOWER,
    _primitives.segment_reduce: reduce.segment_reduce,
    _primitives.segment_moments: reduce.segment_moments,
    _primitives.segment_ties: reduce.segment_ties,
    _primitives.segment_shares: reduce.segment_shares,
    _primitives.segment_softmax: reduce.segment_softmax,
}
LOWERINGS = {op: or_fallback(op, lower) for op, lower in _LOWER.items()}
# Autograd usually rewrites ATen's conversions first, but not under inference mode.
DECOMPOSITIONS = CONVERSIONS
