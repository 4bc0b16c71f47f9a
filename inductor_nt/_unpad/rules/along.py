"""Ops that work along some dims and treat the others position by position. `_dims.py` says which are which."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ... import _dims
from ..analysis.facts import Facts
from ..dims import Dims, Fact, all_but, union, whole
from ..nodes import (
    Proxy,
    arguments,
    aten,
    is_float,
    is_shaped_as,
    is_size,
    is_tensor,
    is_tuple,
    name_of,
    operands,
    ops,
    rank,
    same_size,
    shape,
    value,
    wide_dims,
)
from ..rule import Rule, rule_for, rule_of

_ROWS = {name.replace(".", "_"): row for row in _dims.TABLE for name in row.names.split()}
_AFFIXES = r"^(linalg_|fft_|special_|_safe_|_)|_with_indices$"
_NAMES = (
    " ".join(f"{name} linalg_{name} fft_{name} special_{name} {name}_with_indices" for name in _ROWS)
    + " _softmax _log_softmax _safe_softmax"
)
# Whatever their rank, these arguments are not lined up with the first.
_READ_WHOLE = {"boundaries", "repeats", "q", "spacing", "tensor_indices_or_sections"}


@rule_for(_NAMES)
class Along(Rule):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.row = _ROWS.get(name_of(node)) or _ROWS.get(re.sub(_AFFIXES, "", name_of(node)))
        self.broadcasts = bool(self.row and self.row.broadcasts)

    @classmethod
    def claims(cls, node: Node) -> bool:
        is_binary = node.target in (aten.max.other, aten.min.other)
        return bool(operands(node)) and operands(node)[0] is node.args[0] and not is_binary

    def along(self) -> Any:
        """The dim or dims, as the call names them. None stands for all."""
        return self.row and self.row.dims(*map_arg((self.node.args, self.node.kwargs), value))

    def lined_up(self) -> list[Node]:
        """The operands that have the result's other dims."""
        given, x = arguments(self.node), self.operands[0]
        names = _READ_WHOLE | ({"index"} if name_of(self.node).startswith("index_") else set())
        apart = [given[name] for name in names & given.keys()]
        others = (y for y in self.operands[1:] if not any(y is one or y in _listed(one) for one in apart))
        return [x, *(y for y in others if self.broadcasts or rank(y) == rank(x))]

    def read(self) -> list[int]:
        """The dims that it works along, among those of the operand with the most."""
        count, named = max(map(rank, self.lined_up())), self.along()
        if named is None or isinstance(named, bool) or count == 0:  # The second in var(x, unbiased).
            return list(range(count))
        return sorted({int(dim) % count for dim in (named if isinstance(named, Sequence) else [named])})

    def find_dims(self) -> list[Dims] | None:
        lined, read, node = self.lined_up(), self.read(), self.node
        count = max(map(rank, lined))
        results = node.meta["val"] if is_tuple(node) else [value(node)]
        change = rank(node) - count if len({result.dim() for result in results}) == 1 else None
        # How an operand of a lower rank lines up may depend on the dim, or on sizes.
        is_from_end = type(named := self.along()) is int and named < 0 and 1 not in map(rank, lined)
        is_last = read == list(range(count - len(read), count))
        if any(0 < rank(x) < count for x in lined) and not (is_last or is_from_end):
            return None
        # A tolerance for each matrix lines up with the leading dims.
        if (
            self.row
            and self.row.needs == "matrix"
            and any(wide_dims(x) for x in self.operands if x not in lined)
        ):
            return None

        def target(dim: int) -> int | None:
            before = sum(own < dim for own in read)
            if dim in read or (before and change is None):
                return None
            if before in (0, len(read)) or change == 0:
                to = dim + (change if before else 0)  # type: ignore[operator]
            elif change == -len(read):
                to = dim - before
            else:
                return None
            sizes = [shape(x)[dim - count] for x in lined if rank(x) >= count - dim]
            fits = 0 <= to < rank(node) and all(
                (self.broadcasts and is_size(size, 1)) or same_size(size, shape(node)[to]) for size in sizes
            )
            return to if fits else None

        dims = tuple(map(target, range(count)))
        first = dims[count - rank(lined[0]) :]
        return [first, *(dims[count - rank(x) :] if x in lined[1:] else whole(x) for x in self.operands[1:])]

    def needs_exact(self) -> Collection[Node]:
        """A view cannot be made zero where only one of the two numbers that it joins is in doubt."""
        is_joining = name_of(self.node) == "view_as_complex"
        return (
            self.operands
            if is_joining or (self.row and self.row.needs == "matrix")
            else super().needs_exact()
        )

    def dense(self, facts: Facts, given: list[Proxy], flags: Sequence[Fact | None]) -> Proxy:
        """As for an elementwise op, no operand gets a gradient from where zeros stand in for another."""
        lined, read = self.lined_up(), self.read()
        count = max(map(rank, lined))
        if sum(map(is_float, lined)) < 2 or not read or any(len(own) != count for own in self.dims or ()):
            return facts.values.repeat(self.node, given)
        pairs = list(zip(self.operands, flags))
        where = union(flag.any(read, keepdim=True) for x, flag in pairs if flag is not None and x in lined)
        if where is not None and self.broadcasts:
            given = [
                facts.call(torch.where, where, dense.detach(), dense) if x in lined and is_float(x) else dense
                for x, dense in zip(self.operands, given)
            ]
        return facts.values.repeat(self.node, given)


def _listed(argument: Any) -> Sequence[Any]:
    return argument if isinstance(argument, (list, tuple)) else ()


class KeepsPositions(Along):
    """It mixes positions, but a result of the same size still has each where it was."""

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        return same_places(self.operands[0], self.node)


def same_places(x: Node, node: Node) -> list[tuple[Node, Node, Dims]]:
    if rank(x) != rank(node):
        return []
    return [
        (
            x,
            node,
            tuple(dim if is_size(*pair) else None for dim, pair in enumerate(zip(shape(x), shape(node)))),
        )
    ]


@rule_for("amax max argmax logsumexp special_logsumexp")
class Largest(Along):
    """It does not read what a mask has put far below the rest."""

    def _hidden(self, facts: Facts) -> Fact | None:
        hidden = facts.hidden(self.operands[0], self.read()) if is_float(self.operands[0]) else None
        self.may_clear = hidden is not None
        return hidden

    def reads(self, facts: Facts, flags: Sequence[Fact | None]) -> Fact:
        hidden = self._hidden(facts)
        return super().reads(facts, flags if hidden is None else [flags[0] & ~hidden])  # type: ignore[operator]

    def dense(self, facts: Facts, given: list[Proxy], flags: Sequence[Fact | None]) -> Proxy:
        if (hidden := self._hidden(facts)) is not None:
            given = [given[0].masked_fill(flags[0] & hidden, -torch.inf)]  # type: ignore[operator]
        return facts.values.repeat(self.node, given)


SOFTMAXES = ops("softmax _softmax _safe_softmax special_softmax")


@rule_for(*SOFTMAXES)
class Softmax(Largest, KeepsPositions):
    def zeros(self, facts: Facts) -> Fact | None:
        return self._hidden(facts)


@rule_for("log_softmax _log_softmax special_log_softmax")
class LogSoftmax(Largest, KeepsPositions):
    def reads(self, facts: Facts, flags: Sequence[Fact | None]) -> Fact:
        spread = super().reads(facts, flags)
        return spread | flags[0] if self.may_clear else spread


@rule_for("cumsum cumprod cummax cummin logcumsumexp")
class Scan(KeepsPositions):
    may_clear = True

    def reads(self, facts: Facts, flags: Sequence[Fact | None]) -> Fact:
        return flags[0].cumsum(self.read()[0]) != 0 if self.read() else flags[0]  # type: ignore[union-attr, return-value]


@rule_for("scatter scatter_add scatter_reduce")
class Scatter(Along):
    def needs_exact(self) -> Collection[Node]:
        """0 is as good an index as any, where all that it can reach is in doubt."""
        is_lined_up = all(dims == self.dims[0] for dims in self.dims or ())  # type: ignore[index]
        return () if self.dims and is_lined_up else super().needs_exact()


@rule_for("scatter_add index_add")
class ScatterAdd(Scatter):
    """Where a mask makes the term zero, the index does not matter. A balancing loss counts its tokens so."""

    @classmethod
    def claims(cls, node: Node) -> bool:
        return super().claims(node) and len(set(map(rank, operands(node)))) == 1

    def reads(self, facts: Facts, flags: Sequence[Fact | None]) -> Fact:
        _, index, terms = self.operands
        zeros = facts.zeros(terms) if flags[1] is not None and is_shaped_as(index, terms) else None
        self.may_clear = zeros is not None
        return super().reads(facts, flags if zeros is None else [flags[0], flags[1] & ~zeros, flags[2]])  # type: ignore[operator]


@rule_for("linalg_solve linalg_solve_ex")
class Solve(Along):
    @classmethod
    def claims(cls, node: Node) -> bool:
        return True

    def find_dims(self) -> list[Dims] | None:
        """With one dim fewer, the second operand is read as vectors or as matrices, depending on its sizes."""
        return None if rank(self.operands[1]) == rank(self.operands[0]) - 1 else super().find_dims()


@rule_for("linalg_cross cross")
class Cross(Along):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.broadcasts = True

    def along(self) -> Any:
        return arguments(self.node)["dim"]


@rule_for("searchsorted")
class Search(Rule):
    @classmethod
    def claims(cls, node: Node) -> bool:
        return is_tensor(node.args[1])

    def find_dims(self) -> list[Dims]:
        rows, wanted, *order = self.operands
        return [all_but(rows, [-1]), all_but(wanted, []), *(all_but(x, [-1]) for x in order)]

    def needs_exact(self) -> Collection[Node]:
        return [self.operands[0], *self.operands[2:]]


@rule_for(operator.getitem)
class Item(Rule):
    """One of several results. What is in doubt has been worked out for them all."""

    def find_dims(self) -> list[Dims] | None:
        parent = rule_of(self.operands[0])
        self.keeps_zero = parent.keeps_zero
        if parent.dims is None:
            return None
        kept = {dim for dims in parent.dims for dim in dims}
        kept |= {dim for _, other, dims in parent.aligned() if other is parent.node for dim in dims}
        return [
            tuple(dim if dim in kept and dim < rank(self.node) else None for dim in range(rank(parent.node)))
        ]

    def needs_exact(self) -> Collection[Node]:
        return () if self.dims and rank(self.node) == rank(self.operands[0]) else self.operands

    def keeps_blank(self, is_blank: Callable[[Node], bool]) -> bool:
        return is_blank(self.operands[0])

    def reads(self, facts: Facts, flags: Sequence[Any]) -> Fact:
        return flags[0][self.node.args[1]] if facts.is_move(self.operands[0]) else flags[0]

    def image(self, number: int, dims: Collection[int]) -> frozenset[int]:
        return wide_dims(self.node).intersection(dims)

    def reads_across(self, number: int, dims: Collection[int]) -> bool:
        return False
