"""Ops that pick, join or repeat elements. Where their indices are known, a fact moves as the elements do."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..analysis.facts import Facts
from ..analysis.graph import Analysis
from ..analysis.rewrite import Rewrite
from ..dims import Dims, Fact, all_but
from ..emit import runtime
from ..emit.values import Values
from ..nodes import (
    Proxy,
    arguments,
    aten,
    constant,
    hint,
    is_size,
    is_tensor,
    is_tuple,
    op_of,
    operands,
    rank,
    shape,
    value,
)
from ..rule import Halo, Rule, Source, rule_for, rule_of
from .along import Along
from .layouts import place_along, source_at


class Move(Rule):
    is_move = keeps_zero = may_clear = True

    def reads(self, facts: Facts, flags: Sequence[Fact | None]) -> Fact:
        if not facts.is_move(self.node):
            return super().reads(facts, flags)
        return self.move(facts.values, flags[: len(self.moved())], False)

    def move(self, values: Values, facts: Sequence[Any], fill: Any) -> Fact:
        indices = [values.dense(index) for index in self.operands[1:]]
        wide = facts[0].expand(self.sizes_to_move())
        if op_of(self.node) is aten.take_along_dim and arguments(self.node)["dim"] is None:
            wide = wide.contiguous()  # It views its operand as one dim.
        moved = values.repeat(self.node, [wide, *indices], is_shared=True)
        return moved if is_tuple(self.node) else values.call(runtime.compacted, moved)

    def sizes_to_move(self) -> list[Any]:
        """To which a fact is expanded first."""
        return [size if dim is None else -1 for size, dim in zip(shape(self.operands[0]), self.dims[0])]  # type: ignore[index]


@rule_for("select unbind index_select flip roll repeat tile rot90 fliplr")
class Rearrange(Move, Along):
    pass


@rule_for("repeat_interleave")
class RepeatEach(Move, Along):
    @classmethod
    def claims(cls, node: Node) -> bool:
        return node.target is not aten.repeat_interleave.Tensor


@rule_for("narrow_copy split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk hsplit dsplit")
class Cut(Move, Along):
    is_cut = True


@rule_for("slice narrow")
class Slice(Cut):
    """Along S it keeps the positions that its operand kept, as where a head gets only the last few, or the reverse."""

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        """A causal convolution pads both ends, and what it gives is cut back to the positions that it took."""
        return [(x, self.node, dims) for x, dims in rule_of(self.operands[0]).overhangs(self.node)]

    def halo(self, x: Node, dim: int, windows: Collection[Node]) -> Halo:
        whole, start = (
            self.operands[0],
            hint(arguments(self.node)["start"] or 0) if len(self.operands) == 1 else 0,
        )
        if x is whole or not any(own := rule_of(whole).halo(x, dim, windows)):
            return Halo(0, 0)
        start += hint(shape(whole)[dim]) if start < 0 else 0
        return Halo(max(own.before - start, 0), own.after + start)

    def sources(self, analysis: Analysis, places: Any) -> Iterable[Source]:
        x, bounds = self.operands[0], list(arguments(self.node).values())[2:]

        def of_part(rewrite: Rewrite) -> Proxy:
            return rewrite.values.call(
                self.node.target, rewrite.values.packing(x).keep, 1, *bounds
            ).contiguous()

        def of_whole(rewrite: Rewrite) -> Proxy:
            keep = rewrite.values.packing(self.node).keep
            return rewrite.values.call(
                runtime.assigned, keep.new_zeros((1, 1)), keep, shape(x)[self.read()[0]], 1, *bounds
            )

        if len(self.operands) == 1:
            yield from source_at(analysis, self.node, place_along(analysis, places, x, self.read()), of_part)
        if op_of(self.node) is aten.slice and rule_of(x).work():
            yield from source_at(analysis, x, place_along(analysis, places, self.node, self.read()), of_whole)


@rule_for("gather take_along_dim")
class Gather(Move, Along):
    def sizes_to_move(self) -> list[Any]:
        return list(shape(self.operands[0]))


@rule_for("pad constant_pad_nd")
class Pad(Move, Along):
    is_cut = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.fill = constant(arguments(node)["value"] or 0)

    @classmethod
    def claims(cls, node: Node) -> bool:
        given = arguments(node)
        return given.get("mode", "constant") == "constant" and constant(given["value"] or 0) is not None

    def move(self, values: Values, facts: Sequence[Any], fill: Any) -> Fact:
        wide = facts[0].expand(self.sizes_to_move())
        return values.call(aten.constant_pad_nd.default, wide, arguments(self.node)["pad"], fill)


@rule_for("slice_scatter select_scatter")
class Assign(Move, Along):
    is_cut = True

    def find_dims(self) -> list[Dims]:
        own = all_but(self.operands[0], self.read())
        return [
            own,
            own if op_of(self.node) is aten.slice_scatter else tuple(d for d in own if d is not None),
        ]

    def moved(self) -> list[Node]:
        return self.operands

    def needs_exact(self) -> Collection[Node]:
        return ()

    def move(self, values: Values, facts: Sequence[Any], fill: Any) -> Fact:
        (dim,), some = self.read(), next(fact for fact in facts if fact is not None)
        whole, part = (
            some.new_full((1,) * rank(x), fill) if fact is None else fact
            for x, fact in zip(self.operands, facts)
        )
        given = arguments(self.node)
        if "index" in given:
            at = given["index"] + (shape(self.node)[dim] if hint(given["index"]) < 0 else 0)
            part, bounds = part.unsqueeze(dim), (at, at + 1, 1)
        else:
            bounds = given["start"], given["end"], given["step"]
        return values.call(runtime.assigned, whole, part, shape(self.node)[dim], dim, *bounds)


@rule_for("cat stack")
class Join(Move):
    is_cut = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.dim, self.is_stack = arguments(node)["dim"] % rank(node), op_of(node) is aten.stack

    @classmethod
    def claims(cls, node: Node) -> bool:
        return len(set(map(rank, operands(node)))) == 1

    def find_dims(self) -> list[Dims]:
        own = all_but(self.node, [self.dim])
        return [tuple(dim for dim in own if dim is not None) if self.is_stack else own] * len(self.operands)

    def moved(self) -> list[Node]:
        return self.operands

    def needs_exact(self) -> Collection[Node]:
        return ()

    def sources(self, analysis: Analysis, places: Any) -> Iterable[Source]:
        """Along S the whole keeps what its parts do, and a part what the whole does. A part with no layout is all real."""
        if self.is_stack:
            return
        sizes = [shape(x)[self.dim] for x in self.operands]
        own = [place_along(analysis, places, x, [self.dim]) for x in self.operands]

        def of_whole(rewrite: Rewrite) -> Proxy:
            values = rewrite.values
            keeps = [place and values.packing(x).keep for x, place in zip(self.operands, own)]
            return values.call(runtime.joined, _filled_up(keeps, 2, True), sizes, 1)

        def of_part(number: int, rewrite: Rewrite) -> Proxy:
            keep = rewrite.values.packing(self.node).keep
            return keep.narrow(1, sum(sizes[:number]), sizes[number]).contiguous()

        if len({place.batch for place in own if place}) == 1:
            yield from source_at(analysis, self.node, next(filter(None, own)), of_whole)
        place = place_along(analysis, places, self.node, [self.dim])
        for number, x in enumerate(self.operands):
            yield from source_at(analysis, x, place, functools.partial(of_part, number))

    def move(self, values: Values, facts: Sequence[Any], fill: Any) -> Fact:
        parts = _filled_up(facts, rank(self.operands[0]), fill)
        parts = [part.unsqueeze(self.dim) for part in parts] if self.is_stack else parts
        sizes = [1 if self.is_stack else shape(x)[self.dim] for x in self.operands]
        return values.call(runtime.joined, parts, sizes, self.dim)


def _filled_up(facts: Sequence[Any], dims: int, fill: Any) -> list[Fact]:
    filled = next(fact for fact in facts if fact is not None).new_full((1,) * dims, fill)
    return [filled if fact is None else fact for fact in facts]


@rule_for("index")
class Index(Move):
    """``x[...]`` with tensors of integers."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.indices: dict[int, Node] = {
            dim: x for dim, x in enumerate(arguments(node)["indices"]) if x is not None
        }

    @classmethod
    def claims(cls, node: Node) -> bool:
        return all(value(index).dtype not in (torch.bool, torch.uint8) for index in operands(node)[1:])

    def find_dims(self) -> list[Dims]:
        indices = self.indices
        start = min(indices) if max(indices) - min(indices) == len(indices) - 1 else 0
        stop = start + max(map(rank, indices.values()))
        free = iter([*range(start), *range(stop, rank(self.node))])
        own = tuple(None if dim in indices else next(free) for dim in range(rank(self.operands[0])))
        return [own, *(tuple(range(stop - rank(index), stop)) for index in indices.values())]

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        """An index that counts up leaves its dim as it is."""
        own, *others = self.find_dims()
        dims = list(own)
        for (dim, index), theirs in zip(self.indices.items(), others):
            wide = [to for to, size in zip(theirs, shape(index)) if not is_size(size, 1)]
            if len(wide) == 1 and wide[0] not in dims and counts_up(index) == 0:
                dims[dim] = wide[0]
        yield self.operands[0], self.node, tuple(dims)


def counts_up(node: Node) -> Any:
    """If the elements are n, n + 1, n + 2 and so on: 0 where n is, and otherwise 1. Else None."""
    rule = rule_of(node)
    if op_of(node) is aten.arange:
        given = arguments(node)
        is_exact = not value(node).is_floating_point() and is_size(given.get("step", 1), 1)
        return int(not is_size(given.get("start", 0), 0)) if is_exact else None
    if not rule.operands or value(node).dtype not in (torch.int32, torch.int64):
        return None
    if op_of(node) in (aten.add, aten.sub) and (not is_tensor(node.args[1]) or rank(node.args[1]) == 0):  # type: ignore[arg-type]
        start = None if rule.is_pinned else counts_up(rule.operands[0])
        adds_nothing = not is_tensor(node.args[1]) and is_size(node.args[1], 0)  # type: ignore[arg-type]
        return None if start is None else start or int(not adds_nothing)
    is_same = (rule.is_copy or rule.groups is not None) and not rule.is_pinned
    return counts_up(rule.operands[0]) if is_same else None
