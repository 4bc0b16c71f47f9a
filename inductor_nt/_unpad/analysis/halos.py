"""The padded positions that a window along S reads are kept, by all that leads to it.

Under two centred convolutions of three taps, the second's operand keeps one more position at each end of a sequence,
and the first's two. Each such width is a layout, and an op takes its rows from a wider one as from any other.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..nodes import Place, Proxy, is_tuple
from ..rule import Halo, Source, rule_of
from .graph import Analysis
from .sources import Places

# The number of the first such layout. Those of masks and of other sources are all lower.
_FIRST = 1 << 16


def has_halo(place: Place) -> bool:
    return place.layout >= _FIRST


class Halos(NamedTuple):
    """The windows that get one, and the places and sources from before any did."""

    windows: frozenset[Node]
    places: Places
    sources: Mapping[int, Source]

    def with_more(self, analysis: Analysis, causes: Collection[Node]) -> Halos | None:
        """If any of these is a window that has none yet."""
        widths = _widths(analysis, self.places, self.windows)
        more = self._replace(windows=self.windows.union(x for x in causes if rule_of(x).is_windowed))
        return more if more != self and _widths(analysis, self.places, more.windows) != widths else None

    def layouts(self, analysis: Analysis) -> tuple[Places, Mapping[int, Source]]:
        """Inputs and what is known keep their layouts, since they are given or cost nothing."""
        widths, fixed = (
            _widths(analysis, self.places, self.windows),
            analysis.known(()).union(analysis.inputs),
        )
        # A node for each layout, by which to ask for it.
        anchors = {
            own[0].layout: node
            for node, own in self.places.items()
            if len(own) == 1 and (node in fixed or (node, own[0][1:]) not in widths)
        }
        places, sources = dict(self.places), dict(self.sources)
        numbers: dict[tuple[int, Halo], int] = {}

        def widened(node: Node, place: Place) -> Place:
            halo = widths.get((node, place[1:]))
            if halo is None or node in fixed or place.layout not in anchors:
                return place
            number = numbers.setdefault((place.layout, halo), _FIRST + len(numbers))
            keep = functools.partial(_keep, anchors[place.layout], halo)
            sources.setdefault(number, Source(node, place.batch, place.position, keep))
            return place._replace(layout=number)

        for node in filter(places.__contains__, analysis.graph.nodes):
            places[node] = [widened(node, place) for place in places[node]]
        return places, sources


def _widths(analysis: Analysis, places: Places, windows: Collection[Node]) -> dict[tuple[Node, Any], Halo]:
    """For each node and its factors B and S, the halo that its readers need, if any."""
    found: dict[tuple[Node, Any], Halo] = {}
    for node in reversed(analysis.graph.nodes) if windows else ():
        for place in places.get(node, ()):
            own = found.get((node, place[1:]), Halo(0, 0))
            dim = analysis.axes.factors[node][place.position].dim
            for x, theirs in analysis.axes.earlier(node, place):
                more = rule_of(node).halo(x, dim, windows)
                old = found.get((x, theirs[1:]), Halo(0, 0))
                if any(new := Halo(*(max(a + b, c) for a, b, c in zip(own, more, old)))):
                    found[x, theirs[1:]] = new
    # These can only take the rows that their operand has.
    for node in filter(places.get, analysis.graph.nodes):
        rule = rule_of(node)
        for place in places[node] if rule.groups is not None or any(map(is_tuple, rule.operands)) else ():
            for x, theirs in analysis.axes.earlier(node, place):
                if x is rule.operands[0] and (x, theirs[1:]) in found:
                    found[node, place[1:]] = found[x, theirs[1:]]
    return found


def _keep(anchor: Node, halo: Halo, rewrite: Any) -> Proxy:
    return rewrite.values.call(with_halo, rewrite.values.packing(anchor).keep, *halo)


def with_halo(keep: Tensor, before: int, after: int) -> Tensor:
    counts = torch.nn.functional.pad(keep.int(), (after + 1, before)).cumsum(1)
    return counts[:, before + after + 1 :] > counts[:, : keep.shape[1]]
