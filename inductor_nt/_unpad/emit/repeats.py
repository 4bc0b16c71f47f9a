"""Cuts a graph where its layers repeat, so that each kind of layer is compiled once. Only structure decides."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from .pieces import Piece

# In ops compiled: what one more graph costs to start, what one more call costs for good, and one more tensor across.
_GRAPH, _CALL, _CROSSING = 30, 4, 1
_WINDOWS = (1, 4, 16, 64)


def segments(piece: Piece, wants_layers: bool) -> list[list[Node]]:
    """The nodes of each part, in order. Sizes and constants are in none: each part has its own."""
    body = [node for node in piece.body if not is_free(node)]
    own = [node for node in body if node.meta["is_own"]]
    cuts = _cuts(piece, own, wants_layers)
    if not cuts:
        return [body]
    part = {node: sum(cut <= at for cut in cuts) for at, node in enumerate(own)}
    # The rest is what the rewrite has derived. It goes to the part that uses it, or if several do, to the first that can.
    earliest: dict[Node, int] = {}
    last_write = 0
    for node in body:
        earliest[node] = part.get(
            node, max([last_write, *(earliest.get(x, 0) for x in node.all_input_nodes)])
        )
        last_write = earliest[node] if node.meta["is_pinned"] else last_write
    for node in reversed(body):
        if node not in part:
            users = {part[user] for user in node.users if user in part}
            part[node] = users.pop() if len(users) == 1 and node not in piece.returned else earliest[node]
    found: list[list[Node]] = [[] for _ in range(len(cuts) + 1)]
    for node in body:
        found[part[node]].append(node)
    return found if _is_sound(found) else [body]


def with_own_part(parts: list[list[Node]], nodes: list[Node]) -> list[list[Node]]:
    """These nodes, of which only the last is read by others, run by themselves in the place of that one."""
    found = []
    for part in parts:
        at = part.index(nodes[-1]) if nodes[-1] in part else len(part)
        found += [[node for node in part[:at] if node not in nodes], nodes * (at < len(part)), part[at + 1 :]]
    return list(filter(None, found)) if _is_sound(found) else parts


def _is_sound(parts: Sequence[Sequence[Node]]) -> bool:
    part = {node: number for number, nodes in enumerate(parts) for node in nodes}
    crossing = (
        (x, node) for node in part for x in node.all_input_nodes if part.get(x, part[node]) != part[node]
    )
    return not any((x.meta["is_pinned"] and node.meta["is_pinned"]) or _is_item(node) for x, node in crossing)


def is_free(node: Node) -> bool:
    return node.meta["is_size"] or node.op == "get_attr"


def _is_item(node: Node) -> bool:
    return node.target is operator.getitem and isinstance(node.args[1], int)


def _cuts(piece: Piece, own: Sequence[Node], wants_layers: bool) -> list[int]:
    """The places before which to cut: all those where some run of ops recurs, for the run that leaves least to do."""
    numbers: dict[Hashable, int] = {}
    labels = [numbers.setdefault(_label(piece, node), len(numbers)) for node in own]
    crossing = _crossing(piece, own)
    allowed = dict.fromkeys(at for at in range(1, len(own)) if _may_cut(own[at - 1], own[at]))
    candidates: dict[Hashable, list[int]] = defaultdict(list)
    for width, at in itertools.product(_WINDOWS, allowed):
        candidates["before", tuple(labels[at : at + width])].append(at)
        candidates["after", tuple(labels[max(at - width, 0) : at])].append(at)

    def cost(cuts: Any) -> float:
        kinds = {tuple(labels[a:b]) for a, b in itertools.pairwise([0, *cuts, len(labels)])}
        # A product stores its operands anyway, so a cut before one parts nothing that would be fused.
        calls = sum(_CALL + _CROSSING * crossing[at] + 2 * (not own[at].meta["is_heavy"]) for at in cuts)
        # Only layers can be replayed, which is worth two more graphs.
        return sum(map(len, kinds)) + _GRAPH * (len(kinds) + 2 * (wants_layers and not cuts)) + calls

    def extended(cuts: list[int]) -> tuple[int, ...]:
        """What comes after the last layer may begin otherwise, and what comes before the first may end otherwise."""
        ends = (2 * cuts[0] - cuts[1], 2 * cuts[-1] - cuts[-2])
        return tuple(sorted({*cuts, *(at for at in ends if at in allowed)}))

    found = [cuts for cuts in candidates.values() if len(cuts) > 1]
    return list(min(dict.fromkeys([(), *map(tuple, found), *map(extended, found)]), key=cost))


def _label(piece: Piece, node: Node) -> Hashable:
    def operand(x: Node) -> Any:
        return x.meta.get("form") if x.meta.get("key") in piece.traced.meta["static"] else None

    return node.target, repr(map_arg((node.args, node.kwargs), operand)), node.meta["context"][1]


def _may_cut(before: Node, after: Node) -> bool:
    checkpoint = after.meta["context"][0]
    return not _is_item(after) and (checkpoint is None or checkpoint is not before.meta["context"][0])


def _crossing(piece: Piece, own: Sequence[Node]) -> list[int]:
    """For each place, how many of the values before it are read after it."""
    place = {node: at for at, node in enumerate(own)}
    last_use: dict[Node, int] = {}
    for node in reversed(piece.body):
        at = place.get(node, last_use.get(node, 0))
        last_use |= {x: max(at, last_use.get(x, 0)) for x in node.all_input_nodes}
    changes = [0] * (len(own) + 1)
    for node, at in place.items():
        changes[at + 1] += 1
        changes[max(last_use.get(node, at), at) + 1] -= 1
    return list(itertools.accumulate(changes))
