"""Remove padding that the user's code only makes in order to undo it.

``unpad(f(pad(x)))`` and ``f(pad(x)).sum(1)``, for any pointwise ``f``, are rewritten to work on the rows of
``x``. The pass runs before the graph is split, so that the backward pass, which has the same patterns, saves
no padded tensor either.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.fx_passes import joint_graph
from torch._inductor.pattern_matcher import (
    CallFunctionVarArgs,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
)
from torch.fx import Node as FxNode
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

from inductor_nt import _primitives
from inductor_nt._layout.dtypes import accumulator
from inductor_nt._layout.sequences import along_rows, lengths_of
from inductor_nt._plugin import decisions
from inductor_nt._plugin.patches import Patches
from inductor_nt._primitives import fill_outside
from inductor_nt._primitives.padding.op import padding_as

Node = Any  # An FX node. Its own type makes every argument a union of twenty types.
aten = torch.ops.aten
_PASS = PatternMatcherPass()

_ALSO_POINTWISE = (torch.ops.prims.convert_element_type.default, aten.alias.default)
# These may change the dims after the first two, and the result's shape says how.
_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.unsqueeze.default)
_SQUEEZES = (aten.squeeze.dim, aten.squeeze.dims)
_REDUCTIONS = {
    aten.sum.dim_IntList: "sum",
    aten.mean.dim: "mean",
    aten.amax.default: "amax",
    aten.amin.default: "amin",
}
_DEEPEST = 64


def _shape(node: Node) -> torch.Size:
    return node.meta["val"].shape


def _dims(node: Node) -> list[int]:
    """The dims that a reduction or a squeeze names, not negative."""
    dims, rank = node.args[1] if len(node.args) > 1 else None, len(_shape(node.all_input_nodes[0]))
    return sorted(dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims or ()))


def _same(a: Any, b: Any) -> bool:
    return statically_known_true(sym_eq(a, b))


class _Padded:
    """The pointwise ops between some calls of ``to_padded`` and `root`, and their other operands."""

    def __init__(self, root: Node, layout: Sequence[Any] | None = None) -> None:
        self.lead, self.layout = _shape(root)[:2], layout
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
            *_REDUCTIONS,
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
        if value.dim() < 2 or not _same(value.shape[:2], self.lead):
            return False
        if op is _primitives.to_padded:
            values, *layout, _, padding = node.args
            if isinstance(padding, FxNode) or layout != list(self.layout or layout):
                return False
            if self.total is not None and not _same(_shape(values)[0], self.total):
                return False
            self.layout, self.total = layout, _shape(values)[0]
            return True
        source = node.all_input_nodes[0] if node.all_input_nodes else None
        if op in (*_REDUCTIONS, *_SQUEEZES):
            return min(_dims(node), default=0) >= 2 and self._visit(source, depth - 1)
        if self._is_rowwise(node):
            keeps_lead = list(node.args[1][:2]) == [0, 1] if op is aten.permute.default else True
            keeps_rank = op is not aten.expand.default or len(_shape(source)) == value.dim()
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
            and not _is_constant(value, len(_shape(node)))
            for node in self.inner
            if node not in self.pads and not self._is_rowwise(node)
            for arg in node.all_input_nodes
        )

    def inputs(self) -> list[Any]:
        assert self.layout is not None
        leaves = [*(pad.args[0] for pad in self.pads), *self.others, *self.layout, self.pads[0].args[3]]
        return [leaf for leaf in leaves if isinstance(leaf, FxNode)]

    def evaluate(
        self, given: dict[Node, Any], pad: Callable[[Node], Tensor], other: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Run the ops with one dim in place of the first two. `pad` and `other` convert the operands."""
        known: dict[Node, Tensor] = {}
        for node in self.inner:
            rank = len(_shape(node))

            def operand(arg: Node, rank: int = rank) -> Any:
                value = known[arg] if arg in known else given[arg]
                if arg in known or not isinstance(value, Tensor) or value.dim() < rank - 1:
                    return value
                return other(value if value.dim() == rank else value[None])

            if node in self.pads:
                known[node] = pad(node)
            elif not self._is_rowwise(node):
                known[node] = node.target(*map_arg(node.args, operand), **map_arg(node.kwargs, operand))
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

        return self.evaluate(given, lambda pad: given[pad.args[0]], other), offsets, lengths, width

    def filling(self, given: dict[Node, Any]) -> Tensor:
        """What the root holds in each sequence's padded positions, as (B, ...) or (1, ...)."""

        def pad(node: Node) -> Tensor:
            values = given[node.args[0]]
            return values.new_full((1, *values.shape[1:]), node.meta["padding"])

        return self.evaluate(given, pad, lambda dense: dense[:, 0])

    def sizes(self) -> list[Node]:
        views = (node for node in self.inner if self._is_rowwise(node))
        return [size for node in views for size in node.all_input_nodes[1:]]


def _is_constant(dense: Tensor, rank: int) -> bool:
    """Along dim 1 of a result of that rank."""
    dim = dense.dim() - rank + 1
    return (
        dim < 0
        or _same(dense.shape[dim], 1)
        or (_same(dense.stride(dim), 0) and statically_known_true(dense.shape[dim] > 0))
    )


def _on_rows(node: Node, rows: Tensor, given: dict[Node, Any]) -> Tensor:
    if node.target in _SQUEEZES:
        return rows.squeeze([dim - 1 for dim in _dims(node)])
    if node.target in _REDUCTIONS:
        return node.target(rows, [dim - 1 for dim in _dims(node)], *node.args[2:], **node.kwargs)
    argument: Any = map_arg(node.args[1], given.__getitem__)
    if node.target is aten.unsqueeze.default:
        return rows.unsqueeze(max(argument % len(_shape(node)) - 1, 1))
    if node.target is aten.permute.default:
        return rows.permute(0, *(dim % len(argument) - 1 for dim in argument[2:]))
    return (rows.expand if node.target is aten.expand.default else rows.reshape)(
        (rows.shape[0], *argument[2:])
    )


def _replace(match: Match, padded: _Padded, compute: Callable[[dict[Node, Any]], Tensor], how: str) -> None:
    inputs = list(dict.fromkeys([*padded.inputs(), *padded.sizes()]))
    decisions.lowered(match.output_node().target, how, match.output_node())
    match.replace_by_example(
        lambda *values: compute(dict(zip(inputs, values))), inputs, run_functional_passes=False
    )


@register_graph_pattern(CallFunctionVarArgs(_primitives.from_padded), pass_dict=_PASS)
def _unpad(match: Match, source: Node, offsets: Node, lengths: Node | None, total: Any) -> None:
    padded = _Padded(source, [offsets, lengths])
    if source not in padded.inner or not _same(padded.total, _shape(match.output_node())[0]):
        return

    def compute(given: dict[Node, Any]) -> Tensor:
        rows, offsets, lengths, _ = padded.rows(given)
        return fill_outside(rows, offsets, lengths, 0).contiguous()

    _replace(match, padded, compute, "the padding before it was removed")


@register_graph_pattern(CallFunctionVarArgs(list(_REDUCTIONS)), pass_dict=_PASS)
def _reduce(
    match: Match, source: Node, dims: Sequence[int] | None = None, keepdim: bool = False, **options: Any
) -> None:
    node = match.output_node()
    if len(_shape(source)) < 2 or 1 not in (dims := _dims(node)):
        return
    padded, name, dtype = _Padded(source), _REDUCTIONS[node.target], node.meta["val"].dtype
    if source not in padded.inner:
        return
    if padded.varies_along_width():
        return decisions.declined(node.target, "it also reads a dense operand at the padded positions", node)
    others = [max(dim - 1, 0) for dim in dims if dim != 1]
    for pad in padded.pads:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            pad.meta["padding"] = padding_as(pad.args[4], pad.meta["val"].dtype)

    def compute(given: dict[Node, Any]) -> Tensor:
        rows, offsets, lengths, width = padded.rows(given)
        filling = padded.filling(given).to(dtype)
        spare = along_rows(width - lengths, filling)
        if name in ("sum", "mean"):
            wide = accumulator(dtype)
            result = _primitives.segment_reduce(rows.to(dtype), offsets, lengths, "sum", wide)
            result = result + torch.where(spare > 0, filling.to(wide) * spare, 0)
            result = result / width if name == "mean" else result
        else:
            result = _primitives.segment_reduce(rows, offsets, lengths, name, dtype)
            both = torch.maximum(result, filling) if name == "amax" else torch.minimum(result, filling)
            result = torch.where(spare == 0, result, torch.where(spare == width, filling, both))
        if others:
            result = getattr(result, name)(others, keepdim)
        return (result.unsqueeze(1) if keepdim else result).to(dtype)

    _replace(match, padded, compute, "it reduces each sequence, with no padding")


class _UnpadPass:
    """Leaves a graph with no padding untouched."""

    def apply(self, graph: torch.fx.Graph) -> int:
        if not graph.find_nodes(op="call_function", target=_primitives.to_padded):
            return 0
        count = _PASS.apply(graph)
        graph.eliminate_dead_code()
        return count


def install(patches: Patches) -> None:
    patches.append(joint_graph.pass_patterns, _UnpadPass())
