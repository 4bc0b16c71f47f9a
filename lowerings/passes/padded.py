"""A stretch of a graph that works on padded tensors, and the same work on their rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node as FxNode
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

from inductor_nt import _primitives
from inductor_nt._layout.sequences import along_rows, lengths_of
from inductor_nt._primitives import fill_outside

Node = Any  # An FX node. Its own type makes every argument a union of twenty types.
aten = torch.ops.aten

_ALSO_POINTWISE = (torch.ops.prims.convert_element_type.default, aten.alias.default)
# These may change the dims after the first two, and the result's shape says how.
_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.unsqueeze.default)
_SQUEEZES = (aten.squeeze.dim, aten.squeeze.dims)
REDUCTIONS = {
    aten.sum.dim_IntList: "sum",
    aten.mean.dim: "mean",
    aten.amax.default: "amax",
    aten.amin.default: "amin",
}
_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod, torch.ops.prims.div)
_DEEPEST = 64


def shape_of(node: Node) -> torch.Size:
    return node.meta["val"].shape


def dims_of(node: Node) -> list[int]:
    """The dims that a reduction or a squeeze names, not negative."""
    dims, rank = node.args[1] if len(node.args) > 1 else None, len(shape_of(node.all_input_nodes[0]))
    return sorted(dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims or ()))


def same(a: Any, b: Any) -> bool:
    return statically_known_true(sym_eq(a, b))


class Padded:
    """The pointwise ops between some calls of ``to_padded`` and `root`, and their other operands."""

    def __init__(self, root: Node, layout: Sequence[Any] | None = None) -> None:
        self.lead, self.layout = shape_of(root)[:2], layout
        self.total: int | None = None
        self.inner: dict[Node, None] = {}  # In the order of evaluation.
        self._seen: set[Node] = set()
        self._visit(root, _DEEPEST)
        self.root = root
        self.pads = [node for node in self.inner if node.target is _primitives.to_padded]
        steps = [node for node in self.inner if node not in self.pads and not self._is_rowwise(node)]
        self.others = list(
            dict.fromkeys(arg for node in steps for arg in node.all_input_nodes if arg not in self.inner)
        )

    @staticmethod
    def _is_rowwise(node: Node) -> bool:
        """Whether it has one tensor operand, and an argument that numbers or sizes its dims."""
        return node.target in (
            *_RESHAPES,
            *_SQUEEZES,
            *REDUCTIONS,
            aten.expand.default,
            aten.permute.default,
        )

    def _visit(self, node: Node, depth: int) -> bool:
        if node not in self._seen:
            self._seen.add(node)
            if depth and self._takes(node, depth):
                self.inner[node] = None
        return node in self.inner

    def _takes(self, node: Node, depth: int) -> bool:
        value, op = node.meta.get("val"), node.target
        if not isinstance(op, torch._ops.OpOverload) or not isinstance(value, Tensor):
            return False
        if value.dim() < 2 or not same(value.shape[:2], self.lead):
            return False
        if op is _primitives.to_padded:
            values, *layout, _, padding = node.args
            if isinstance(padding, FxNode) or layout != list(self.layout or layout):
                return False
            if self.total is not None and not same(shape_of(values)[0], self.total):
                return False
            self.layout, self.total = layout, shape_of(values)[0]
            return True
        source = node.all_input_nodes[0] if node.all_input_nodes else None
        if op in (*REDUCTIONS, *_SQUEEZES):
            return min(dims_of(node), default=0) >= 2 and self._visit(source, depth - 1)
        if self._is_rowwise(node):
            keeps_lead = list(node.args[1][:2]) == [0, 1] if op is aten.permute.default else True
            keeps_rank = op is not aten.expand.default or len(shape_of(source)) == value.dim()
            return keeps_lead and keeps_rank and self._visit(source, depth - 1)
        if op._schema.is_mutable or not (torch.Tag.pointwise in op.tags or op in _ALSO_POINTWISE):
            return False
        # An operand of lower rank lines up with later dims, whatever its first two sizes are.
        full_rank = [
            arg for arg in node.all_input_nodes if getattr(arg.meta.get("val"), "ndim", 0) == value.dim()
        ]
        found = [self._visit(arg, depth - 1) for arg in full_rank]
        return any(found) and all(arg in full_rank for arg in node.all_input_nodes if arg in self.inner)

    def varies_along_width(self) -> bool:
        """Whether some other operand differs from one position to the next."""
        return any(
            arg not in self.inner
            and isinstance(value := arg.meta["val"], Tensor)
            and not _is_constant(value, len(shape_of(node)))
            for node in self.inner
            if node not in self.pads and not self._is_rowwise(node)
            for arg in node.all_input_nodes
        )

    def inputs(self) -> list[Any]:
        assert self.layout is not None
        leaves = [*(pad.args[0] for pad in self.pads), *self.others, *self.layout, self.pads[0].args[3]]
        return [leaf for leaf in leaves if isinstance(leaf, FxNode)]

    def evaluate(
        self,
        given: dict[Node, Any],
        pad: Callable[[Node], Tensor],
        other: Callable[[Tensor], Tensor],
        divisor: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Run the ops with one dim in place of the first two. `pad` and `other` convert the operands.

        Some entries of that dim stand for no padded position. `divisor` puts ones there, as integers raise on zero.
        """
        known: dict[Node, Tensor] = {}
        for node in self.inner:
            rank = len(shape_of(node))

            def operand(arg: Node, rank: int = rank) -> Any:
                value = known[arg] if arg in known else given[arg]
                if arg in known or not isinstance(value, Tensor) or value.dim() < rank - 1:
                    return value
                return other(value if value.dim() == rank else value[None])

            if node in self.pads:
                known[node] = pad(node)
            elif not self._is_rowwise(node):
                args, kwargs = list(map_arg(node.args, operand)), dict(map_arg(node.kwargs, operand))
                kwargs.pop("memory_format", None)  # It is for one dim more.
                if _divides_integers(node) and getattr(args[1], "ndim", 0) == rank - 1:
                    args[1] = divisor(args[1])
                known[node] = node.target(*args, **kwargs)
            else:
                known[node] = _on_rows(node, known[node.all_input_nodes[0]], given)
        return known[self.root]

    def rows(self, given: dict[Node, Any]) -> tuple[Tensor, Tensor, Tensor, int]:
        """The root as jagged values, the offsets, the lengths cut to the width, and the width."""
        offsets, lengths, width = map_arg(self.pads[0].args[1:4], given.__getitem__)
        lengths, total = lengths_of(offsets, lengths).clamp(max=width), given[self.pads[0].args[0]].shape[0]

        def other(dense: Tensor) -> Tensor:
            whole = dense.expand(offsets.shape[0] - 1, width, *dense.shape[2:])
            if _is_constant(dense, dense.dim()):
                return _primitives.broadcast(whole[:, 0], offsets, lengths, total)
            return _primitives.from_padded(whole, offsets, lengths, total)

        def divisor(rows: Tensor) -> Tensor:
            return fill_outside(rows, offsets, lengths, 1)

        return self.evaluate(given, lambda pad: given[pad.args[0]], other, divisor), offsets, lengths, width

    def filling(self, given: dict[Node, Any], spare: Tensor) -> Tensor:
        """What the root holds in each sequence's `spare` positions, as (B, ...) or (1, ...)."""

        def pad(node: Node) -> Tensor:
            values = given[node.args[0]]
            return values.new_full((1, *values.shape[1:]), node.meta["padding"])

        def divisor(entries: Tensor) -> Tensor:
            return torch.where(along_rows(spare > 0, entries), entries, 1)

        return self.evaluate(given, pad, lambda dense: dense[:, 0], divisor)

    def sizes(self) -> list[Node]:
        views = (node for node in self.inner if self._is_rowwise(node))
        return [size for node in views for size in node.all_input_nodes[1:]]


def _divides_integers(node: Node) -> bool:
    return node.target.overloadpacket in _DIVISIONS and not node.meta["val"].is_floating_point()


def _is_constant(dense: Tensor, rank: int) -> bool:
    """Along dim 1 of a result of that rank."""
    dim = dense.dim() - rank + 1
    return (
        dim < 0
        or same(dense.shape[dim], 1)
        or (same(dense.stride(dim), 0) and statically_known_true(dense.shape[dim] > 0))
    )


def _on_rows(node: Node, rows: Tensor, given: dict[Node, Any]) -> Tensor:
    if node.target in _SQUEEZES:
        return rows.squeeze([dim - 1 for dim in dims_of(node)])
    if node.target in REDUCTIONS:
        return node.target(rows, [dim - 1 for dim in dims_of(node)], *node.args[2:], **node.kwargs)
    argument: Any = map_arg(node.args[1], given.__getitem__)
    if node.target is aten.unsqueeze.default:
        return rows.unsqueeze(max(argument % len(shape_of(node)) - 1, 1))
    if node.target is aten.permute.default:
        return rows.permute(0, *(dim % len(argument) - 1 for dim in argument[2:]))
    return (rows.expand if node.target is aten.expand.default else rows.reshape)(
        (rows.shape[0], *argument[2:])
    )
