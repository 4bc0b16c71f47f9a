"""Which dims of each node are a mask's B and S. That follows from where a tensor came from, never from sizes.

A dim is a product of factors, since a view may merge B with S or with heads: ``x.view(B * S, D)`` has the factors
B, S and D, the first two in dim 0. Dims of size 1 have none. An op links the factors that it carries, and a search
from the mask follows every link that takes B and S along together, forwards and backwards.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from ..dims import Dims
from ..nodes import Factor, Place, hint, is_size, is_tensor, same_size, shape, size_groups
from ..rule import Rule, rule_of

Seed = tuple[Node, Place]


class Axes:
    """Build it while Dynamo compiles, since it may add guards. `locate` adds none."""

    def __init__(self, graph: Graph) -> None:
        self.factors: dict[Node, list[Factor]] = {}
        self._links: dict[Node, list[tuple[Node, dict[int, int]]]] = defaultdict(list)
        self._from_inputs: set[Node] = set()
        given = (
            x for x in graph.find_nodes(op="placeholder") if is_tensor(x) and x.meta.get("is_static") is False
        )
        # The sizes that may be a B or an S.
        self._leading = [size for x in given if x.meta["is_data"] for size in shape(x)[:2]]
        for node in filter(is_tensor, graph.nodes):
            if node.meta.get("is_data") or self._from_inputs.intersection(node.all_input_nodes):
                self._from_inputs.add(node)
            rule = rule_of(node)
            if "factors" in node.meta:
                self.factors[node] = node.meta["factors"]
            elif rule.groups is not None:
                self._reshape(rule)
            else:
                self._carry(rule)

    def locate(self, seeds: Sequence[Seed]) -> dict[Node, list[Place]]:
        """The places of every node, given those among the dims of some inputs.

        By convention an argument is (B, S, ...). That never makes a place, but where the graph uses the mask
        otherwise, as it can if S equals B or the width, both readings stand and so the node has no single one.
        """
        found = self.search([(node, self.as_factors(node, place)) for node, place in seeds])
        usual = []
        for mask, place in seeds:
            sizes = [1 if dim is None else shape(mask)[dim] for dim in place[1:]]
            for x in self._from_inputs:
                if x.op != "placeholder" or list(map(hint, shape(x)[:2])) != list(map(hint, sizes)):
                    continue
                is_sequence_first = any(own[1:] == (1, 0) for own in found.get(x, ()))
                if not is_sequence_first or is_size(*shape(x)[:2]):
                    usual.append((x, self.as_factors(x, Place(place.layout, place.batch and 0, 1))))
        for node, places in self.search(usual).items():
            if found.get(node):
                found[node] += [place for place in places if all(place[1:] != old[1:] for old in found[node])]
        return found

    def search(self, seeds: Sequence[Seed], before: Any = ()) -> dict[Node, list[Place]]:
        """Every place that the seeds reach, added to those found `before`. A matrix of attention scores has two."""
        found: dict[Node, list[Place]] = defaultdict(list, {node: list(before[node]) for node in before})
        pending = sorted(seeds, key=lambda seed: -seed[1].layout)  # Where two layouts meet, the first counts.
        while pending:
            node, place = pending.pop()
            if node in self._from_inputs and all(place[1:] != old[1:] for old in found[node]):
                found[node].append(place)
                moved = ((other, _move(place, factors)) for other, factors in self._links[node])
                pending += [(other, new) for other, new in moved if new]
        return dict(found)

    def in_dim(self, node: Node, dim: int | None) -> list[int]:
        return [index for index, factor in enumerate(self.factors[node]) if factor.dim == dim]

    def as_factors(self, node: Node, place: Place) -> Place:
        """A place among the dims of an input, as a place among its factors."""
        batch = None if place.batch is None else self.in_dim(node, place.batch)[0]
        return Place(place.layout, batch, self.in_dim(node, place.position)[0])

    def as_dims(self, node: Node, place: Place) -> Place | None:
        """The reverse, unless B or S shares its dim."""
        factors = self.factors[node]
        if any(len(self.in_dim(node, factors[index].dim)) > 1 for index in place[1:] if index is not None):
            return None
        return Place(
            place.layout,
            None if place.batch is None else factors[place.batch].dim,
            factors[place.position].dim,
        )

    def follows(self, operand: Node, place: Place, node: Node) -> Place | None:
        """Where the node has the operand's B and S, if it has them."""
        moved = (_move(place, factors) for other, factors in self._links[operand] if other is node)
        return next(filter(None, moved), None)

    def earlier(self, node: Node, place: Place) -> list[Seed]:
        """The earlier nodes that are linked to this one's B and S, and where each has them."""
        moved = ((other, _move(place, factors)) for other, factors in self._links[node] if other < node)
        return [(other, own) for other, own in moved if own]

    def _carry(self, rule: Rule) -> None:
        node, carried = rule.node, list(zip(rule.operands, rule.dims or []))
        lined_up = [(x, dims) for x, _, dims in rule.joint.links(node)] if rule.joint else []
        factors = self.factors[node] = []
        for dim, size in enumerate(shape(node)):
            splits = [
                [self.factors[x][index].size for index in self.in_dim(x, dims.index(dim))]
                for x, dims in carried + lined_up
                if dim in dims
            ]
            sizes = max(splits, key=len, default=[]) or ([] if is_size(size, 1) else [size])
            factors += [Factor(dim, size) for size in sizes]
        for x, dims in carried:
            self._link_dims(x, node, dims)
        for x, other, dims in rule.links():
            self._link_dims(x, other, dims)

    def _reshape(self, rule: Rule) -> None:
        node, x, sizes = rule.node, rule.operands[0], shape(rule.node)
        old, moves = self.factors[x], {}
        factors: list[Factor] = []
        for taken, dims in size_groups([factor.size for factor in old], sizes):
            wide = [dim for dim in dims if not is_size(sizes[dim], 1)]
            if len(wide) == 1 and self._are_chunks([old[index].size for index in taken]):
                factors.append(Factor(wide[0], sizes[wide[0]]))
                continue
            left: Any = sizes[wide[0]] if wide else 1
            # Where dims are cut anew, leading factors can stay whole: (B, H * D) -> (B * H, D) keeps B.
            for index in taken:
                if len(wide) > 1 and not is_size(left % old[index].size, 0):
                    break
                moves[index], left = len(factors), left // old[index].size
                factors.append(Factor(wide[0], old[index].size))
            if len(wide) > 1:
                factors += [] if is_size(left, 1) else [Factor(wide[0], left)]
                factors += [Factor(dim, sizes[dim]) for dim in wide[1:]]
        self.factors[node] = factors
        self._link(x, node, moves)

    def _are_chunks(self, sizes: Sequence[Any]) -> bool:
        """Whether they seem to be an S that was cut into chunks. Put together again, it must be one factor."""
        is_own = any(is_size(size, other) for size in sizes for other in self._leading)
        return len(sizes) > 1 and math.prod(map(hint, sizes)) in map(hint, self._leading) and not is_own

    def _link_dims(self, x: Node, other: Node, dims: Dims) -> None:
        moves: dict[int, int] = {}
        for own, dim in enumerate(dims):
            ours, theirs = self.in_dim(x, own), self.in_dim(other, dim)
            pairs = list(zip(ours, theirs))
            if len(ours) == len(theirs) and all(
                same_size(self.factors[x][a].size, self.factors[other][b].size) for a, b in pairs
            ):
                moves.update(pairs)
        self._link(x, other, moves)

    def _link(self, x: Node, other: Node, moves: dict[int, int]) -> None:
        self._links[x].append((other, moves))
        self._links[other].append((x, {new: old for old, new in moves.items()}))


def _move(place: Place, moves: dict[int, int]) -> Place | None:
    if place.position not in moves or (place.batch is not None and place.batch not in moves):
        return None
    return Place(place.layout, None if place.batch is None else moves[place.batch], moves[place.position])
