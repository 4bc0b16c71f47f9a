"""Scalar expressions. Operators on a term build further terms."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

VARIABLES = ("score", "sequence", "head", "query", "key")
COMPARISONS = ("lt", "le", "eq", "ne")


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Terms are bool, int32, int64, float32 or float64. Narrower numbers are widened."""
    if dtype == torch.bool or dtype.itemsize == 8:
        return dtype
    if dtype.is_floating_point:
        return torch.float32
    return torch.int64 if dtype == torch.uint32 else torch.int32


class Term:
    """An operation of operations.py on `args`, or else a leaf:

    - one of `VARIABLES`, or in the backward pass "grad", the gradient of the modified score;
    - "constant", whose `value` is a number;
    - "size", an int64 known when the kernel runs, whose `value` says which;
    - "load", the element at `args` of the captured tensor that `value` names.
    """

    __slots__ = ("args", "dtype", "op", "uses", "value")

    def __init__(self, op: str, dtype: torch.dtype, *args: Term, value: Any = None) -> None:
        self.op, self.dtype, self.args, self.value = op, dtype, args, value
        is_variable = op in VARIABLES or op == "grad"
        # The variables that it depends on.
        self.uses: frozenset[str] = frozenset([op] if is_variable else ()).union(*(x.uses for x in args))

    def to(self, dtype: torch.dtype) -> Term:
        if dtype == self.dtype:
            return self
        if self.op == "constant" and (dtype.is_floating_point or not self.dtype.is_floating_point):
            return constant(self.value, dtype)
        return self.apply("ne", 0) if dtype == torch.bool else Term("cast", dtype, self)

    def like(self, other: Term | float) -> Term:
        return other if isinstance(other, Term) else constant(other, self.dtype)

    def is_constant(self, value: float) -> bool:
        return self.op == "constant" and self.value == value

    def apply(self, op: str, *others: Term | float) -> Term:
        return Term(op, torch.bool if op in COMPARISONS else self.dtype, self, *map(self.like, others))

    def __add__(self, other: Term | float) -> Term:
        other = self.like(other)
        return self if other.is_constant(0) else other if self.is_constant(0) else self.apply("add", other)

    def __mul__(self, other: Term | float) -> Term:
        other = self.like(other)
        return self if other.is_constant(1) else other if self.is_constant(1) else self.apply("mul", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __truediv__(self, other: Term | float) -> Term:
        return self.apply("div", other)

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __lt__(self, other: Term | float) -> Term:
        return self.apply("lt", other)

    def __gt__(self, other: Term | float) -> Term:
        return self.like(other) < self

    def __and__(self, other: Term | float) -> Term:
        return self.apply("and", other)

    def __or__(self, other: Term | float) -> Term:
        return self.apply("or", other)

    def __invert__(self) -> Term:
        return self.apply("xor", True if self.dtype == torch.bool else -1)


def constant(value: float, dtype: torch.dtype) -> Term:
    if dtype == torch.int32:  # It wraps, as in a tensor of this dtype.
        value = (int(value) + 2**31) % 2**32 - 2**31
    kind = bool if dtype == torch.bool else float if dtype.is_floating_point else int
    return Term("constant", dtype, value=kind(value))


def where(condition: Term, a: Term, b: Term | float) -> Term:
    return Term("where", a.dtype, condition, a, a.like(b))


def in_order(roots: Iterable[Term | None]) -> list[Term]:
    """Every term that `roots` are made of, once, and after its arguments."""
    done: dict[Term, None] = {}
    pending = [root for root in roots if root is not None][::-1]
    while pending:
        if missing := [x for x in pending[-1].args if x not in done]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def rewritten(roots: Iterable[Term | None], rewrite: Callable[[Term], Term]) -> dict[Term, Term]:
    """What each term becomes. `rewrite` gets it with its arguments already rewritten."""
    new: dict[Term, Term] = {}
    for term in in_order(roots):
        new[term] = rewrite(Term(term.op, term.dtype, *(new[x] for x in term.args), value=term.value))
    return new
