"""Whether a mask is true somewhere in a tile, and everywhere, from the ranges of its terms.

Evaluating it on every pair would cost almost as much as the attention that it might save. A term of one axis is
evaluated exactly, and gives its "lowest" and "highest" value in the tile. Interval arithmetic does the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from .terms import Term, constant, in_order, where

Interval = tuple[Term, Term]  # Both are int64, in which a bool is 0 or 1.


class Verdict(NamedTuple):
    """Each errs only toward looking at the tile pair by pair."""

    may_see: Term
    sees_all: Term


def _flags(always: Term, sometimes: Term) -> Interval:
    return always.to(torch.int64), sometimes.to(torch.int64)


def _equal(a: Interval, b: Interval) -> Interval:
    return _flags(
        a[0].apply("eq", b[1]) & a[1].apply("eq", b[0]), a[0].apply("le", b[1]) & b[0].apply("le", a[1])
    )


def _unequal(a: Interval, b: Interval) -> Interval:
    always, sometimes = _equal(a, b)
    return 1 - sometimes, 1 - always


def _each(op: str) -> Callable[[Interval, Interval], Interval]:
    return lambda a, b: (a[0].apply(op, b[0]), a[1].apply(op, b[1]))


def _hull(*corners: Term) -> Interval:
    low = high = corners[0]
    for corner in corners[1:]:
        low, high = low.apply("minimum", corner), high.apply("maximum", corner)
    return low, high


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    either = _hull(*a, *b)
    low, high = (
        where(condition[0] > 0, a[end], where(condition[1] > 0, either[end], b[end])) for end in (0, 1)
    )
    return low, high


_RULES: dict[str, Callable[..., Interval]] = {
    "add": _each("add"),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (_hull(a[0], -a[1], a[0].like(0))[1], a[1].apply("maximum", -a[0])),
    "maximum": _each("maximum"),
    "minimum": _each("minimum"),
    "lt": lambda a, b: _flags(a[1] < b[0], a[0] < b[1]),
    "le": lambda a, b: _flags(a[1].apply("le", b[0]), a[0].apply("le", b[1])),
    "eq": _equal,
    "ne": _unequal,
    "where": _where,
    "cast": lambda a: a,
}
_ON_BOOL = {"and": _each("minimum"), "or": _each("maximum"), "xor": _unequal}


def _rule(term: Term) -> Callable[..., Interval] | None:
    if any(x.dtype.is_floating_point for x in (term, *term.args)):
        return None
    if term.dtype == torch.bool and term.op in _ON_BOOL:
        return _ON_BOOL[term.op]
    if term.op == "mul" and term.dtype == torch.int32:  # A product of two int32 fits an int64.
        return lambda a, b: _hull(*(x * y for x in a for y in b))
    if term.op in ("div", "fmod") and term.args[1].op == "constant" and term.args[1].value > 0:
        return _each("div") if term.op == "div" else lambda a, b: (1 - b[0], b[0] - 1)
    return _RULES.get(term.op)


@functools.lru_cache(maxsize=256)
def verdict_of(mask: Term) -> Verdict | None:
    """None if it has to be evaluated on every pair, as a dense mask has."""
    both = [term for term in in_order([mask]) if {"query", "key"} <= term.uses]
    known: dict[Term, Interval] = {}
    for term in [x for parent in both for x in parent.args if x not in both] if both else [mask]:
        if term.dtype.is_floating_point:
            return None
        number = term.to(torch.int32) if term.dtype == torch.bool else term
        ends = [
            Term(op, number.dtype, number) if term.uses & {"query", "key"} else number
            for op in ("lowest", "highest")
        ]
        known[term] = ends[0].to(torch.int64), ends[1].to(torch.int64)
    for term in both:
        if (rule := _rule(term)) is None:
            return None
        known[term] = rule(*(known[x] for x in term.args))
    # Where a term could wrap around, its bounds say nothing.
    wraps = constant(False, torch.bool)
    for term, (low, high) in known.items():
        if term.dtype == torch.int64 or (term.dtype == torch.int32 and term in both):
            most = min(torch.iinfo(term.dtype).max, 2**61)
            wraps = wraps | (low < -most) | (high > most)
    return Verdict((known[mask][1] > 0) | wraps, (known[mask][0] > 0) & ~wraps)
