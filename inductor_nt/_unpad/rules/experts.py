"""Experts: sort the tokens by their expert, count each expert's, call grouped products, and undo the sort.

Each op in between mixes tokens, but as a whole it treats every token on its own. So it runs on the rows as it is.
Anything else that reads the order or the counts, as routing with a capacity does, leaves all of it padded.

The other way to write them is a loop, each turn of which `analysis/selections.py` has made one node.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..analysis.rewrite import Rewrite
from ..dims import Dims
from ..emit.custom import selected
from ..nodes import (
    arguments,
    aten,
    constant,
    elements,
    first,
    hint,
    is_float,
    is_size,
    is_tuple,
    op_of,
    rank,
    shape,
    value,
)
from ..rule import Rule, rule_for, rule_of
from .along import Along, same_places
from .moves import counts_up


class Role(enum.Enum):
    PAIR = "the two results of the sort"
    KEYS = "each slot's expert, sorted"
    ORDER = "the slots, sorted"
    TOKENS = "the token of each sorted slot"
    INVERSE = "the sorted place of each slot"
    COUNTS = "the slots of each expert"
    ENDS = "where each expert's slots end"
    SORTED = "anything with an entry for each sorted slot"
    EXIT = "the same, back in the order of the slots"


class Route:
    """The nodes from a sort to where it is undone. A slot is one of a token's choices of expert."""

    def __init__(self, sort: Node) -> None:
        self.sort, self.choices = sort, first(sort)
        self.roles = {sort: Role.PAIR if is_tuple(sort) else Role.ORDER}
        # A node that picks from a tensor with an entry for each token or slot -> that tensor.
        self.picks: dict[Node, Node] = {}

    @staticmethod
    def starting_at(sort: Node) -> Route | None:
        route, node = Route(sort), sort.next
        pending = set(sort.users)
        while pending:
            if node in pending:
                pending.remove(node)
                if node.op == "output" or rule_of(node).is_pinned or (role := route._role(node)) is None:
                    return None
                route.roles[node] = role
                pending.update(() if role is Role.EXIT else node.users)
            node = node.next
        return route if Role.EXIT in route.roles.values() else None

    def _role(self, node: Node) -> Role | None:
        rule, op = rule_of(node), op_of(node)
        roles = [self.roles.get(x) for x in rule.operands]
        roles = [None if role is Role.EXIT else role for role in roles]
        if roles == [Role.PAIR]:
            return (Role.KEYS, Role.ORDER)[node.args[1]]  # type: ignore[index]
        if roles == [Role.KEYS] and (rule.is_copy or op is aten.clamp):
            return Role.KEYS
        if roles == [Role.KEYS] and op is aten.histc:
            return Role.COUNTS if arguments(node)["min"] == 0 < arguments(node)["max"] else None
        if roles in ([Role.COUNTS], [Role.ENDS]):
            return (
                roles[0]
                if rule.is_copy
                else Role.ENDS
                if op is aten.cumsum and roles[0] is Role.COUNTS
                else None
            )
        if isinstance(rule, GroupedMatmul):
            is_usual = roles == [Role.SORTED, None, Role.ENDS] and list(map(rank, rule.operands)) == [2, 3, 1]
            return Role.SORTED if is_usual else None
        if {Role.ORDER, Role.TOKENS, Role.INVERSE} & set(roles):
            return self._role_of_indexing(node, roles)
        return Role.SORTED if self._keeps_slots_apart(rule, roles) else None

    def _role_of_indexing(self, node: Node, roles: list[Role | None]) -> Role | None:
        op, given, slots = op_of(node), rule_of(node).operands, shape(self.choices)[0]
        is_floored = op is aten.floor_divide or node.kwargs.get("rounding_mode") in ("floor", "trunc")
        if roles == [Role.ORDER] and (is_floored or op is aten.argsort):
            return Role.TOKENS if is_floored else None if arguments(node)["descending"] else Role.INVERSE
        if op is aten.index_put and roles == [None, Role.ORDER, None] and not arguments(node)["accumulate"]:
            is_inverse = rank(node) == 1 and counts_up(given[2]) == 0 and is_size(shape(node)[0], slots)
            return Role.INVERSE if is_inverse else None
        if op is aten.index_copy and roles == [None, Role.ORDER, Role.SORTED] and node.args[1] == 0:
            return Role.EXIT if is_size(shape(node)[0], slots) else None
        if not (op is aten.index and len(arguments(node)["indices"]) == 1):
            return None
        if roles == [Role.SORTED, Role.INVERSE]:
            return Role.EXIT
        each = (
            1
            if roles == [None, Role.ORDER]
            else constant(given[1].args[1])
            if roles == [None, Role.TOKENS]
            else None
        )
        if not isinstance(each, int) or not is_size(shape(given[0])[0] * each, slots):
            return None
        self.picks[node] = given[0]
        return Role.SORTED

    def _keeps_slots_apart(self, rule: Rule, roles: list[Role | None]) -> bool:
        if not set(roles) <= {Role.SORTED, Role.KEYS, None} or op_of(rule.node) is aten.expand:
            return False
        if rule.groups is not None:
            return rule.groups[0] == (range(1), range(1))
        if rule.dims is None:
            return False
        return all(
            dims[:1] == (0,)
            if role
            else all(dim != 0 or is_size(size, 1) for dim, size in zip(dims, shape(x)))
            for x, dims, role in zip(rule.operands, rule.dims, roles)
        )

    def links(self, node: Node) -> Iterable[tuple[Node, Node, Dims]]:
        return [(self.choices, node, (0,))] if self.roles[node] is Role.EXIT else []

    def emit(self, node: Node, rewrite: Rewrite) -> bool:
        values, role, rule = rewrite.values, self.roles[node], rule_of(node)
        if not self._can_pack(rewrite):
            return False
        made, packing = rewrite.inner, values.packing(self.choices)

        def operand(x: Node) -> Any:
            if x is self.picks.get(node) or (x is self.choices and node is self.sort):
                return rewrite.rows_in(x, packing)
            if x not in made:
                rewrite.doubts.require_exact(x, node)
            return made[x] if x in made else values.dense(x)

        if role is Role.EXIT:
            order = next(x for x in made if self.roles.get(x) is Role.ORDER)
            source = next(x for x in rule.operands if self.roles.get(x) is Role.SORTED)
            values.rows[node] = values.builder.call_as(node, unsorted, (made[source], made[order]), {})
        elif rule.groups is not None:
            sizes = [-1, *shape(node)[1:]]
            made[node] = values.builder.call_as(
                node, aten.reshape.default, (made[rule.operands[0]], sizes), {}
            )
        elif role is not Role.INVERSE:
            made[node] = values.repeat(node, list(map(operand, rule.operands)))
            if self._is_copy_of_tokens(node) and not rewrite.is_eager:
                made[node].node.meta["is_not_stored"] = True
        return True

    def _is_copy_of_tokens(self, node: Node) -> bool:
        """It has each token once for each choice, and the backward pass can make it again at little cost."""
        rule = rule_of(node)
        own = [x for x in rule.operands if self.roles.get(x) is Role.SORTED and is_float(x)]
        return node in self.picks or (
            rule.is_elementwise and len(own) == 1 and self._is_copy_of_tokens(own[0])
        )

    def _can_pack(self, rewrite: Rewrite) -> bool:
        values = rewrite.values
        exits = [node for node, role in self.roles.items() if role is Role.EXIT]

        def leads(x: Node) -> bool:
            """Whether its first factors are the B and S of the choices, and in dim 0."""
            place = values.place(x)
            is_alike = (
                place == values.place(self.choices) and place in ((place[0], 0, 1), (place[0], None, 0))
                if place
                else False
            )
            return is_alike and values.factors[x][place.position].dim == 0  # type: ignore[union-attr]

        has_rows = any(x in values.rows for x in (self.choices, *self.picks.values()) if x < self.sort)
        is_free = has_rows and not any(node in rewrite.padded for node in self.roles)
        return is_free and all(map(leads, [self.choices, *self.picks.values(), *exits]))


def unsorted(x: Tensor, order: Tensor) -> Tensor:
    places = torch.arange(order.shape[0], device=order.device)
    return x[torch.empty_like(order).scatter(0, order, places)]


@rule_for("sort argsort")
class Sort(Along):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        is_flat = rank(self.operands[0]) == 1 and not arguments(node)["descending"]
        route = Route.starting_at(node) if is_flat else None
        for one in route.roles if route else ():
            (self if one is node else rule_of(one)).joint = route


@rule_for("_grouped_mm", "transformers::grouped_mm_fallback")
class GroupedMatmul(Rule):
    is_costly = True

    @property
    def waits(self) -> bool:  # type: ignore[override]
        """Where torch has no kernel for it, the host loops over the groups."""
        x = value(self.operands[0])
        has_kernel = (
            op_of(self.node) is aten._grouped_mm and x.dtype == torch.bfloat16 and not torch.version.hip
        )
        return x.is_cuda and not (has_kernel and torch.cuda.get_device_capability(x.device)[0] in (9, 10))

    def work(self) -> int:
        return elements(self.node) * hint(shape(self.operands[0])[-1])


@rule_for(selected)
class Selected(Rule):
    is_heavy = is_costly = True

    def find_dims(self) -> list[Dims]:
        return self.node.meta["body"].dims

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        picked = (
            x for x, dims in zip(self.operands, self.find_dims()) if any(dim is not None for dim in dims)
        )
        return [link for x in picked for link in same_places(x, self.node) if link[2][:1] == (0,)]

    def needs_exact(self) -> Collection[Node]:
        return self.operands

    def complaint(self) -> str:
        return "a loop over experts reads across positions, padded ones included"

    def work(self) -> int:
        """As if the turns of the loop, each of which puts into the result of the last, had equal shares of the flags."""
        start, turns = self.node, 1
        while first(start).target is selected:
            start = first(start)
        while later := [x for x in start.users if x.target is selected and first(x) is start]:
            start, turns = later[0], turns + 1
        return self.node.meta["body"].work // turns

    @property
    def is_random(self) -> bool:
        return self.node.meta["body"].is_random
