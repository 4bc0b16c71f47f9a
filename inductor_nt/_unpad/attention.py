"""Attention on packed rows. Its requirement is that no kept query sees a key that was dropped."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from . import carries as table
from . import runtime
from .axes import Place
from .doubts import Doubts, Leak
from .facts import lift
from .nodes import Proxy, Size, aten, first, is_size, op_of, rank, shape, value
from .patterns import Attention
from .values import laid_out_as


class Kind(enum.IntEnum):
    """What a mask amounts to on the kept positions. The first two need no mask in the kernel."""

    FULL = 0
    CAUSAL = 1
    ANY = 2


class _Side(NamedTuple):
    """The queries, or the keys and values. With no place, all B x length positions are kept."""

    place: Place | None
    length: Size


class Attentions:
    def __init__(self, doubts: Doubts, kinds: Sequence[Kind]) -> None:
        self.doubts, self.facts, self.values = doubts, doubts.facts, doubts.values
        self.call, self._kinds = self.values.builder.call, kinds
        # One for each distinct mask: whether it leaks, is full and is causal.
        self.verdicts: list[Node] = []

    def emit(self, node: Node, attention: Attention, may_pack: bool) -> bool:
        """Give `node` its rows, or its dense value if only the keys are packed. False if neither applies."""
        values, query, written_out = self.values, attention.query, bool(attention.steps)
        key, val = _ungrouped(attention.key, attention.value, written_out)
        key_place = self._place(key, -1 if written_out else -2)
        queries = _Side(
            self._place(node, -2) if may_pack and self._place(query, -2) else None, shape(node)[-2]
        )
        is_packed = key_place and self._place(val, -2) and (queries.place or key in values.rows)
        keys = _Side(key_place if is_packed else None, shape(val)[-2])
        anchor = query if queries.place else key if keys.place else None
        if anchor is None:
            return False
        place = values.places[anchor][0]
        batch = 1 if place.batch is None else values.axes.factors[anchor][place.batch].size
        learnt: list[Node] = []
        self.facts.bias(attention.bias, learnt.append, attention.steps)
        is_fusable = not any(
            self.doubts.has(x) or x in attention.steps or not value(x).is_floating_point() for x in learnt
        )
        if not is_fusable or not _heads_match(node, attention, batch):
            return False

        device, scores = value(node).device, (*shape(node)[:-1], keys.length)
        options = self._masking(node, attention, (queries, keys), batch, scores, bool(learnt))
        tensors = [
            self._rows(x, side, node, batch, x is key and written_out)
            for x, side in ((query, queries), (key, keys), (val, keys))
        ]
        if len({value(x).dtype for x in (query, key, val)}) > 1:
            tensors = [x.to(value(node).dtype) for x in tensors]
        offsets, key_offsets = (self._offsets(side, batch, device) for side in (queries, keys))
        if key_offsets.node is not offsets.node:
            options |= {"key_offsets": key_offsets, "key_max_seqlen": keys.length}
        options |= {"max_seqlen": queries.length, "scale": attention.scale, "dropout_p": attention.dropout_p}
        out = values.builder.call_as(
            node, runtime.attend, (*tensors, offsets), options | {"cap": attention.cap}
        )
        out = out.to(value(node).dtype)
        if queries.place:
            values.rows[node] = out.transpose(0, 1).reshape(values.packed_shape(node))
        else:
            out = out.unflatten(0, (batch, queries.length)).transpose(1, 2)
            values.computed[node] = laid_out_as(node, out)
        return True

    def _place(self, x: Node, dim: int) -> Place | None:
        """The node's place, if B leads and S is the whole of `dim`."""
        place, axes = self.values.place(x), self.values.axes
        if not place or axes.in_dim(x, dim % rank(x)) != [place.position]:
            return None
        is_leading = place.batch is None or (place.batch == 0 and axes.factors[x][0].dim < rank(x) - 2)
        return place if is_leading else None

    def _rows(self, x: Node, side: _Side, node: Node, batch: Size, is_transposed: bool) -> Proxy:
        """(rows, heads, width)"""
        values, own = self.values, tuple(range(rank(x)))
        width = shape(x)[-2 if is_transposed else -1]
        if side.place is None:
            self.doubts.require_exact(x, node)
            rows = values.dense(x).expand([shape(node)[0], *(-1 for _ in own[1:])])
            rows = (rows.mT if is_transposed else rows).reshape([batch, -1, side.length, width])
            return rows.transpose(1, 2).flatten(0, 1)
        if x not in values.rows:
            self.doubts.require_real(x, x, own)
        rows = values.rows[x] if x in values.rows else values.take(x, x, own)
        return (rows.mT if is_transposed else rows).flatten(0, -3).transpose(0, 1)

    def _offsets(self, side: _Side, batch: Size, device: torch.device) -> Proxy:
        if side.place:
            return self.values.packings[side.place.mask].offsets
        return self.call(torch.arange, batch + 1, device=device) * side.length

    def _masking(
        self,
        node: Node,
        attention: Attention,
        sides: tuple[_Side, _Side],
        batch: Size,
        scores: tuple[Size, ...],
        is_learnt: bool,
    ) -> dict[str, Any]:
        values, device = self.values, value(node).device

        def bias(**how: Any) -> Proxy | None:
            """(B, heads, Sq, Sk), compact."""
            found = self.facts.bias(attention.bias, steps=attention.steps, **how)
            if attention.bias is None or not isinstance(found, Proxy):
                return None
            own = shape(attention.bias) if attention.steps else scores
            found = found if attention.steps else lift(found, attention.bias, node)
            if len(own) == 4 and is_size(own[0], batch):
                return found
            lead, heads = len(own) - 2, math.prod(own[:-2]) // batch
            groups = [(0, lead, 0, 2), (lead, lead + 1, 2, 3), (lead + 1, lead + 2, 3, 4)]
            return self.call(runtime.regroup, found, list(own), [batch, heads, *own[-2:]], groups)

        keeps = [
            values.packings[side.place.mask].keep
            if side.place
            else self.call(torch.ones, (batch, side.length), dtype=torch.bool, device=device)
            for side in sides
        ]
        mask: Proxy | None = self.call(runtime.with_causal, bias(), *keeps, attention.is_causal)
        verdict = self.call(runtime.judge, mask, *keeps)
        if verdict.node not in self.verdicts:
            self.verdicts.append(verdict.node)
        reason = "attention lets a real position see padded ones"
        self.doubts.require(verdict[0], Leak(attention.key, node, reason))
        number = self.verdicts.index(verdict.node)
        kind = self._kinds[number] if number < len(self._kinds) else Kind.ANY
        options: dict[str, Any] = {"is_causal": kind is Kind.CAUSAL}
        if kind is not Kind.ANY:
            mask = bias(learnt=values.dense, has_masks=False)
        elif is_learnt:
            mask = self.call(runtime.with_causal, bias(learnt=values.dense), *keeps, attention.is_causal)
        if mask is not None:
            columns = [
                side.place and self.call(runtime.columns, *values.packings[side.place.mask]) for side in sides
            ]
            options["attn_mask"] = self.call(runtime.by_rank, mask, *columns)
        return options


def _heads_match(node: Node, attention: Attention, batch: Size) -> bool:
    """The leading dims are the result's, except that keys and values may have fewer heads, and dim 0 may be 1."""
    lead = shape(node)[:-2]
    query, key, val = (shape(x)[:-2] for x in attention[:3])
    if not len(lead) == len(query) == len(key) == len(val) > 0:
        return False
    has_heads = len(lead) == 2 and is_size(lead[0], batch)
    firsts = all(
        is_size(own[0], lead[0]) or (is_size(lead[0], batch) and is_size(own[0], 1))
        for own in (query, key, val)
    )
    others = all(map(is_size, query[1:] + key[1:], lead[1:] + val[1:]))
    return firsts and others and (has_heads or all(map(is_size, key[1:], lead[1:])))


def _ungrouped(key: Node, val: Node, is_transposed: bool) -> tuple[Node, Node]:
    """Keys and values from before each head was repeated for its group of queries."""
    sources = [_before_repeat(x) for x in (key, val)]
    if (
        is_transposed
        or not (sources[0] and sources[1])
        or not is_size(shape(sources[0])[1], shape(sources[1])[1])
    ):
        return key, val
    return sources[0], sources[1]


def _before_repeat(node: Node) -> Node | None:
    while op_of(node) in (aten.contiguous, aten.alias):
        node = first(node)
    if op_of(node) is aten.repeat_interleave and rank(node) == 4 and isinstance(node.args[1], int):
        kept = all(is_size(shape(node)[dim], shape(first(node))[dim]) for dim in (0, 2, 3))
        return first(node) if kept and rank(first(node)) == 4 else None
    if not table.is_reshape(node) or op_of(first(node)) is not aten.expand or rank(node) != 4:
        return None
    wide, source = shape(first(node)), first(first(node))
    if len(wide) != 5 or rank(source) != 5:
        return None
    expected = (*wide[:2], 1, *wide[3:], wide[0], *wide[3:])
    return source if all(map(is_size, (*shape(source), shape(node)[0], *shape(node)[2:]), expected)) else None
