"""The record of what an op does with positions. The passes ask it, and `rules/` has one for each op or family.

Most rules only give `find_dims`. That says where a mask's dims go, what runs on packed rows, and how far padding
spreads. The other methods say more where more is known.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Node

from .dims import Dims, Fact, carried, union
from .nodes import Proxy, has_tag, is_float, is_tensor, op_of, operands, ops, rank, value, wide_dims

# Runs of dims, before and after a reshape, that hold the same elements.
Group = tuple[range, range]


class Source(NamedTuple):
    """A node, those of its factors that are B and S, and how a rewrite learns which positions there are real."""

    node: Node
    batch: int | None
    position: int
    keep: Callable[[Any], Proxy]


class Halo(NamedTuple):
    """How many positions before and after its own a result reads."""

    before: int
    after: int


class Rule:
    """As it stands, the rule of an op about which nothing is known: it may read anything.

    `facts`, `values` and `rewrite` are the passes of those names.
    """

    # It is worth packing even if no operand is packed.
    is_heavy = False
    # It is never computed ahead of the model, for the checks.
    is_costly = False
    # Each element of the result comes from the elements that broadcast to it.
    is_elementwise = False
    # The result is the first operand, perhaps in another dtype.
    is_copy = False
    # It only moves elements about: `move` does the same to a fact.
    is_move = False
    # A move that leaves positions in their order, so that its result still counts as a padded tensor.
    is_cut = False
    # Each result reads a run of neighbours, so positions stay in their order although there may be fewer.
    is_windowed = False
    # What a move puts where no element goes.
    fill: Any = 0
    # An operand that is a mask makes the result zero.
    masks_by_zero = False
    # A result that reads zeros is zero or exact, and so is its gradient.
    keeps_zero = False
    # `reads` can leave out some of what `dims` would read.
    may_clear = False
    # It must run as it is, because of a write.
    is_pinned = False
    # Although it is a product, it waits for the device, which a CUDA graph cannot.
    waits = False
    # Several ops that keep positions apart only together, with `emit` and `links` for each of them.
    joint: Any = None
    # Of a reshape, which has no `dims`.
    groups: Sequence[Group] | None = None

    def __init__(self, node: Node) -> None:
        self.node, self.operands = node, operands(node)

    @classmethod
    def claims(cls, node: Node) -> bool:
        """Whether this record covers the call. If not, the op's earlier records are asked."""
        return True

    def find_dims(self) -> list[Dims] | None:
        """One entry for each operand."""
        return None

    @functools.cached_property
    def dims(self) -> list[Dims] | None:
        return self.find_dims()

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        """Dims that the op lines up although it does not carry them, such as a mask's columns and the keys."""
        return ()

    def overhangs(self, cut: Node) -> Iterable[tuple[Node, Dims]]:
        """An earlier node and its dims in `cut`, if that slice of the result has the same positions again."""
        return ()

    def halo(self, x: Node, dim: int, windows: Collection[Node]) -> Halo:
        """What one of `windows` reads of an earlier node, whose positions are those of the result along `dim`."""
        return Halo(0, 0)

    def links(self) -> list[tuple[Node, Node, Dims]]:
        return [*self.aligned(), *(self.joint.links(self.node) if self.joint else ())]

    def needs_exact(self) -> Collection[Node]:
        """The operands for whose skipped elements zeros cannot stand in: indices, and weights that are read whole."""
        if self.dims is None and self.groups is None:
            return self.operands
        pairs = list(zip(self.operands, self.dims or ()))[1:]
        return [x for x, dims in pairs if not is_float(x) or (dims and all(dim is None for dim in dims))]

    def reads(self, facts: Any, flags: Sequence[Fact | None]) -> Fact:
        """Which elements of the result read one that is flagged, given the flags of each operand."""
        pairs = zip(flags, self.dims or ())
        return union(carried(flag, dims, self.node) for flag, dims in pairs if flag is not None)

    def dense(self, facts: Any, given: list[Proxy], flags: Sequence[Fact | None]) -> Proxy:
        """The result from operands whose flagged elements are zeros. It must be right wherever it reads none."""
        return facts.values.repeat(self.node, given)

    def runs_on_rows(self, position: int) -> bool:
        """Whether it can, as it is, if `dims` carries S to this dim of the result."""
        return True

    def packed(self, values: Any, rows: list[Proxy]) -> Proxy:
        """The result's rows from those of the operands."""
        return values.repeat(self.node, rows)

    def on_compact(self, values: Any, given: list[Fact]) -> Fact:
        """An elementwise op on operands that are not expanded."""
        return values.repeat(self.node, given, is_shared=True)

    def fuse(self, rewrite: Any, may_pack: bool) -> bool:
        """Emit a packed form that `dims` does not describe, with what it requires. False if there is none."""
        return self.joint is not None and self.joint.emit(self.node, rewrite)

    def zeros(self, facts: Any) -> Fact | None:
        """Where a mask makes the result zero, and lets no gradient through."""
        return None

    def terms(self) -> list[tuple[Any, float]]:
        """The operands, each with its factor, if the result is their sum."""
        return []

    def branches(self) -> tuple[Node, Any, Any] | None:
        """The condition, and the values where it holds and where it does not, if the op chooses."""
        return None

    def moved(self) -> list[Node]:
        """The operands whose elements a move moves. The others are indices."""
        return self.operands[:1]

    def move(self, values: Any, facts: Sequence[Fact | None], fill: Any) -> Fact:
        """The facts of `moved`, moved likewise. `fill` stands for elements that have none."""
        raise NotImplementedError

    def sources(self, analysis: Any, places: Any) -> Iterable[Source]:
        """The layouts that the op gives rise to, from the places found so far."""
        return ()

    def guesses(self, analysis: Any) -> Iterable[Source]:
        """Those that count only where there is no other."""
        return ()

    def absorbs(self) -> Collection[Node]:
        """Earlier nodes whose work `fuse` takes over."""
        return ()

    def gains_from(self) -> Collection[Node]:
        """The nodes of which a place lets the op do less work."""
        return [self.node] if self.work() else []

    def keeps_blank(self, is_blank: Callable[[Node], bool]) -> bool:
        """Whether a position of the result is zero and passes on no gradient, if it is so in the operands that `is_blank`."""
        given = self.moved() if self.is_move else self.operands
        return self.keeps_zero and self.fill == 0 and all(map(is_blank, given))

    def work(self) -> int:
        """The multiplications of a matrix product or convolution."""
        return 0

    def also_padded(self) -> Collection[Node]:
        """What else must run padded, if this op does so because a requirement of its own failed."""
        return ()

    def hides_padding(self, doubts: Any) -> bool:
        """Whether a mask is meant to keep all doubt out of the result. The checks then ask, and none is passed on."""
        return False

    def complaint(self) -> str | None:
        """What to tell the user if padding reaches a result here."""
        return None

    def image(self, number: int, dims: Collection[int]) -> frozenset[int]:
        """The dims of the result along which lie the elements that lay along these dims of an operand."""
        if self.groups is not None:
            found = {dim for old, new in self.groups if set(old) & set(dims) for dim in new}
        elif self.dims is None:
            found = set()
        else:
            found = {to for dim in dims if (to := self.dims[number][dim]) is not None}
            if self.is_move and self.reads_across(number, dims):
                found |= set(range(rank(self.node))) - set(self.dims[number])
        return wide_dims(self.node) & found

    def reads_across(self, number: int, dims: Collection[int]) -> bool:
        return self.groups is None and any(self.dims is None or self.dims[number][d] is None for d in dims)

    @property
    def is_random(self) -> bool:
        return has_tag(self.node, torch.Tag.nondeterministic_seeded)


class Pinned(Rule):
    """An op that shares memory with a write. A mask's dims go through it, and nothing else is known."""

    is_pinned = True

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule.node)
        self.rule, self.groups, self.is_costly = rule, rule.groups, rule.is_costly

    def find_dims(self) -> list[Dims] | None:
        return self.rule.dims

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        return self.rule.aligned()

    def needs_exact(self) -> Collection[Node]:
        return self.operands

    def work(self) -> int:
        return self.rule.work()


R = TypeVar("R", bound=type[Rule])
# An op, or a tag of torch's -> its records, the latest first.
RULES: dict[Any, list[type[Rule]]] = defaultdict(list)


def rule_for(*keys: Any) -> Callable[[R], R]:
    """Register a record for the ATen ops named in each string, and for any other key, such as "library::op", as it is."""

    def register(record: R) -> R:
        for key in keys:
            for one in ops(key) if isinstance(key, str) and "::" not in key else [key]:
                RULES[one].insert(0, record)
        return record

    return register


def rule_of(node: Node) -> Rule:
    if "rule" not in node.meta:
        node.meta["rule"] = _choose(node)
    return node.meta["rule"]


def _choose(node: Node) -> Rule:
    given = operands(node)
    if node.op != "call_function" or not is_tensor(node) or not all(map(is_tensor, given)):
        return Rule(node)
    if any(value(x).device != value(node).device and rank(x) > 0 for x in given):
        return Rule(node)
    if value(node).dtype in (
        torch.uint16,
        torch.uint32,
        torch.uint64,
        torch.complex32,
    ):  # Few kernels can move them.
        return Rule(node)
    keys = (op_of(node), getattr(op_of(node), "_qualified_op_name", None), *getattr(node.target, "tags", ()))
    return next((one for key in keys for one in RULES.get(key, ()) if one.claims(node)), Rule)(node)
