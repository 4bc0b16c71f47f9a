"""What an attention mask requires of a call, and what is left of it for the kernel."""

from __future__ import annotations

import enum
import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...analysis.doubts import Leak
from ...analysis.rewrite import Choice, Rewrite
from ...dims import lift
from ...emit.runtime import regroup
from ...emit.values import Packing
from ...nodes import Proxy, Size, is_float, is_size, shape, value
from ...rule import rule_of
from . import runtime
from .structure import Structure, Term
from .written_out import Parts


class Kind(enum.IntEnum):
    """What a mask amounts to on the kept positions. Only the last needs a mask in the kernel."""

    FULL = 0
    CAUSAL = 1
    WINDOW = 2
    ANY = 3


class Side(NamedTuple):
    """The queries, or the keys and values. With no packing, all B x length positions are kept."""

    packing: Packing | None
    length: Size


class Masking:
    def __init__(
        self, rewrite: Rewrite, node: Node, parts: Parts, sides: tuple[Side, Side], batch: Size
    ) -> None:
        self.rewrite, self.node, self.parts, self.sides, self.batch = rewrite, node, parts, sides, batch
        self.facts, self.call = rewrite.facts, rewrite.values.call
        # What it means if a kept query sees a skipped key.
        self.leaks = [self._leak(parts.key)]
        self.keeps = [
            side.packing.keep
            if side.packing
            else self.call(torch.ones, (batch, side.length), dtype=torch.bool, device=value(node).device)
            for side in sides
        ]

    def options(self, is_learnt: bool) -> dict[str, Any]:
        """Those of ``ops.attention``."""
        dense = self.rewrite.values.dense
        self._require_exact_terms(self.keeps[1])
        verdict, edges = self._verdict()
        leaks, *holds, left, right = (verdict[field] for field in range(len(runtime.Verdict._fields)))
        for leak in self.leaks:
            self.rewrite.doubts.require(leaks, leak)
        # A window that this batch is too short to show would compile again for a longer one.
        least = Kind.WINDOW if edges > 1 else Kind.FULL
        kind, window = self.rewrite.choose(verdict.node, Choice(holds, [left, right], least))
        options: dict[str, Any] = {"is_causal": kind == Kind.CAUSAL}
        if kind == Kind.WINDOW:
            options["window"] = tuple(window)
        if kind != Kind.ANY:
            mask = self._bias(learnt=dense, has_masks=False)
        else:
            mask = self._whole(learnt=dense) if is_learnt else self._whole()
        return options if mask is None else options | self._as_option(mask)

    def late_options(self) -> dict[str, Any]:
        """For a mask that the model itself computes, as sparse attention does. It is checked once the graph has run."""
        self._require_exact_terms(None)
        mask = self._whole(learnt=self.rewrite.values.dense)
        leaks = self.call(runtime.judge, mask.detach(), *self.keeps)[0]
        self.rewrite.doubts.require_late(leaks, self._leak(self.parts.key))
        return {"is_causal": False} | self._as_option(mask)

    def _as_option(self, mask: Proxy) -> dict[str, Any]:
        columns = [side.packing and self.call(runtime.columns, *side.packing[:3]) for side in self.sides]
        return {"attn_mask": self.call(runtime.by_rank, mask, *columns)}

    def _leak(self, x: Node) -> Leak:
        return Leak(x, self.node, rule_of(self.node).complaint() or "")

    def _require_exact_terms(self, keys: Proxy | None) -> None:
        """What is learnt of the bias may come from packed rows. NaN marks its doubt, since no sum loses that."""
        doubts = self.rewrite.doubts

        def marks(x: Node) -> Proxy | None:
            doubt = doubts.of(x)
            return doubt and self.call(torch.where, doubt.where, torch.nan, 0.0)

        if (found := self._bias(learnt=marks, has_masks=False)) is not None:
            doubts.require(self.call(runtime.spoils, found, self.keeps[0], keys), self._leak(self.parts.bias))  # type: ignore[arg-type]

    def sees_anything(self, queries: Proxy) -> Proxy:
        """Whether any of these queries sees a key. To the checks that is a leak, if no key is kept."""
        self.keeps = [queries, self.keeps[1] & False]
        return self._verdict()[0][0]

    def seen_keys(self) -> Proxy:
        """(B, Sk): those that the mask does not hide from all queries."""
        terms = self._terms()
        masks = (
            [self._whole()]
            if terms is None
            else [self._by_head(term.tensor) for term in terms if not term.edges]
        )
        return self.call(runtime.seen_keys, masks, self.keeps[1])

    def _terms(self) -> list[Term] | None:
        structure = Structure(self.facts, self.sides[0].length, self.sides[1].length, value(self.node).device)
        return [] if self.parts.bias is None else structure.terms(self.parts.bias, self.parts.steps)

    def _verdict(self) -> tuple[Proxy, int]:
        parts, terms = self.parts, self._terms()
        if terms is None:
            return self.call(runtime.judge, self._whole(), *self.keeps), 0
        thin = [self._by_head(term.tensor) for term in terms if not term.edges]
        diagonals = [term.tensor for term in terms if term.edges]
        is_added = bool(terms) and is_float(parts.bias)  # type: ignore[arg-type]
        verdict = self.call(runtime.judge_terms, thin, diagonals, *self.keeps, parts.is_causal, is_added)
        is_self = self.keeps[0].node is self.keeps[1].node
        if not is_added and (is_self or not (diagonals or parts.is_causal)):
            usual = self.call(runtime.judge_usual, thin, diagonals, *self.keeps, parts.is_causal)
            self.rewrite.usual[verdict.node] = usual, usual[len(runtime.Verdict._fields)]
        return verdict, sum(term.edges for term in terms) + parts.is_causal

    def _whole(self, **how: Any) -> Proxy:
        return self.call(runtime.with_causal, self._bias(**how), *self.keeps, self.parts.is_causal)

    def _bias(self, **how: Any) -> Proxy | None:
        found = self.facts.bias(self.parts.bias, steps=self.parts.steps, **how)
        return self._by_head(found) if isinstance(found, Proxy) else None

    def _by_head(self, fact: Proxy) -> Proxy:
        """From a fact about the bias to (B, heads, Sq, Sk), compact."""
        bias: Any = self.parts.bias
        if self.parts.steps:
            own = shape(bias)
        else:
            own, fact = (*shape(self.node)[:-1], self.sides[1].length), lift(fact, bias, self.node)
        if len(own) == 4 and is_size(own[0], self.batch):
            return fact
        lead, heads = len(own) - 2, math.prod(own[:-2]) // self.batch
        groups = [(0, lead, 0, 2), (lead, lead + 1, 2, 3), (lead + 1, lead + 2, 3, 4)]
        return self.call(regroup, fact, list(own), [self.batch, heads, *own[-2:]], groups)
