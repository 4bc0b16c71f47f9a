"""Matrix products and embeddings: the work that is worth packing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..analysis.facts import Facts
from ..capture.normalise import einsum_labels
from ..dims import Dims, Fact, all_but, broadcast, carried, lift, union, whole
from ..emit.values import Values
from ..nodes import Proxy, arguments, constant, elements, hint, operands, rank, shape
from ..rule import Rule, rule_for


class Product(Rule):
    is_heavy = is_costly = True

    def keeps_blank(self, is_blank: Callable[[Node], bool]) -> bool:
        """A third operand is a bias."""
        return len(self.operands) == 2 and any(map(is_blank, self.operands))

    def summed(self) -> int:
        return hint(shape(self.operands[0])[-1])

    def work(self) -> int:
        return elements(self.node) * self.summed()


def add_as(x: Tensor, bias: Tensor) -> Tensor:
    return x + bias.to(x.dtype)


def _by_feature(weight: Node, node: Node) -> Dims:
    return (rank(node) - 1, *whole(weight)[1:]) if rank(weight) > 1 else whole(weight)


@rule_for("linear")
class Linear(Product):
    def packed(self, values: Values, rows: list[Proxy]) -> Proxy:
        """ATen would take a bias of shape (1, N, 1) for one along the features."""
        if len(rows) < 3 or rank(self.operands[2]) < 2:
            return values.repeat(self.node, rows)
        product = values.builder.call_as(self.node, self.node.target, rows[:2], {})
        return values.builder.call_as(self.node, add_as, (product, rows[2]), {})

    def find_dims(self) -> list[Dims]:
        x, weight, *bias = self.operands
        return [
            all_but(x, [-1]),
            _by_feature(weight, self.node),
            *(broadcast(one, self.node) for one in bias),
        ]


@rule_for("bilinear")
class Bilinear(Product):
    @classmethod
    def claims(cls, node: Node) -> bool:
        return all(rank(bias) == 1 for bias in operands(node)[3:])

    def find_dims(self) -> list[Dims]:
        *given, weight = self.operands[:3]
        bias = (broadcast(x, self.node) for x in self.operands[3:])
        return [*(all_but(x, [-1]) for x in given), _by_feature(weight, self.node), *bias]

    def summed(self) -> int:
        return math.prod(map(hint, shape(self.operands[2])[1:]))


@rule_for("matmul linalg_matmul mm bmm mv")
class Matmul(Product):
    def find_dims(self) -> list[Dims]:
        *added, a, b = self.operands
        node = self.node
        lead = rank(node) - (rank(a) > 1) - (rank(b) > 1)
        left = (*range(lead - rank(a) + 2, lead), lead, None) if rank(a) > 1 else (None,)
        right = (*range(lead - rank(b) + 2, lead), None, rank(node) - 1) if rank(b) > 1 else (None,)
        return [*(broadcast(x, node) for x in added), left, right]

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        a, b = self.operands[-2:]
        if rank(a) == rank(b) > 2:
            yield a, b, (*range(rank(a) - 2), None, rank(a) - 2)

    def reads(self, facts: Facts, flags: Sequence[Fact | None]) -> Fact:
        """Where one factor is zero, the other is not read."""
        found = [
            None if flag is None else carried(flag, dims, self.node)
            for flag, dims in zip(flags, self.find_dims())
        ]
        for own, other, summed in ((-2, -1, -1), (-1, -2, -2)):
            x, y, flag = self.operands[own], self.operands[other], flags[other]
            if flag is not None and min(rank(x), rank(y)) > 1 and (zeros := facts.zeros(x)) is not None:
                read = lift(~zeros, x, self.node) & lift(flag, y, self.node).any(summed, keepdim=True).mT
                found[other], self.may_clear = read.any(summed, keepdim=True), True
                break
        return union(found)

    def summed(self) -> int:
        return hint(shape(self.operands[-2])[-1])


@rule_for("addmm baddbmm addmv")
class AddedMatmul(Matmul):
    def terms(self) -> list[tuple[Any, float]]:
        return [(self.operands[0], 1)] if constant(arguments(self.node)["beta"]) == 1 else []


@rule_for("einsum")
class Einsum(Product):
    def find_dims(self) -> list[Dims] | None:
        if (labels := einsum_labels(self.node)) is None:
            return None
        return [tuple(labels[1].index(x) if x in labels[1] else None for x in own) for own in labels[0]]

    def summed(self) -> int:
        pairs = zip(self.operands, self.dims or ())
        sizes = ([hint(size) for size, dim in zip(shape(x), dims) if dim is None] for x, dims in pairs)
        return max(map(math.prod, sizes), default=1)


@rule_for("tensordot inner")
class Contraction(Product):
    def find_dims(self) -> list[Dims] | None:
        given, kept = arguments(self.node), iter(range(rank(self.node)))
        if not all(map(rank, self.operands)):
            return None
        summed = (given.get(name, [-1]) for name in ("dims_self", "dims_other"))
        return [
            tuple(None if dim is None else next(kept) for dim in all_but(x, dims))
            for x, dims in zip(self.operands, summed)
        ]

    def summed(self) -> int:
        x = self.operands[0]
        return math.prod(hint(size) for size, dim in zip(shape(x), (self.dims or [()])[0]) if dim is None)


@rule_for("cdist")
class Distances(Rule):
    def find_dims(self) -> list[Dims]:
        a, b = (broadcast(x, self.node) for x in self.operands)
        return [(*a[:-1], None), (*b[:-2], b[-1], None)]


@rule_for("embedding")
class Embedding(Rule):
    is_heavy = is_costly = True

    @classmethod
    def claims(cls, node: Node) -> bool:
        return not arguments(node)["scale_grad_by_freq"]  # The frequencies would count padded positions.

    def find_dims(self) -> list[Dims]:
        table, ids = self.operands
        return [whole(table), all_but(ids, [])]

    def runs_on_rows(self, dim: int) -> bool:
        """A sparse optimizer steps each entry that was looked up, even if its gradient is zero."""
        return not (arguments(self.node)["sparse"] and self.node.meta["modes"].grad)

    def packed(self, values: Values, rows: list[Proxy]) -> Proxy:
        """The entries that only padding looks up show in no row, so a change to them has to be looked for."""
        table, ids = self.operands
        if ids in values.computed and table in values.computed:
            values.unread[self.node] = lambda: values.repeat(
                self.node, [values.dense(x) for x in self.operands]
            )
        return values.repeat(self.node, rows)
