"""Runs the start of a rewritten graph once for positions that are alike, as those of a common prefix are.

The shared rows are those of a smaller layout, which has only the first of such positions. So the packed graph serves
as it is, with that layout's inputs. Only attention changes: a sequence's own rows are its last, and they attend to
all of its rows. Whatever cannot be shared, such as dropout or a loss, gets a row for each kept position again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from ..capture.trace import Checkpoint
from ..emit.pieces import Piece
from ..emit.prefixes import matches
from ..emit.relayout import Copier, reordered
from ..emit.runtime import picked
from ..emit.values import Packing, Values
from ..nodes import Note, Proxy, aten, first, is_size, is_tuple, op_of, rank, shape
from ..rule import rule_of
from ..rules.attention import runtime as attention
from ..rules.attention.heads import ungrouped
from ..rules.attention.packed import Attention
from .alike import Keys, Unlike
from .rewrite import Rewrite

SHARED = "shared"  # In the place of a layout's number.


class Needs(NamedTuple):
    """What the sharing of one node rests on."""

    packed: list[Node]
    keys: list[Proxy]
    # Masks by rank, of which each query's row must agree.
    masks: Sequence[Proxy] = ()
    # How far ahead a query sees, unless the mask tells. None is to the end.
    ahead: Any = 0


class Sharing:
    def __init__(self, rewrite: Rewrite, left_out: Collection[Node]) -> None:
        self.rewrite, self.values, self._keys = rewrite, rewrite.values, Keys(rewrite)
        work = {node: rule_of(node).work() for node in (*self.values.rows, *rewrite.fused)}
        layouts = Counter[int]()
        for node in self.values.rows:
            layouts[self.values.places[node][0].layout] += work[node]
        self.layout = max(layouts, key=layouts.__getitem__, default=0)
        # Why not all is shared.
        self.note: Note | None = None
        self.needs = self._before_work(self._alike(left_out))
        inner = {x for node in self.needs for x in self._inner(node)}
        # The part of the packed work that is shared.
        self.share = sum(work.get(node, 0) for node in {*self.needs, *inner}) / max(sum(work.values()), 1)

    def look(self) -> Piece:
        """The graph that finds the positions that are alike."""
        every = self.needs.values()
        keys = {key.node: key for needs in every for key in needs.keys}
        masks = {mask.node: mask for needs in every for mask in needs.masks}
        given = [*keys.values()], [*masks.values()], [needs.ahead for needs in every]
        found = self.values.call(matches, *self.values.packings[self.layout][:3], *given)
        return self.values.builder.cut((found[0], found[1], found[2]), self._keys.effects)

    def apply(self) -> None:
        """Change the builder's graph, which must have been described."""
        values = self.values
        copy = _Copier(values, values.packings[self.layout])
        rows = {values.rows[node].node: node for node in self.needs}
        for own in rows:
            copy(own)
        for own, node in rows.items():
            if not is_tuple(node):
                own.op, own.target, own.kwargs = "call_function", reordered, {}
                own.args = copy(own), copy.owners, copy.total, *copy.geometry(node)
                own.meta |= {"is_own": False, "is_heavy": False, "is_large": False}

    def _alike(self, left_out: Collection[Node]) -> dict[Node, Needs]:
        found: dict[Node, Needs] = {}
        for node in self.values.rows:
            place = self.values.places[node][0]
            if place.layout != self.layout or place.batch is None or node in left_out:
                continue
            try:
                needs = self._needs(node)
            except Unlike as reason:
                self.note = self.note or Note.at(node, str(reason))
            else:
                found |= {node: needs} if all(x in found for x in needs.packed) else {}
        return found

    def _before_work(self, alike: dict[Node, Needs]) -> dict[Node, Needs]:
        """A key of what only follows the work, such as a label, would prevent sharing and save nothing."""
        wanted: set[Node] = set()
        for node in reversed(alike):
            if node in wanted or any(rule_of(x).work() for x in (node, *self._inner(node))):
                wanted.update([node, *alike[node].packed])
        # A tuple has no rows of its own to hand on.
        wanted |= {
            node for node, needs in alike.items() if any(is_tuple(x) and x in wanted for x in needs.packed)
        }
        return {node: needs for node, needs in alike.items() if node in wanted}

    def _inner(self, node: Node) -> list[Node]:
        rule = rule_of(node)
        return [
            *(rule.joint.roles if rule.joint else ()),
            *(rule.parts.steps if isinstance(rule, Attention) else ()),
        ]

    def _needs(self, node: Node) -> Needs:
        rule = rule_of(node)
        if rule.joint is not None:
            return Needs([rule.joint.choices, *rule.joint.picks.values()], [])
        if not (isinstance(rule, Attention) and node in self.rewrite.fused):
            return Needs(*self._keys.of(node))
        options = _attend_of(self.values.rows[node].node).kwargs
        if options["dropout_p"]:
            raise Unlike("attention's dropout draws anew for each position")
        if "key_offsets" in options:
            raise Unlike("attention reads another sequence")
        parts, keys, masks = rule.parts, [], list[Proxy]()
        if parts.sinks and not (_is_common(parts.sinks, 0) and _is_common(parts.sinks, -2)):
            raise Unlike("attention's sinks may differ between positions")
        ahead: Any = 0 if options["is_causal"] else options.get("window", (None, None))[1]
        if by_rank := options.get("attn_mask"):
            learnt: list[Node] = []
            self.rewrite.facts.bias(rule.parts.bias, learnt.append, rule.parts.steps)
            is_whole = by_rank.args[0].target is attention.with_causal
            if not learnt:
                masks, ahead = [Proxy(by_rank, self.values.builder)], 0
            elif not is_whole and all(rank(x) < rank(node) or _is_common(x, 0) for x in learnt):
                keys = [self._keys.columns(node)]
            else:
                raise Unlike("attention has a learnt bias for each sequence")
        return Needs([parts.query, *ungrouped(parts.key, parts.value, bool(parts.steps))], keys, masks, ahead)


class _Copier(Copier):
    def __init__(self, values: Values, old: Packing) -> None:
        new = values.builder.input
        total = new(("total", SHARED))
        self.total, self.owners = total.node, new(("owners", SHARED), [old.total]).node
        slots, offsets = (
            new(("slots", SHARED), [total]),
            new(("offsets", SHARED), old.offsets.node.meta["form"][0]),
        )
        self._layout = old.keep.node, offsets.node, slots.node
        super().__init__(values, {old.total.node: total.node, old.slots.node: slots.node})

    def arguments(self, node: Any) -> tuple[Any, Any]:
        if node.target is not attention.attend:
            return super().arguments(node)
        query, key, val = map(self, node.args[:3])
        key, val = (self.before(node, picked, x, self.owners) for x in (key, val))
        # These copies are made again in the backward pass, and not stored.
        checkpoint, modes = node.meta["context"]
        key.meta["context"] = val.meta["context"] = checkpoint or Checkpoint({}), modes
        options = node.kwargs | {"key_offsets": node.args[3], "key_max_seqlen": node.kwargs["max_seqlen"]}
        options |= {"align": "end"} | ({"sinks": self(options["sinks"])} if "sinks" in options else {})
        if mask := options.get("attn_mask"):
            own = self.before(mask, attention.columns, *self._layout)
            options["attn_mask"] = self.before(mask, mask.target, mask.args[0], own, mask.args[2])
        return (query, key, val, self._layout[1]), options


def _is_common(x: Node, dim: int) -> bool:
    """Whether it is the same all along this dim, and no input takes a gradient for each entry there."""
    dim = dim % rank(x) - rank(x)
    if is_size(shape(x)[dim], 1):
        return True
    if op_of(x) is not aten.expand and not rule_of(x).is_copy:
        return False
    return rank(first(x)) < -dim or _is_common(first(x), dim)


def _attend_of(rows: Node) -> Any:
    while rows.target is not attention.attend:
        rows = rows.all_input_nodes[0]
    return rows
