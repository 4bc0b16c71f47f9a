"""One turn of a loop over experts becomes one node: find a mask's true flags, pick there, compute, and put back there.

The sizes in between depend on the data, and on padding. But if nothing reads them and each pick is treated on its own,
the whole keeps positions apart like any op with `dims`, and so runs on rows.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from ..capture import writes
from ..capture.coordinates import COUNT, depends_on_count
from ..capture.normalise import insert
from ..dims import Dims, whole
from ..emit.custom import Step, selected
from ..nodes import (
    SYMBOLS,
    Unsupported,
    arguments,
    aten,
    elements,
    first,
    hint,
    is_tensor,
    name_of,
    op_of,
    ops,
    rank,
    same_size,
    shape,
)
from ..rule import rule_of

_PICKS, _PUTS = ops("index index_select"), ops("index_put index_add index_copy")


class Body(NamedTuple):
    """What the rule of such a node reads, in ``meta["body"]``."""

    dims: list[Dims]
    work: int  # If every flag were true.
    is_random: bool


def fold(graph: Graph) -> None:
    """Raises `Unsupported` if any size that depends on the data is left."""
    if not (sources := graph.find_nodes(op="call_function", target=aten.nonzero.default)):
        return
    for node in list(graph.nodes):
        if op_of(node) in _PUTS and any(map(_is_picked, node.all_input_nodes)) and not _is_picked(node):
            _Selection(node).replace()
    graph.eliminate_dead_code(writes.has_effect)
    for node in graph.nodes:
        node.meta.pop("rule", None)
        if _is_picked(node) or _names_count(node):
            raise _refusal(sources[0])


def _refusal(node: Node) -> Unsupported:
    return Unsupported(f"{name_of(node)} has a size that depends on the data", node)


def _is_picked(node: Node) -> bool:
    return is_tensor(node) and any(map(depends_on_count, shape(node)))


def _names_count(node: Node) -> bool:
    found: list[Any] = []
    map_aggregate((node.args, node.kwargs), found.append)
    return any(map(depends_on_count, found))


def _slot_dim(node: Node) -> int:
    """The dim with an entry for each true flag."""
    dims = [dim for dim, size in enumerate(shape(node)) if depends_on_count(size)]
    if len(dims) != 1 or hint(shape(node)[dims[0]]) != COUNT:
        raise _refusal(node)
    return dims[0]


def _coordinate(node: Node) -> tuple[Node, int]:
    """The mask and the dim of it, if the node is a column of its ``nonzero``."""
    x, dim = node, None
    if node.target is aten.select.int and node.args[1] in (1, -1):
        x, dim = first(node), node.args[2]
    elif node.target is operator.getitem and op_of(first(node)) is aten.unbind:
        x, dim = first(first(node)), node.args[1]
    elif node.op == "call_function" and rule_of(node).groups is not None:
        x, dim = first(node), 0
    if x.target is not aten.nonzero.default or list(shape(node)) != [COUNT] or not isinstance(dim, int):
        raise _refusal(node)
    return first(x), dim % rank(first(x))


def _indices(node: Node) -> dict[int, Node]:
    """Of a pick or a put, by the dim of its first operand."""
    given = arguments(node)
    if "indices" in given:
        return {dim: x for dim, x in enumerate(given["indices"]) if x is not None}
    return {given["dim"] % rank(first(node)): given["index"]}


def _is_same(a: Node, b: Node) -> bool:
    """Models often spell ``chosen == expert`` twice."""
    is_pure = a.op == "call_function" and not rule_of(a).is_random and not writes.has_effect(a)
    return a is b or (is_pure and repr((a.target, a.args, a.kwargs)) == repr((b.target, b.args, b.kwargs)))


class _Selection:
    """The nodes that lead to one put."""

    def __init__(self, put: Node) -> None:
        self.put, self.given, self.dims = put, list[Any](), list[Dims]()
        own = {dim: _coordinate(index) for dim, index in _indices(put).items()}
        self.mask = next(iter(own.values()))[0]
        self.start = self.mask
        # A dim of the mask -> that of the result.
        self.targets = {theirs: dim for dim, (_, theirs) in own.items()}
        self.inner: dict[Node, Step] = {}

    def replace(self) -> None:
        put, count = self.put, rank(self.mask)
        last = self._step(put)
        mask = self._operand(self.mask, tuple(map(self.targets.get, range(count))))
        steps: list[Step] = [("%flags", "aten.nonzero.default", (mask,), ())]
        steps += [(f"%at_{dim}", "aten.select.int", ("%flags", 1, dim), ()) for dim in range(count)]
        rules = list(map(rule_of, self.inner))
        work = sum(rule.work() for rule in rules) // COUNT * elements(self.mask)
        is_own = all({*self.inner, put}.issuperset(x.users) for x in self.inner)
        has_one_mode = all(x.meta["modes"] == put.meta["modes"] for x in self.inner)
        if not (work and is_own and has_one_mode) or any(map(writes.written, self._between())):
            raise _refusal(put)
        program, body = (
            (*steps, *self.inner.values(), last),
            Body(self.dims, work, any(x.is_random for x in rules)),
        )
        if self._picks_sequences():
            self._replace_by_position(program, body)
        else:
            put.target, put.args, put.kwargs = selected, (program, *self.given), {}
            put.meta["body"] = body
        put.meta.pop("rule", None)

    def _picks_sequences(self) -> bool:
        """Whether there is a flag for each entry of dim 0, and all ops keep those of dim 1 apart too."""
        put, sizes = self.put, shape(self.put)

        def has_both(x: Node) -> bool:
            return rank(x) == rank(put) and same_size(shape(x)[1], sizes[1])

        def carries(node: Node) -> bool:
            rule = rule_of(node)
            if op_of(node) in _PICKS and not _is_picked(first(node)):
                return list(_indices(node)) == [0] and has_both(first(node))
            return (
                has_both(node)
                and rule.dims is not None
                and op_of(node) is not aten.expand  # It names that size.
                and rule.runs_on_rows(1)
                and all(
                    has_both(x) and dims[:2] == (0, 1) if _is_picked(x) else 1 not in dims
                    for x, dims in zip(rule.operands, rule.dims)
                )
            )

        is_simple = rank(self.mask) == 1 and rank(put) > 2 and list(_indices(put)) == [0]
        return is_simple and all(map(is_tensor, self.given)) and all(map(carries, self.inner))

    def _replace_by_position(self, program: tuple[Step, ...], body: Body) -> None:
        """Each position becomes a sequence of its own, with its sequence's flag."""
        put, (batch, width, *_) = self.put, shape(self.put)

        def flat(x: Node, dims: Dims) -> Node:
            if dims[:1] != (0,):
                return x
            if x.meta.get("is_by_position"):  # The result of the turn before.
                return first(x)
            if x is self.mask:
                x = insert(
                    put, aten.expand.default, insert(put, aten.unsqueeze.default, x, 1), [batch, width]
                )
                return insert(put, aten.reshape.default, x, [batch * width])
            return insert(put, aten.reshape.default, x, [batch * width, 1, *shape(x)[2:]])

        given = list(map(flat, self.given, self.dims))
        new = insert(put, aten.clone.default, given[0])
        new.target, new.args, new.meta["body"] = selected, (program, *given), body
        put.target, put.args, put.kwargs = aten.reshape.default, (new, list(shape(put))), {}
        put.meta["is_by_position"] = True

    def _between(self) -> Iterator[Node]:
        """Their operands are now read at the put, so no write may come before it."""
        node = min([self.start, *self.inner])
        while node is not self.put:
            yield node
            node = node.next

    def _step(self, node: Node) -> Step:
        args, kwargs, names = node.args, node.kwargs, dict[Node, str]()
        op = "getitem" if node.target is operator.getitem else str(node.target)
        if not (op == "getitem" or op.startswith("aten.")) or writes.has_effect(node):
            raise _refusal(node)
        if node is self.put or (op_of(node) in _PICKS and not _is_picked(first(node))):
            names, source = self._by_coordinates(node)
            args = source, *args[1:]
        elif rule_of(node).groups is not None:
            x, dim = first(node), _slot_dim(node)
            if not same_size(math.prod(shape(x)[: _slot_dim(x)]), math.prod(shape(node)[:dim])):
                raise _refusal(node)
            op, args, kwargs = (
                "aten.reshape.default",
                (x, [*shape(node)[:dim], -1, *shape(node)[dim + 1 :]]),
                {},
            )
        elif not self._keeps_slots_apart(node) or _names_count(node):
            raise _refusal(node)

        def named(x: Any) -> Any:
            if isinstance(x, SYMBOLS):
                self.given.append(x)
                return f"%{len(self.given) - 1}"
            if not isinstance(x, Node) or x in names:
                return names[x] if isinstance(x, Node) else x
            if _is_picked(x) and x not in self.inner:
                self.inner[x] = self._step(x)
            return self.inner[x][0] if x in self.inner else self._operand(x, whole(x))

        given = map_aggregate((args, tuple(kwargs.items())), named)
        return f"%step_{len(self.inner)}", op, *given

    def _by_coordinates(self, node: Node) -> tuple[dict[Node, str], str]:
        """The names of the indices, and of the tensor that they index."""
        x, own = first(node), {dim: _coordinate(index) for dim, index in _indices(node).items()}
        fits = all(
            _is_same(mask, self.mask)
            and (theirs not in self.targets or same_size(shape(x)[dim], shape(mask)[theirs]))
            for dim, (mask, theirs) in own.items()
        )
        if not fits or len({theirs for _, theirs in own.values()}) < len(own):
            raise _refusal(node)
        self.start = min([self.start, *(mask for mask, _ in own.values())])
        dims = tuple(self.targets.get(own[dim][1]) if dim in own else None for dim in range(rank(x)))
        return {index: f"%at_{own[dim][1]}" for dim, index in _indices(node).items()}, self._operand(x, dims)

    def _keeps_slots_apart(self, node: Node) -> bool:
        rule, dim = rule_of(node), _slot_dim(node)
        pairs = [(x, dims) for x, dims in zip(rule.operands, rule.dims or ()) if _is_picked(x)]
        return bool(pairs) and rule.runs_on_rows(dim) and all(dims[_slot_dim(x)] == dim for x, dims in pairs)

    def _operand(self, x: Node, dims: Dims) -> str:
        self.given.append(x)
        self.dims.append(dims)
        return f"%{len(self.given) - 1}"
