"""A node's two forms, packed and dense, and the moves between them.

The packed form has the node's rank, with 1 for B and N for S, so ops keep their dim arguments. It is always
exact. The dense form of a packed node has zeros at padded positions, and `doubts` follows where those go.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from .analysis import Analysis
from .axes import Place
from .builder import Builder
from .carries import Dims
from .nodes import Proxy, hint, is_size, rank, shape, value


class Packing(NamedTuple):
    """The inputs that describe one mask."""

    keep: Proxy  # (B, S)
    offsets: Proxy  # (B + 1,)
    slots: Proxy  # (N,): each row's index into the B x S positions.


class Values:
    def __init__(
        self, analysis: Analysis, places: dict[Node, list[Place]], masks: int, has_spare_rows: bool
    ) -> None:
        self.analysis, self.axes, self.places = analysis, analysis.axes, places
        self.builder = builder = Builder(analysis.traced)
        self.packings = [Packing(builder.input(), builder.input(), builder.input()) for _ in range(masks)]
        self.has_spare_rows = has_spare_rows
        self.rows: dict[Node, Proxy] = {}
        self.computed: dict[Node, Proxy] = dict(builder.inputs)

    def place(self, node: Node) -> Place | None:
        places = self.places.get(node, ())
        return places[0] if len(places) == 1 else None

    def dense(self, node: Node) -> Proxy:
        return self.computed[node] if node in self.computed else self.scatter(node)

    def repeat(self, node: Node, operands: Sequence[Any], is_shared: bool = False) -> Proxy:
        """The node's op on other operands."""
        if node.op == "get_attr":
            return self.builder.create_proxy("get_attr", node.target, (), {})
        given = iter(operands)
        args, kwargs = map_arg((node.args, node.kwargs), lambda _: next(given))
        return self.builder.call_as(node, node.target, args, kwargs, is_shared)

    def total(self, place: Place) -> Proxy:
        return self.builder.size_of(self.packings[place.mask].slots, 0)

    def packed_shape(self, node: Node) -> list[Any]:
        return self._merged(node, self._packed_factors(node))

    def spread(self, node: Node) -> Proxy:
        """The kept positions, as a tensor that broadcasts against the node."""
        place, factors = self._place(node), self.axes.factors[node]
        keep = self.packings[place.mask].keep
        keep = keep.t() if place.batch is not None and place.batch > place.position else keep
        dims = {factors[index].dim for index in place[1:] if index is not None}
        own = [factor.size if index in place[1:] else 1 for index, factor in enumerate(factors)]
        whole = [factor.size if factor.dim in dims else 1 for factor in factors]
        return keep.reshape(own).expand(whole).reshape(self._merged(node, whole))

    def take(self, x: Node, node: Node, dims: Dims) -> Proxy:
        """The rows of `node` from the dense form of `x`, whose `dims` line up with the node's and include B or S."""
        place, factors = self._place(node), self.axes.factors[node]
        packed = self._packed_factors(node)
        split: list[Any] = []
        found: dict[int | None, int] = {}
        sizes: list[Any] = []
        for size, dim in zip(shape(x), dims):
            own = [] if is_size(size, 1) else self.axes.in_dim(node, dim)
            found |= {index: len(split) + step for step, index in enumerate(own)}
            split += [factors[index].size for index in own] or [size]
            sizes.append(_product([packed[index] for index in own] or [size]))
        dense = self.dense(x) if len(split) == rank(x) else self.dense(x).reshape(split)
        batch, position = self._coordinates(place)
        b, s = found.get(place.batch), found.get(place.position)
        if b is not None and s is not None:
            rows = _moved(_moved(dense, (b, s), (0, 1))[batch, position].unsqueeze(0), (0, 1), (b, s))
        elif s is not None:
            rows = _shared(dense, x, s, position)
        else:  # One value for each sequence: its rows go where the node has S.
            rows = _shared(dense, x, found[place.batch], batch).movedim(found[place.batch], 0)
            rows = rows.reshape([-1, *(1,) * (rank(node) - rank(x)), *sizes])
            return rows.transpose(0, factors[place.position].dim + 1).squeeze(0)
        return rows if len(split) == rank(x) else rows.reshape(sizes)

    def scatter(self, node: Node) -> Proxy:
        place, factors = self._place(node), self.axes.factors[node]
        packing, rows = self.packings[place.mask], self.rows[node].reshape(self._packed_factors(node))
        lead = tuple(index for index in place[1:] if index is not None)
        front, outer = tuple(range(len(lead))), [factors[index].size for index in lead]
        rest = [factor.size for index, factor in enumerate(factors) if index not in lead]
        rows = _moved(rows, lead, front).reshape([self.total(place), *rest])
        if self.has_spare_rows:
            is_spare = ~packing.keep.flatten()[packing.slots]
            rows = rows.masked_fill(is_spare.view([-1, *(1 for _ in rest)]), 0)
        filled = rows.new_zeros([_product(outer), *rest]).index_put((packing.slots,), rows)
        return laid_out_as(node, _moved(filled.view([*outer, *rest]), front, lead))

    def _coordinates(self, place: Place) -> tuple[Proxy, Proxy]:
        packing = self.packings[place.mask]
        width = self.builder.size_of(packing.keep, 1)
        return packing.slots.div(width, rounding_mode="trunc"), packing.slots % width

    def _place(self, node: Node) -> Place:
        (place,) = self.places[node]
        return place

    def _packed_factors(self, node: Node) -> list[Any]:
        place = self._place(node)
        sizes: dict[int | None, Any] = {place.batch: 1, place.position: self.total(place)}
        return [sizes.get(index, factor.size) for index, factor in enumerate(self.axes.factors[node])]

    def _merged(self, node: Node, sizes: list[Any]) -> list[Any]:
        return [
            _product([sizes[index] for index in self.axes.in_dim(node, dim)]) for dim in range(rank(node))
        ]


def laid_out_as(node: Node, dense: Proxy) -> Proxy:
    """With the node's shape, and its order of strides, on which later views rely."""
    order = sorted(range(rank(node)), key=lambda dim: -hint(value(node).stride(dim)))
    dense = dense.reshape(list(shape(node))).permute(order).contiguous()
    return dense.permute([order.index(dim) for dim in range(rank(node))])


def _moved(x: Proxy, source: tuple[int, ...], destination: tuple[int, ...]) -> Proxy:
    return x if source == destination else x.movedim(source, destination)


def _shared(dense: Proxy, x: Node, dim: int, index: Proxy) -> Proxy:
    """Entries that many rows share. Their gradient is a long sum, which must not run in half precision."""
    dtype = value(x).dtype
    if dtype.is_floating_point and dtype.itemsize < 4:
        return dense.float().index_select(dim, index).to(dtype)
    return dense.index_select(dim, index)


def _product(sizes: list[Any]) -> Any:
    # A proxy can be multiplied by a symbolic size, but not the other way round.
    wide = sorted(
        (size for size in sizes if type(size) is not int or size != 1), key=lambda s: not isinstance(s, Proxy)
    )
    return functools.reduce(operator.mul, wide) if wide else 1


def combine(function: Callable[[Any, Any], Any], *parts: Proxy | None) -> Proxy | None:
    """Fold the parts that exist."""
    present = [part for part in parts if part is not None]
    return functools.reduce(function, present) if present else None
