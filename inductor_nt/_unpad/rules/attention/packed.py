"""Attention on packed rows. Its requirement is that no kept query sees a key that was skipped."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ...analysis.doubts import Leak
from ...analysis.facts import Facts, hides
from ...analysis.graph import Analysis
from ...analysis.rewrite import Rewrite
from ...dims import Dims, Fact, all_but, broadcast, lift, union
from ...emit.runtime import widened
from ...emit.values import Values
from ...nodes import Proxy, Size, arguments, elements, hint, is_float, operands, rank, same_size, shape, value
from ...rule import Rule, Source, rule_for, rule_of
from ..linear import Matmul
from . import runtime
from .heads import heads_match, ungrouped
from .masking import Masking, Side
from .written_out import MATMULS, Parts, parts_of


class Attention(Rule):
    parts: Parts

    def complaint(self) -> str:
        return "attention lets a real position see padded ones"

    def also_padded(self) -> Collection[Node]:
        return self.operands

    def hides_padding(self, doubts: Any) -> bool:
        """As in a step of decoding."""
        bias, facts = self.parts.bias, doubts.facts
        has_mask = bias is not None and (bias in facts.known or facts.is_masked(bias))
        return has_mask and not doubts.has(self.parts.query)

    def absorbs(self) -> Collection[Node]:
        return self.parts.steps

    def gains_from(self) -> Collection[Node]:
        return [self.node, self.parts.value]

    def sources(self, analysis: Analysis, places: Any) -> Iterable[Source]:
        """The mask is what attention hides, if that comes from the inputs of the call."""
        val, axes = self.parts.value, analysis.axes
        columns = axes.in_dim(val, rank(val) - 2)
        has_batch = (
            rank(val) > 2 and bool(axes.in_dim(val, 0)) and same_size(shape(val)[0], shape(self.node)[0])
        )
        if len(columns) == 1 and has_batch and not places.get(val) and analysis.has_mask(self.parts.bias):
            yield Source(val, 0, columns[0], self._keep)

    def _keep(self, rewrite: Rewrite) -> Proxy:
        values, val = rewrite.values, self.parts.value
        sides = Side(None, shape(self.node)[-2]), Side(None, shape(val)[-2])
        seen = Masking(rewrite, self.node, self.parts, sides, values.factors[val][0].size).seen_keys()
        return values.call(widened, seen, values.builder.input("widening", [3]))

    def fuse(self, rewrite: Rewrite, may_pack: bool) -> bool:
        """The node gets its rows, or its dense value if only the keys are packed."""
        values, node, parts = rewrite.values, self.node, self.parts
        query, is_written_out = parts.query, bool(parts.steps)
        key, val = ungrouped(parts.key, parts.value, is_written_out)
        has_queries = may_pack and _has_rows(values, node, -2) and _has_rows(values, query, -2)
        has_keys = _has_rows(values, key, -1 if is_written_out else -2) and _has_rows(values, val, -2)
        has_keys = has_keys and key not in rewrite.blanks.made_exact
        has_keys = has_keys and (has_queries or (key in values.rows and key not in rewrite.blanks.roots))
        if not (has_queries or has_keys) or rewrite.is_eager:
            return False
        anchor = query if has_queries else key
        batch = values.extent(anchor, values.places[anchor][0])[0]
        learnt: list[Node] = []
        rewrite.facts.bias(parts.bias, learnt.append, parts.steps)
        # A graph that writes to its inputs cannot run again if a late check fails.
        is_late = any(map(_may_hide, learnt)) and not rewrite.analysis.writes.inputs
        is_whole = is_late and learnt == [parts.bias]
        is_fusable = not any(x in parts.steps or not (is_float(x) or is_whole) for x in learnt)
        if not is_fusable or not heads_match(node, parts, batch) or (parts.sinks and not has_queries):
            return False

        queries = Side(values.packing(node) if has_queries else None, shape(node)[-2])
        keys = Side(values.packing(key) if has_keys else None, shape(val)[-2])
        masking = Masking(rewrite, node, parts, (queries, keys), batch)
        # Where padded keys are seen but come from masked rows, they are computed, and the queries stay packed.
        if has_queries and has_keys and rewrite.blanks.cheap >= {key, val}:
            masking.leaks = [Leak(x, x, "") for x in (key, val)]
        options = masking.late_options() if is_late else masking.options(bool(learnt))
        if parts.sinks:
            own = all_but(parts.sinks, [-1])
            rewrite.doubts.require_real(parts.sinks, node, own)
            options["sinks"] = values.take(parts.sinks, node, own).flatten(0, -3).transpose(0, 1)
        tensors = [
            self._rows(rewrite, query, queries, batch, False),
            self._rows(rewrite, key, keys, batch, is_written_out),
            self._rows(rewrite, val, keys, batch, False),
        ]
        if len({value(x).dtype for x in (query, key, val)}) > 1:
            tensors = [x.to(value(node).dtype) for x in tensors]
        offsets, key_offsets = (_offsets(values, side, batch, value(node).device) for side in (queries, keys))
        if key_offsets.node is not offsets.node:
            options |= {"key_offsets": key_offsets, "key_max_seqlen": keys.length}
        options |= {"max_seqlen": queries.length, "scale": parts.scale, "dropout_p": parts.dropout_p}
        out = values.builder.call_as(node, runtime.attend, (*tensors, offsets), options | {"cap": parts.cap})
        out = out.to(value(node).dtype)
        if has_queries:
            values.rows[node] = out.transpose(0, 1).reshape(values.packed_shape(node))
        else:
            values.computed[node] = values.laid_out(
                node, out.unflatten(0, (batch, queries.length)).transpose(1, 2)
            )
        rewrite.fused.update(parts.steps)
        return True

    def _rows(self, rewrite: Rewrite, x: Node, side: Side, batch: Size, is_transposed: bool) -> Proxy:
        """(rows, heads, width)"""
        values, width = rewrite.values, shape(x)[-2 if is_transposed else -1]
        if side.packing is None:
            rewrite.doubts.require_exact(x, self.node)
            rows = values.dense(x).expand([shape(self.node)[0], *(-1 for _ in range(1, rank(x)))])
            rows = (rows.mT if is_transposed else rows).reshape([batch, -1, side.length, width])
            return rows.transpose(1, 2).flatten(0, 1)
        rows = rewrite.rows_in(x, side.packing)
        return (rows.mT if is_transposed else rows).flatten(0, -3).transpose(0, 1)


def _may_hide(term: Node) -> bool:
    """Whether a term of the bias that is not known ahead is a mask: bool, or with a hiding number put into it."""
    rule = rule_of(term)
    if rule.is_copy or rule.is_move:
        return not is_float(term) or any(map(_may_hide, rule.moved()))
    return not is_float(term) or any(map(hides, (rule.branches() or ())[1:]))


def _has_rows(values: Values, x: Node, dim: int) -> bool:
    """Whether B leads and S is the whole of `dim`."""
    place = values.place(x)
    if not place or values.in_dim(x, dim % rank(x)) != [place.position]:
        return False
    return place.batch is None or (place.batch == 0 and values.factors[x][0].dim < rank(x) - 2)


def _offsets(values: Values, side: Side, batch: Size, device: torch.device) -> Proxy:
    return (
        side.packing.offsets
        if side.packing
        else values.call(torch.arange, batch + 1, device=device) * side.length
    )


@rule_for("scaled_dot_product_attention")
class Fused(Attention):
    is_heavy = is_costly = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        given = arguments(node)
        tensors = given["query"], given["key"], given["value"], given["attn_mask"]
        self.parts = Parts(*tensors, (), given["scale"], None, given["dropout_p"], given["is_causal"])
        self.is_grouped = given["enable_gqa"]

    @classmethod
    def claims(cls, node: Node) -> bool:
        is_fixed = isinstance(arguments(node)["scale"], (int, float, type(None)))
        return is_fixed and all(rank(x) == rank(node) for x in operands(node)[:3])

    def find_dims(self) -> list[Dims]:
        query, key, _, *mask = self.operands
        keys = all_but(key, [-1, -2, *([-3] if self.is_grouped else [])])
        return [
            all_but(query, [-1]),
            keys,
            keys,
            *((*broadcast(x, self.node)[:-1], None) for x in mask if rank(x)),
        ]

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        _, key, val, *mask = self.operands
        yield val, key, (*range(rank(val) - 1), None)
        for x in filter(rank, mask):
            yield x, key, (*range(rank(key) - rank(x), rank(key) - 2), None, rank(key) - 2)[-rank(x) :]

    def runs_on_rows(self, position: int) -> bool:
        """Where S is a leading dim, each position attends among its own parts. Grouped heads may be that dim."""
        return position < rank(self.node) - 2 and not self.is_grouped

    def reads(self, facts: Facts, flags: Sequence[Fact | None]) -> Fact:
        """A key that a known mask hides is not read, nor is its value."""
        mask, keys = self.parts.bias, union(flags[1:3])
        if mask not in facts.known or keys is None or not rank(mask):  # type: ignore[arg-type]
            return super().reads(facts, flags)
        self.may_clear = True
        keys = keys.any([-3, -1] if self.is_grouped else -1, keepdim=True).mT
        seen = facts.call(runtime.seen, lift(facts.compact(mask), mask, self.node), self.parts.is_causal)
        others = super().reads(facts, [flags[0], None, None])
        return union([others, (seen & keys).any(-1, keepdim=True)])

    def work(self) -> int:
        return 2 * elements(self.node) * hint(shape(self.parts.key)[-2])


@rule_for(*MATMULS)
class WrittenOut(Attention, Matmul):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.parts = parts_of(node)  # type: ignore[assignment]

    @classmethod
    def claims(cls, node: Node) -> bool:
        return parts_of(node) is not None

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        yield from super().aligned()
        if rank(self.parts.query) == rank(self.node):
            yield self.parts.query, self.node, all_but(self.node, [-1])
