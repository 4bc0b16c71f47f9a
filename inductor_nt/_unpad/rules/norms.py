"""Normalising layers."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch.fx import Node

from ..dims import Dims, all_but, whole
from ..nodes import arguments, aten, constant, op_of
from ..rule import Rule, rule_for
from .along import same_places


class _Norm(Rule):
    def needs_exact(self) -> Collection[Node]:
        """With no epsilon, zeros would give NaN, which the gradient of a weight takes in."""
        epsilon = arguments(self.node)["eps"]
        return super().needs_exact() if epsilon is None or (constant(epsilon) or 0) > 0 else self.operands


@rule_for("layer_norm rms_norm")
class OverLastDims(_Norm):
    def find_dims(self) -> list[Dims]:
        x, *weights = self.operands
        return [all_but(x, range(-len(arguments(self.node)["normalized_shape"]), 0)), *map(whole, weights)]


@rule_for("batch_norm instance_norm group_norm")
class OverChannels(_Norm):
    def find_dims(self) -> list[Dims] | None:
        (x, *weights), given = self.operands, arguments(self.node)
        if given.get("training") or (given.get("use_input_stats") and given["running_mean"] is not None):
            return None
        has_own_statistics = op_of(self.node) is aten.group_norm or given.get("use_input_stats")
        return [(0, *whole(x)[1:]) if has_own_statistics else all_but(x, [1]), *map(whole, weights)]

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        return same_places(self.operands[0], self.node)
