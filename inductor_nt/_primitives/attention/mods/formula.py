"""What a kernel computes for one score: a program with its indices checked, and its gradients.

Kernels work on whole tiles, so they also evaluate mods at positions past a sequence. Every index is therefore
clamped. One that is out of range at a pair of query and key that counts makes the score `FAULT`. That is then
the row's largest score and its `lse`, where it can be found after the loop, at no cost within it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .operations import OPERATIONS
from .program import parse
from .terms import Term, constant, in_order, rewritten, where

FAULT = 1.8134765625 * 2.0**127
OUT_OF_RANGE = (
    "inductor_nt: attention read outside a tensor: attn_mask is too small for a sequence, "
    "or a mod has an index out of range or divides an integer by 0"
)

Range = tuple[int, int]  # The lowest and the highest value.
MOST_POSITIONS = 2**31 - 2**10


class Limits(NamedTuple):
    """What is known beforehand. Indices that it shows to be in range are not checked."""

    sizes: tuple[int | None, ...]
    sequences: int | None
    heads: int
    # No kernel may set these, since its tiles reach further.
    queries: int = MOST_POSITIONS
    keys: int = MOST_POSITIONS


class Contribution(NamedTuple):
    """`grad` is added to the gradient of the element that `load` reads."""

    load: Term
    grad: Term


class Formula(NamedTuple):
    score: Term
    mask: Term | None
    can_fault: bool
    grad_score: Term  # Of the score before it is modified.
    contributions: tuple[Contribution, ...]


@functools.lru_cache(maxsize=256)
def formula_of(program: str, limits: Limits) -> Formula:
    return _formula(program, *_proofs(program, limits))


@functools.lru_cache(maxsize=256)
def _formula(program: str, signless: frozenset[int], below: frozenset[int]) -> Formula:
    """The sets count through the program's terms; see `_proofs`. Limits that prove the same share a formula."""
    given = parse(program)
    faults: dict[Term, Term] = {}
    numbers = iter(range(len(in_order(given))))

    def guard(term: Term) -> Term:
        number = next(numbers)
        if term.op == "within":
            index, size = term.args
            size = size.apply("minimum", torch.iinfo(index.dtype).max).to(index.dtype)
            if number not in signless:
                index = where(index < 0, index + size, index)
            safe = index if number in below else index.apply("minimum", size - 1)
            safe = safe if number in signless else safe.apply("maximum", 0)
            if safe is not index:
                faults[safe] = safe.apply("ne", index)
            return safe
        if term.op in ("div", "fmod") and not term.dtype.is_floating_point and number not in signless:
            is_zero = term.args[1].apply("eq", 0)
            term = term.args[0].apply(term.op, where(is_zero, term.like(1), term.args[1]))
            faults[term] = is_zero
        return term

    new = rewritten(given, guard)
    score, mask = new[given.score], given.mask and new[given.mask]
    grad_score, contributions = _gradients(score)
    if faults:
        score = where(functools.reduce(operator.or_, faults.values()), score.like(FAULT), score)
    if mask is not None:  # A mask that has a fault must not hide it.
        mask = functools.reduce(operator.or_, [faults[x] for x in in_order([mask]) if x in faults], mask)
    return Formula(score, mask, bool(faults), grad_score, tuple(contributions))


def _proofs(program: str, limits: Limits) -> tuple[frozenset[int], frozenset[int]]:
    """The numbers of the terms whose index is not negative or whose divisor is positive, and of those whose
    index is below its size."""
    known = {
        "sequence": limits.sequences or 2**31,
        "head": limits.heads,
        "query": limits.queries,
        "key": limits.keys,
    }
    ranges: dict[Term, Range] = {}
    signless, below = set(), set()
    for number, term in enumerate(in_order(parse(program))):
        if term.dtype not in (torch.int32, torch.int64):
            continue
        whole = torch.iinfo(term.dtype).min, torch.iinfo(term.dtype).max
        arguments = [ranges.get(x) for x in term.args]
        if term.op in known:
            found: Range | None = 0, known[term.op] - 1
        elif term.op == "size":
            size = limits.sizes[term.value]
            found = None if size is None else (size, size)
        else:
            found = _range(term, arguments)
        ranges[term] = found if found and whole[0] <= found[0] and found[1] <= whole[1] else whole
        if term.op == "within":
            (low, high), (least_size, _) = ranges[term.args[0]], ranges[term.args[1]]
            signless |= {number} if low >= 0 else set()
            below |= {number} if high < least_size else set()
        elif term.op in ("div", "fmod") and ranges[term.args[1]][0] > 0:
            signless.add(number)
    return frozenset(signless), frozenset(below)


def _range(term: Term, arguments: Sequence[Range | None]) -> Range | None:
    if term.op == "constant":
        return term.value, term.value
    if term.op == "cast":
        return (0, 1) if term.args[0].dtype == torch.bool else arguments[0]
    known = [x for x in arguments if x is not None]
    if term.op == "where":
        return min(known[0][0], known[1][0]), max(known[0][1], known[1][1])
    if term.op == "abs":
        return 0, max(-known[0][0], known[0][1])
    if term.op == "neg":
        return -known[0][1], -known[0][0]
    if term.op == "within":
        return 0, max(known[1][1] - 1, 0)
    monotonic = {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "maximum": max,
        "minimum": min,
    }
    if term.op in monotonic:
        corners = [monotonic[term.op](a, b) for a in known[0] for b in known[1]]  # type: ignore[operator]
        return min(corners), max(corners)
    if term.op in ("div", "fmod") and known[0][0] >= 0 and known[1][0] > 0:
        return 0, known[0][1] // known[1][0] if term.op == "div" else known[1][1] - 1
    return None


def _gradients(score: Term) -> tuple[Term, list[Contribution]]:
    grads = {score: Term("grad", score.dtype)}
    grad_score, contributions = constant(0, score.dtype), []
    for term in reversed(in_order([score])):
        if term not in grads or not term.dtype.is_floating_point:
            continue
        if term.op == "score":
            grad_score += grads[term]
        elif term.op == "load":
            contributions.append(Contribution(term, grads[term].to(score.dtype)))
        elif term.args and (derivative := OPERATIONS[term.op].derivative):
            for argument, grad in zip(term.args, derivative(grads[term], term, *term.args)):
                if grad is not None:
                    grads[argument] = grads[argument] + grad if argument in grads else grad
    return grad_score, contributions
