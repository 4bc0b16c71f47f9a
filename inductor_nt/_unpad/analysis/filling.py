"""A rewrite in which one spare row stands for all skipped positions, so that its values are exact everywhere.

That holds for a prompt that is padded on the left: each padded position has the same token and number, and attends
to nothing. Its KV cache is then a plain tensor, and nothing that generation does with a cache needs a guard.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..dims import lift
from ..emit import runtime
from ..emit.relayout import reordered
from ..nodes import Place, Proxy, is_tensor, is_tuple, operands, rank, shape, value
from ..rule import Source, rule_of
from ..rules.attention.masking import Masking, Side
from ..rules.attention.packed import Attention
from .alike import Keys, Unlike
from .doubts import Leak
from .graph import Analysis
from .rewrite import Rewrite
from .sources import Places


def keeps_a_cache(analysis: Analysis) -> bool:
    """Whether the graph gives out, or writes, the keys of an attention."""
    outputs = set(filter(is_tensor, analysis.outputs))

    def sources(node: Node) -> Iterator[Node]:
        while True:
            yield node
            rule = rule_of(node)
            if not (rule.is_copy or rule.is_move) or len(operands(node)) != 1:
                return
            node = operands(node)[0]

    rules = (rule for node in analysis.graph.nodes if isinstance(rule := rule_of(node), Attention))
    return any(x in outputs or rule_of(x).is_pinned for rule in rules for x in sources(rule.parts.key))


def with_queries(
    analysis: Analysis, places: Places, sources: Mapping[int, Source], masks: int
) -> tuple[Places, dict[int, Source]]:
    """One more layout, where the mask describes only a cache that is longer than the prompt: the queries that see a key."""
    number, known = masks + len(sources), analysis.known(())
    for node in analysis.graph.nodes:
        rule = rule_of(node)
        if (
            isinstance(rule, Attention)
            and not places.get(node)
            and _hides_by_flags(rule)
            and rank(node) == 4
            and rule.parts.bias in known
        ):
            factors = [analysis.axes.in_dim(node, dim) for dim in (0, 2)]
            if list(map(len, factors)) == [1, 1]:
                source = Source(node, factors[0][0], factors[1][0], functools.partial(_seeing, rule))
                found = analysis.axes.search([(node, Place(number, source.batch, source.position))], places)
                return found, {**sources, number: source}
    return places, dict(sources)


def _hides_by_flags(rule: Attention) -> bool:
    """Only then can a query attend to nothing."""
    return not rule.parts.steps and is_tensor(rule.parts.bias) and value(rule.parts.bias).dtype == torch.bool  # type: ignore[arg-type]


def _seeing(rule: Attention, rewrite: Rewrite) -> Proxy:
    mask: Any = rule.parts.bias
    sizes = [shape(rule.node)[dim] for dim in (0, 2)]
    return lift(rewrite.values.dense(mask), mask, rule.node).any(3).any(1).expand(sizes).contiguous()


class Filled(Rewrite):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._keys, self._filled = Keys(self), set[Node]()

    def emit(self, node: Node) -> None:
        super().emit(node)
        values = self.values
        if node not in values.rows:
            return
        with contextlib.suppress(Unlike):
            packing = values.packing(node)
            for fails in self._conditions(node, packing.keep):
                self.doubts.require(fails, Leak(node, node, ""))
            self._filled.add(node)
            if not is_tuple(node):
                self.doubts.found[node] = None  # type: ignore[assignment]
                values.computed[node] = values.call(
                    spread_out, values.rows[node], packing.slots, packing.keep, *values.geometry(node)
                )

    def _conditions(self, node: Node, keep: Proxy) -> list[Proxy]:
        """Flags, none of which may be set."""
        rule = rule_of(node)
        if isinstance(rule, Attention) and node in self.fused:
            if not _hides_by_flags(rule) or rule.parts.bias not in self.known:
                raise Unlike("a padded query attends to something")
            sides = Side(None, shape(node)[-2]), Side(None, shape(rule.parts.value)[-2])
            masking = Masking(
                self, node, rule.parts, sides, self.values.extent(node, self.values.places[node][0])[0]
            )
            return [masking.sees_anything(~keep)]
        if rule.joint is not None:
            packed, keys = [rule.joint.choices, *rule.joint.picks.values()], list[Proxy]()
        else:
            packed, keys = self._keys.of(node)
        if not self._filled.issuperset(packed):
            raise Unlike("an operand differs")
        return [self.values.call(differ, key, keep) for key in keys]


def differ(key: Tensor, keep: Tensor) -> Tensor:
    """Whether any two skipped positions have different keys."""
    key = key.expand(*keep.shape, -1)
    first = key.flatten(0, 1).index_select(0, keep.flatten().to(torch.uint8).argmin(0, keepdim=True))
    return ((key != first).any(2) & ~keep).any(1).any()


def spread_out(rows: Tensor, slots: Tensor, keep: Tensor, *fields: Any) -> Tensor:
    """The dense form of rows, with the last at each skipped position."""
    total = slots.shape[0]
    last = reordered(rows, slots.new_full([1], total - 1), total, *fields)
    return runtime.filled(runtime.scatter(rows, slots, None, *fields), last, keep, *fields)
