"""Losses. One over classes does not read the scores of a label that is ignored."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Node

from ..analysis.doubts import Leak
from ..analysis.facts import Facts
from ..analysis.rewrite import Rewrite
from ..dims import Dims, Fact, all_but, whole
from ..nodes import Proxy, arguments, is_float, operands, rank
from ..rule import Rule, rule_for
from .along import Along
from .elementwise import Elementwise


@rule_for(
    "mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy_with_logits binary_cross_entropy "
    "soft_margin_loss hinge_embedding_loss poisson_nll_loss margin_ranking_loss"
)
class OfEachElement(Elementwise):
    @classmethod
    def claims(cls, node: Node) -> bool:
        return arguments(node)["reduction"] == 0


@rule_for("triplet_margin_loss")
class OfEachVector(Along):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.broadcasts = True

    @classmethod
    def claims(cls, node: Node) -> bool:
        return arguments(node)["reduction"] == 0

    def along(self) -> int:
        return -1


@rule_for("cross_entropy_loss nll_loss_nd nll_loss")
class OverClasses(Rule):
    may_clear = masks_by_zero = True

    @classmethod
    def claims(cls, node: Node) -> bool:
        return rank(operands(node)[0]) > 1

    def find_dims(self) -> list[Dims]:
        _, labels, *weight = self.operands
        if rank(self.node) == 0:
            return list(map(whole, self.operands))
        own = (0, None, *range(1, rank(self.node)))
        return [own, own if is_float(labels) else all_but(labels, []), *map(whole, weight)]

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        scores, labels = self.operands[:2]
        if rank(scores) == rank(labels) + 1:
            yield labels, scores, (0, *range(2, rank(scores)))

    def _counted(self, facts: Facts) -> Proxy | None:
        labels = self.operands[1]
        if labels not in facts.known or is_float(labels):
            return None
        return facts.values.dense(labels) != arguments(self.node)["ignore_index"]

    def reads(self, facts: Facts, flags: Sequence[Fact | None]) -> Fact:
        counted = self._counted(facts)
        if counted is None or any(flag is not None for flag in flags[1:]):
            return super().reads(facts, flags)
        where = flags[0].any(1) & counted  # type: ignore[union-attr]
        return where if rank(self.node) else where.any()

    def zeros(self, facts: Facts) -> Fact | None:
        counted = self._counted(facts) if rank(self.node) else None
        return None if counted is None else ~counted

    def fuse(self, rewrite: Rewrite, may_pack: bool) -> bool:
        """A mean or sum of token losses needs no padded row if every label there is ignored."""
        values, (scores, labels, *weight) = rewrite.values, self.operands
        if (
            not may_pack
            or rank(self.node)
            or scores not in values.rows
            or any(map(rewrite.doubts.has, weight))
        ):
            return False
        is_along_classes = set(values.places[scores][0][1:]) & set(values.in_dim(scores, 1))
        if is_along_classes or (counted := self._counted(rewrite.facts)) is None:
            return False
        fails = (counted & ~values.spread(scores).squeeze(1)).any()
        rewrite.doubts.require(fails, Leak(scores, self.node, self.complaint()))
        rows = values.take(labels, scores, (0, *range(2, rank(scores))))
        values.computed[self.node] = self.packed(
            values, [values.rows[scores], rows, *map(values.dense, weight)]
        )
        return True

    def packed(self, values: Any, rows: list[Proxy]) -> Proxy:
        """With four dims, the gradient of ``nll_loss`` takes only contiguous scores."""
        scores = rows[0].contiguous() if rank(self.operands[0]) == 4 else rows[0]
        return values.repeat(self.node, [scores, *rows[1:]])

    def complaint(self) -> str:
        return "a padded position has a label that is not ignored"
