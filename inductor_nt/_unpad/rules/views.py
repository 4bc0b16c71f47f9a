"""Ops that regroup, reorder or add dims."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from ..dims import Dims, Fact, all_but, broadcast, lift
from ..emit import runtime
from ..emit.values import Values
from ..nodes import Proxy, arguments, aten, rank, shape, size_groups
from ..rule import Rule, rule_for
from .moves import Move


@rule_for(
    "view reshape _unsafe_view flatten unflatten squeeze unsqueeze ravel atleast_1d atleast_2d atleast_3d"
)
class Reshape(Move):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.groups: list[Any] = list(size_groups(shape(self.operands[0]), shape(node)))

    @classmethod
    def claims(cls, node: Node) -> bool:
        return node.target is not aten.view.dtype and isinstance(node.args[0], Node)

    def packed(self, values: Values, rows: list[Proxy]) -> Proxy:
        sizes = values.packed_shape(self.node)
        return values.builder.call_as(self.node, aten.reshape.default, (rows[0], sizes), {})

    def move(self, values: Values, facts: Sequence[Any], fill: Any) -> Fact:
        groups = [(old.start, old.stop, new.start, new.stop) for old, new in self.groups]
        return values.call(
            runtime.regroup, facts[0], list(shape(self.operands[0])), list(shape(self.node)), groups
        )


@rule_for("expand")
class Expand(Move):
    def find_dims(self) -> list[Dims]:
        return [broadcast(self.operands[0], self.node)]

    def packed(self, values: Values, rows: list[Proxy]) -> Proxy:
        sizes = values.packed_shape(self.node)
        return values.builder.call_as(self.node, aten.expand.default, (rows[0], sizes), {})

    def move(self, values: Values, facts: Sequence[Any], fill: Any) -> Fact:
        return lift(facts[0], self.operands[0], self.node)


@rule_for("permute transpose swapaxes swapdims t mT mH adjoint numpy_T movedim moveaxis")
class Permute(Move):
    def find_dims(self) -> list[Dims]:
        """Learnt by permuting a tensor whose sizes name its dims."""
        node = self.node
        with unset_fake_temporarily():
            named = torch.empty([dim + 2 for dim in range(rank(node))], device="meta")
            sizes = list(node.target(named, *node.args[1:], **node.kwargs).shape)  # type: ignore[operator]
        return [tuple(sizes.index(dim + 2) for dim in range(rank(node)))]


@rule_for("unfold")
class Unfold(Move):
    def find_dims(self) -> list[Dims]:
        return [all_but(self.operands[0], [arguments(self.node)["dimension"]])]


@rule_for("diagonal linalg_diagonal")
class Diagonal(Move):
    def find_dims(self) -> list[Dims]:
        given, kept = arguments(self.node), iter(range(rank(self.node)))
        own = all_but(self.operands[0], [given["dim1"], given["dim2"]])
        return [tuple(None if dim is None else next(kept) for dim in own)]


@rule_for("diag_embed")
class OntoDiagonal(Rule):
    def find_dims(self) -> list[Dims]:
        given = arguments(self.node)
        return [
            (*(dim for dim in all_but(self.node, [given["dim1"], given["dim2"]]) if dim is not None), None)
        ]
