"""A node's two forms, packed and dense, and the moves between them.

The packed form has the node's rank, with 1 for B and N for S, so ops keep their dim arguments. It is always
exact. The dense form of a packed node has zeros at skipped positions, and `doubts` follows where those go.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from ..dims import Dims
from ..nodes import Factor, Place, Proxy, is_size, is_tuple, operands, rank, shape, stride_order, value
from . import runtime
from .runtime import Geometry


class Packing(NamedTuple):
    """The inputs that describe one layout."""

    keep: Proxy  # (B, S)
    offsets: Proxy  # (B + 1,)
    slots: Proxy  # (N,): each row's index into the B x S positions.
    total: Any  # N


class Values:
    def __init__(
        self,
        builder: Any,
        factors: Mapping[Node, list[Factor]],
        places: Mapping[Node, list[Place]],
        has_spare_rows: bool,
    ) -> None:
        self.builder, self.call = builder, builder.call
        self.factors, self.places, self.has_spare_rows = factors, places, has_spare_rows
        self.packings: dict[int, Packing] = {}
        self.rows: dict[Node, Proxy] = {}
        self.computed: dict[Node, Proxy] = dict(builder.inputs)
        # The nodes of which only kept positions are read, each with a way to its dense form.
        self.unread: dict[Node, Callable[[], Proxy]] = {}
        self._scattered: dict[Node, Proxy] = {}

    def place(self, node: Node) -> Place | None:
        places = self.places.get(node, ())
        return places[0] if len(places) == 1 else None

    def in_dim(self, node: Node, dim: int | None) -> list[int]:
        return [index for index, factor in enumerate(self.factors[node]) if factor.dim == dim]

    def extent(self, node: Node, place: Place) -> list[Any]:
        """B and S."""
        return [1 if index is None else self.factors[node][index].size for index in place[1:]]

    def packing(self, node: Node) -> Packing:
        place = self.places[node][0]
        if (number := place.layout) not in self.packings:
            sizes, total = self.extent(node, place), self.builder.input(("total", number))
            tensors = {"keep": sizes, "offsets": [sizes[0] + 1], "slots": [total]}
            inputs = (self.builder.input((name, number), own) for name, own in tensors.items())
            self.packings[number] = Packing(*inputs, total)  # type: ignore[call-arg]
        return self.packings[number]

    def geometry(self, node: Node) -> Geometry:
        (place,), factors = self.places[node], self.factors[node]
        sizes, dims = [factor.size for factor in factors], [factor.dim for factor in factors]
        return Geometry(sizes, dims, place.batch, place.position, stride_order(value(node)))

    def dense(self, node: Node) -> Proxy:
        if node in self.computed:
            return self.computed[node]
        if node not in self._scattered:
            packing = self.packing(node)
            keep = packing.keep if self.has_spare_rows else None
            self._scattered[node] = self.call(
                runtime.scatter, self.rows[node], packing.slots, keep, *self.geometry(node)
            )
        return self._scattered[node]

    def dense_forms(self) -> list[Proxy]:
        """Those that have been emitted."""
        return [*self.computed.values(), *self._scattered.values()]

    def repeat(self, node: Node, operands: Sequence[Any], is_shared: bool = False) -> Proxy:
        """The node's op on other operands."""
        if node.op == "get_attr":
            return self.builder.constant(node)
        given = iter(operands)
        args, kwargs = map_arg((node.args, node.kwargs), lambda _: next(given))
        return self.builder.call_as(node, node.target, args, kwargs, is_shared)

    def cast(self, node: Node, result: Proxy) -> Proxy:
        """An operand with no dims that has been given some may have widened the result."""
        has_scalar = any(rank(x) == 0 for x in operands(node))
        return result.to(value(node).dtype) if has_scalar and not is_tuple(node) else result

    def laid_out(self, node: Node, dense: Proxy) -> Proxy:
        return self.call(runtime.laid_out, dense, list(shape(node)), stride_order(value(node)))

    def packed_shape(self, node: Node) -> list[Any]:
        packed = self.geometry(node).packed(self.packing(node).total)
        return [product([packed[index] for index in self.in_dim(node, dim)]) for dim in range(rank(node))]

    def spread(self, node: Node) -> Proxy:
        """The kept positions, as a fact about the node."""
        return self.call(runtime.spread, self.packing(node).keep, *self.geometry(node))

    def take(self, x: Node, node: Node, dims: Dims) -> Proxy:
        """The rows of `node` from the dense form of `x`, whose `dims` line up with the node's and include B or S."""
        at, slots = self.geometry(node), self.packing(node).slots
        dense = self.dense(x)
        self.unread[x] = lambda: self.dense(x)
        # The factors of x, and which of them each of the node's is.
        sizes: list[Any] = []
        own_dims: list[int] = []
        found: dict[int | None, int] = {}
        for own, (size, dim) in enumerate(zip(shape(x), dims)):
            indices = [] if is_size(size, 1) else self.in_dim(node, dim)
            found |= {index: len(sizes) + step for step, index in enumerate(indices)}
            sizes += [at.sizes[index] for index in indices] or [size]
            own_dims += [own] * max(len(indices), 1)
        b, s = found.get(at.batch), found.get(at.position)
        width, total = at.sizes[at.position], self.packing(node).total
        packed = [{b: 1, s: total}.get(index, size) for index, size in enumerate(sizes)]
        merged = [product([size for size, own in zip(packed, own_dims) if own == d]) for d in range(rank(x))]
        if s is not None:
            if b is not None or at.batch is None:
                rows = self.call(runtime.gather, dense, slots, sizes, own_dims, b, s, list(range(rank(x))))
            else:
                rows = self.call(runtime.picked, dense.reshape(sizes), slots % width, s).reshape(merged)
            self.builder.describe(rows, x, merged, is_contiguous=True)
            return rows
        rows = self.call(runtime.picked, dense.reshape(sizes), slots.div(width, rounding_mode="trunc"), b)
        # One value for each sequence: its rows go where the node has S.
        rows = rows.movedim(b, 0).reshape([-1, *(1,) * (rank(node) - rank(x)), *merged])
        return rows.transpose(0, at.dims[at.position] + 1).squeeze(0)


def product(sizes: Sequence[Any]) -> Any:
    # A proxy can be multiplied by a symbolic size, but not the other way round.
    wide = sorted(
        (size for size in sizes if type(size) is not int or size != 1), key=lambda s: not isinstance(s, Proxy)
    )
    return functools.reduce(operator.mul, wide) if wide else 1
