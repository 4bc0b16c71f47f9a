"""One call of an unpadded model, which may run several graphs."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..analysis.sharing import SHARED
from ..api import ACTIVE
from ..emit import progress
from ..nodes import Note
from .answers import Answers, Later
from .hints import Hints
from .masks import Mark, Masks


@dataclass(eq=False)
class Token:
    """All that an output keeps of its call."""

    is_over: bool
    is_quiet: bool = False


@dataclass
class Memory:
    """What the calls of one model pass on to each other."""

    later: Later = field(default_factory=dict)
    # The value that each float had when it was first traced.
    floats: dict[Any, float] = field(default_factory=dict)
    # Dynamo's reasons for breaking its graphs.
    breaks: list[str] = field(default_factory=list)
    # The RNNs whose padded positions have been read, each as a mode and its number in a call.
    read_recurrences: set[Any] = field(default_factory=set)
    # The `padding_idx` of the model's first embedding.
    padding_id: int | None = None
    # Whether Dynamo is to guard each module for having no hooks.
    guards_hooks: bool = False


class Rows(NamedTuple):
    positions: int
    real: int
    computed: int
    unshared: Note | None


class Call:
    """`mode` is what keeps the lessons of evaluation apart from those of training, beside Dynamo's guards."""

    def __init__(self, masks: Masks | None = None, mode: Any = None, memory: Memory | None = None) -> None:
        self.masks, self.mode, self.memory = masks, mode, memory or Memory()
        self.notes: list[Note] = []
        self.plans: list[Any] = []
        self.has_compiled = False
        self._runs: list[tuple[Any, Any]] = []
        self.answers = Answers(masks.tensors if masks else list, self.memory.later)
        self.hints = Hints(masks, self.memory.padding_id) if masks else None
        # The multiplications of each RNN over positions, and whether it ran packed.
        self.recurrences: list[tuple[int, bool]] = []
        self.token = Token(is_over=masks is None)
        self._marks = {id(x): (weakref.ref(x), marks) for x, marks in (masks.seeds if masks else ())}

    @staticmethod
    def active() -> Call | None:
        return getattr(ACTIVE, "call", None)

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer, ACTIVE.call = Call.active(), self
        notice = progress.call_began()
        try:
            yield
        finally:
            progress.call_ended(notice)
            ACTIVE.call, self.token.is_over = outer, True
            self.answers.clear()

    @contextmanager
    def quietly(self, is_quiet: bool) -> Iterator[None]:
        """Meanwhile a read of this call's outputs gives no warning."""
        before, self.token.is_quiet = self.token.is_quiet, self.token.is_quiet or is_quiet
        try:
            yield
        finally:
            self.token.is_quiet = before

    def marks(self, x: Tensor) -> Sequence[Mark]:
        """The dims of `x` that a mask is known to describe."""
        found = self._marks.get(id(x))
        return found[1] if found and found[0]() is x else ()

    def marks_or_guess(self, x: Tensor) -> Sequence[Mark]:
        return self.marks(x) or (
            self.masks.guess(x) or self.hints.marks(x) if self.masks and self.hints else ()
        )

    def mark(self, x: Tensor, marks: tuple[Mark, ...]) -> None:
        if not self.marks(x):
            self._marks[id(x)] = weakref.ref(x), marks

    def ran(self, plan: Any, verdict: Any, choice: Any) -> None:
        self.plans.append(plan)
        self._runs.append((verdict, choice))
        for layout in verdict.layouts.values():
            if self.hints:
                self.hints.add(layout.mask)

    def rows(self) -> Rows | None:
        """Of the largest layout."""
        runs = [(layout, choice) for verdict, choice in self._runs for layout in verdict.layouts.values()]
        if not runs:
            return None
        layout, choice = max(runs, key=lambda run: run[0].keep.numel())
        computed = choice.inputs.get(("total", SHARED), len(layout.slots))
        return Rows(layout.keep.numel(), int(layout.mask.tensor.count_nonzero()), computed, choice.unshared)

    def packed_share(self) -> float:
        """The share of the padded model's matmul work on positions that ran packed."""
        work = [item[1:] for plan in self.plans for item in plan.work()] + self.recurrences
        total = sum(count for count, _ in work)
        return sum(count for count, is_packed in work if is_packed) / total if total else 0.0

    def padded_places(self) -> list[Note]:
        """The causes of padding, then each product that ran padded."""
        reason = (
            f"its padded positions are needed: {self.notes[0].reason}" if self.notes else "no rule packs it"
        )
        work = [item for plan in self.plans for item in plan.work()]
        padded = [Note.at(node, reason) for node, _, is_packed in work if not is_packed]
        return self.notes + padded
