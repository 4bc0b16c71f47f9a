"""The text of a program. Exported programs hold it: operations may be added, and none may change.

It is JSON. Each row is a term, as ``[op, dtype, rows of its arguments]`` and, for some leaves, a value. "score"
and "mask" name the rows of the two results. ``score + 1`` is::

    {"rows": [["score", "float32", []], ["constant", "float32", [], 1.0], ["add", "float32", [0, 1]]],
     "score": 2, "mask": null}

The empty text leaves the scores as they are.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .terms import Term, in_order


class Program(NamedTuple):
    score: Term
    mask: Term | None  # True where a key is seen.


class Mods(NamedTuple):
    """A program as the operator takes it. Loads and sizes count through `captured` and `sizes`."""

    program: str
    captured: list[Any]
    sizes: list[Any]


def pack(program: Program, first: Sequence[Any] = ()) -> Mods:
    """The values of the program's loads and sizes are the tensors and integers themselves.

    The tensors in `first` keep their order, ahead of the others.
    """
    rows: dict[str, int] = {}
    row_of: dict[Term | None, int | None] = {None: None}
    captured = {id(x): x for x in first}
    sizes: list[Any] = []
    for term in in_order(program):
        row: list[Any] = [term.op, str(term.dtype).removeprefix("torch."), [row_of[x] for x in term.args]]
        if term.op == "load":
            captured[id(term.value)] = term.value
            row.append(list(captured).index(id(term.value)))
        elif term.op == "size":  # Sizes that are equal by chance stay apart, or the text would change.
            row.append(len(sizes))
            sizes.append(term.value)
        elif term.op == "constant":
            row.append(term.value)
        row_of[term] = rows.setdefault(json.dumps(row), len(rows))
    results = f'"score": {row_of[program.score]}, "mask": {json.dumps(row_of[program.mask])}'
    return Mods(f'{{"rows": [{", ".join(rows)}], {results}}}', list(captured.values()), sizes)


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Program:
    given = json.loads(text)
    terms: list[Term] = []
    for op, dtype, args, *value in given["rows"]:
        arguments = (terms[row] for row in args)
        terms.append(Term(op, getattr(torch, dtype), *arguments, value=value[0] if value else None))
    return Program(terms[given["score"]], None if given["mask"] is None else terms[given["mask"]])
