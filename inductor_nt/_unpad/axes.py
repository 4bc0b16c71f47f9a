"""Which dims of each node are a mask's B and S. That follows from where a tensor came from, never from sizes.

A dim is a product of factors, since a view may merge B with S or with heads: ``x.view(B * S, D)`` has the factors
B, S and D, the first two in dim 0. Dims of size 1 have none. An op links the factors that it carries, and a search
from the mask follows every link that takes B and S along together, forwards and backwards.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from . import carries as table
from .nodes import (
    Size,
    arguments,
    aten,
    first,
    hint,
    is_size,
    is_tensor,
    op_of,
    operands,
    ops,
    rank,
    same_size,
    shape,
)

# They mix positions, but a result of the same size still has each position where it was.
_KEEP_POSITIONS = table.SOFTMAXES | ops(
    "conv1d avg_pool1d max_pool1d batch_norm group_norm instance_norm cumsum"
)


class Factor(NamedTuple):
    dim: int
    size: Size


class Place(NamedTuple):
    """Where a mask's dims are: among a node's factors, or the dims of a real tensor. A B of 1 is nowhere."""

    mask: int
    batch: int | None
    position: int


# Runs of dims, before and after a reshape, that hold the same elements.
Group = tuple[range, range]


class Axes:
    """Build it while Dynamo compiles, since it may add guards. `locate` adds none."""

    def __init__(self, graph: Graph) -> None:
        self.factors: dict[Node, list[Factor]] = {}
        self.carries: dict[Node, list[table.Dims] | None] = {}
        self.groups: dict[Node, list[Group]] = {}
        self._links: dict[Node, list[tuple[Node, dict[int, int]]]] = defaultdict(list)
        self._from_inputs: set[Node] = set()
        for node in filter(is_tensor, graph.nodes):
            if node.meta.get("is_data") or self._from_inputs.intersection(node.all_input_nodes):
                self._from_inputs.add(node)
            self.carries[node] = table.carries(node)
            if table.is_reshape(node):
                self._reshape(node)
            else:
                self._carry(node)

    def locate(self, seeds: Sequence[tuple[Node, Place]]) -> dict[Node, list[Place]]:
        """The places of every node, given those among the dims of some inputs.

        By convention an argument is (B, S, ...). That never makes a place, but where the graph uses the mask
        otherwise, as it can if S equals B or the width, both readings stand and so the node has no single one.
        """
        found = self._search([(node, self._as_factors(node, place)) for node, place in seeds])
        usual = []
        for mask, place in seeds:
            sizes = [1 if dim is None else shape(mask)[dim] for dim in place[1:]]
            for x in self._from_inputs:
                if x.op != "placeholder" or list(map(hint, shape(x)[:2])) != list(map(hint, sizes)):
                    continue
                is_sequence_first = any(own[1:] == (1, 0) for own in found.get(x, ()))
                if not is_sequence_first or is_size(*shape(x)[:2]):
                    usual.append((x, self._as_factors(x, Place(place.mask, place.batch and 0, 1))))
        for node, places in self._search(usual).items():
            if found.get(node):
                found[node] += [place for place in places if all(place[1:] != old[1:] for old in found[node])]
        return found

    def _search(self, seeds: Sequence[tuple[Node, Place]]) -> dict[Node, list[Place]]:
        """Every place that the seeds reach. A matrix of attention scores has two."""
        found: dict[Node, list[Place]] = defaultdict(list)
        pending = sorted(seeds, key=lambda seed: -seed[1].mask)  # Where two masks meet, the first one counts.
        while pending:
            node, place = pending.pop()
            if node in self._from_inputs and all(place[1:] != old[1:] for old in found[node]):
                found[node].append(place)
                moved = ((other, _move(place, factors)) for other, factors in self._links[node])
                pending += [(other, new) for other, new in moved if new]
        return dict(found)

    def in_dim(self, node: Node, dim: int | None) -> list[int]:
        return [index for index, factor in enumerate(self.factors[node]) if factor.dim == dim]

    def _as_factors(self, node: Node, place: Place) -> Place:
        """A place among the dims of an input, as a place among its factors."""
        batch = None if place.batch is None else self.in_dim(node, place.batch)[0]
        return Place(place.mask, batch, self.in_dim(node, place.position)[0])

    def as_dims(self, node: Node, place: Place) -> Place | None:
        """The reverse, unless B or S shares its dim."""
        factors = self.factors[node]
        if any(len(self.in_dim(node, factors[index].dim)) > 1 for index in place[1:] if index is not None):
            return None
        return Place(
            place.mask, None if place.batch is None else factors[place.batch].dim, factors[place.position].dim
        )

    def follows(self, operand: Node, place: Place, node: Node) -> bool:
        """Whether the node carries the operand's B and S."""
        return any(other is node and _move(place, factors) for other, factors in self._links[operand])

    def _carry(self, node: Node) -> None:
        carried = list(zip(operands(node), self.carries[node] or []))
        factors = self.factors[node] = []
        for dim, size in enumerate(shape(node)):
            splits = [
                [self.factors[x][index].size for index in self.in_dim(x, dims.index(dim))]
                for x, dims in carried
                if dim in dims
            ]
            sizes = max(splits, key=len, default=[]) or ([] if is_size(size, 1) else [size])
            factors += [Factor(dim, size) for size in sizes]
        for x, dims in carried:
            self._link_dims(x, node, dims)
        for x, other, dims in _aligned(node):
            self._link_dims(x, other, dims)

    def _reshape(self, node: Node) -> None:
        x, sizes = first(node), shape(node)
        self.groups[node] = list(_groups(shape(x), sizes))
        old, moves = self.factors[x], {}
        factors: list[Factor] = []
        for taken, dims in _groups([factor.size for factor in old], sizes):
            wide = [dim for dim in dims if not is_size(sizes[dim], 1)]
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

    def _link_dims(self, x: Node, other: Node, dims: table.Dims) -> None:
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
    return Place(place.mask, None if place.batch is None else moves[place.batch], moves[place.position])


def _groups(old: Sequence[Size], new: Sequence[Size]) -> Iterator[Group]:
    start = stop = (0, 0)
    while stop != (len(old), len(new)):
        (i, j), (a, b) = stop, start
        old_is_behind = math.prod(map(hint, old[a:i])) <= math.prod(map(hint, new[b:j]))
        i, j = stop = (i + 1, j) if j == len(new) or (i < len(old) and old_is_behind) else (i, j + 1)
        if stop == (len(old), len(new)) or same_size(math.prod(old[a:i]), math.prod(new[b:j])):
            yield range(a, i), range(b, j)
            start = stop


def _aligned(node: Node) -> Iterator[tuple[Node, Node, table.Dims]]:
    """Dims that an op lines up although it does not carry them, such as a mask's columns and the keys."""
    op = op_of(node)
    if op is table.SDPA:
        _, key, value, *mask = operands(node)
        yield value, key, (*range(rank(value) - 1), None)
        for x in mask:
            yield x, key, (*range(rank(key) - rank(x), rank(key) - 2), None, rank(key) - 2)[-rank(x) :]
    elif op in table.MATMULS:
        a, b = operands(node)
        if rank(a) == rank(b) > 2:
            yield a, b, (*range(rank(a) - 2), None, rank(a) - 2)
    elif op in table.LOSSES and rank(node) == 0:
        scores, target = operands(node)[:2]
        if rank(scores) == rank(target) + 1 > 1:
            yield target, scores, (0, *range(2, rank(scores)))
    elif op in _KEEP_POSITIONS and rank(first(node)) == rank(node):
        sizes = zip(shape(first(node)), shape(node))
        yield first(node), node, tuple(dim if is_size(*pair) else None for dim, pair in enumerate(sizes))
    elif op is aten.index and (carried := table.carries(node)):
        dims = list(carried[0])
        for (dim, index), own in zip(table.indexed_dims(node)[0].items(), carried[1:]):
            wide = [to for to, size in zip(own, shape(index)) if not is_size(size, 1)]
            if len(wide) == 1 and wide[0] not in dims and _counts_up(index):
                dims[dim] = wide[0]
        yield first(node), node, tuple(dims)


def _counts_up(node: Node) -> bool:
    """Whether the elements are 0, 1, 2 and so on."""
    if op_of(node) is aten.arange:
        given = arguments(node)
        return is_size(given.get("start", 0), 0) and is_size(given.get("step", 1), 1)
    adds_nothing = op_of(node) is aten.add and not is_tensor(node.args[1]) and is_size(node.args[1], 0)  # type: ignore[arg-type]
    return (adds_nothing or op_of(node) in table.COPIES or table.is_reshape(node)) and _counts_up(first(node))
