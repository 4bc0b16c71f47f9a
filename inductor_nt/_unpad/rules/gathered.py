"""A convolution along S on packed rows: each kept position gathers its own window, and the rest compute nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ..analysis.doubts import Extent, Leak
from ..analysis.graph import Analysis
from ..analysis.rewrite import Rewrite
from ..nodes import Proxy, arguments, is_size, name_of, shape, wide_dims
from ..rule import Source, rule_for
from .layouts import place_along, source_at
from .windows import Convolution

# The windows hold each element taps / stride times. Beyond this, or with groups, that costs more than it saves.
_MOST_COPIES = 5


class Window(NamedTuple):
    """Result i reads the positions ``i * stride - before + j * dilation``, for j below `taps`."""

    taps: int
    stride: int
    dilation: int
    before: Any

    def positions(self, results: Tensor) -> Tensor:
        steps = torch.arange(self.taps, device=results.device) * self.dilation
        return results[:, None] * self.stride - self.before + steps


@rule_for("conv1d conv2d conv3d convolution")
class Gathered(Convolution):
    @classmethod
    def claims(cls, node: Node) -> bool:
        return super().claims(node) and is_size(arguments(node)["groups"], 1)

    def window(self, dim: int) -> Window | None:
        """If it is worth gathering along this dim."""
        if dim < 2 or self.find_dims()[0][dim] is not None:
            return None
        taps, stride = self.kernel[dim - 2], self.options["stride"][dim - 2]
        if not isinstance(taps, int) or not isinstance(stride, int) or taps > _MOST_COPIES * stride:
            return None
        return Window(taps, stride, self.options["dilation"][dim - 2], self.padding_before(dim))

    def gains_from(self) -> Collection[Node]:
        return [self.node]

    def sources(self, analysis: Analysis, places: Any) -> Iterable[Source]:
        """The operand keeps what the kept results read, padded positions included."""
        x = self.operands[0]
        for dim in range(2, len(shape(x))):
            place, window = place_along(analysis, places, self.node, [dim]), self.window(dim)

            def keep(rewrite: Rewrite, dim: int = dim, window: Any = window) -> Proxy:
                values = rewrite.values
                return values.call(read_by, values.packing(self.node).keep, shape(x)[dim], *window)

            yield from source_at(analysis, x, place if window else None, keep)

    def fuse(self, rewrite: Rewrite, may_pack: bool) -> bool:
        values, node, (x, *weights) = rewrite.values, self.node, self.operands
        axes, doubts = rewrite.analysis.axes, rewrite.doubts
        place = values.place(node) if may_pack and not rewrite.is_eager else None
        at = place and axes.as_dims(node, place)
        if (
            not at
            or at.batch != (0 if 0 in wide_dims(node) else None)
            or not (window := self.window(at.position))
        ):
            return False
        if any(map(doubts.has, weights)):
            return False
        own = values.place(x)
        own = own and axes.as_dims(x, own)
        if doubt := doubts.of(x):
            where = self.reads(rewrite.facts, [doubt.where, *(None for _ in weights)]) & values.spread(node)
            is_centred = 0 < window.before < (window.taps - 1) * window.dilation
            if doubt.extent is Extent.PADDING and is_centred and own and own.layout == at.layout:
                doubts.leaks.append(Leak(x, node, f"{name_of(node)} brings padded positions into a result"))
            else:
                doubts.require_clear(x, where, node, is_across=True)
        # Rows have zeros for skipped positions. A dense form of its own may know better.
        if own and x in values.rows and x not in values.computed and own[1:] == at[1:]:
            source, kept = values.rows[x], values.packing(x).keep
        else:
            source, kept = values.dense(x), None
            values.unread[x] = lambda: values.dense(x)
        sizes = shape(x)[at.position], shape(node)[at.position]
        windows = values.call(
            gathered, source, kept, values.packing(node).slots, at.position, *sizes, *window
        )
        given = windows, values.dense(weights[0]), values.dense(weights[1]) if weights[1:] else None
        values.rows[node] = values.builder.call_as(
            node, convolved, (*given, at.position), self._across(at.position)
        )
        return True

    def _across(self, dim: int) -> dict[str, Any]:
        """The options for windows that have been gathered along `dim`."""
        options = dict(self.options)
        if isinstance(options["padding"], str):
            is_same = options["padding"] == "same"
            spans = [step * (taps - 1) * is_same for step, taps in zip(options["dilation"], self.kernel)]
            options["padding"] = [(span // 2, span - span // 2) for span in spans]
        else:
            options["padding"] = [(width, width) for width in options["padding"]]
        plain = {"stride": 1, "dilation": 1, "padding": (0, 0)}
        return {name: [*own[: dim - 2], plain[name], *own[dim - 1 :]] for name, own in options.items()}


def read_by(keep: Tensor, size: int, *fields: int) -> Tensor:
    """(B, size): the positions in the windows of the kept results."""
    at = Window(*fields).positions(torch.arange(keep.shape[1], device=keep.device))
    reads = (keep[..., None] & (at >= 0) & (at < size)).flatten(1).int()
    return reads.new_zeros([keep.shape[0], size]).index_add(1, at.clamp(0, size - 1).flatten(), reads) > 0


def gathered(
    x: Tensor, keep: Tensor | None, slots: Tensor, dim: int, size: int, results: int, *fields: int
) -> Tensor:
    """(N, taps, channels, ...), from rows that have the layout `keep`, or else from a dense tensor."""
    at = Window(*fields).positions(slots % results)
    is_there, at = (at >= 0) & (at < size), at.clamp(0, size - 1)
    batch, x = slots.div(results, rounding_mode="trunc")[:, None], x.movedim(dim, 1)
    if keep is None:
        windows = x[batch, at]
    else:
        rows = (keep.flatten().cumsum(0) - 1).clamp(min=0)
        windows, is_there = x[0][rows[batch * size + at]], is_there & keep[batch, at]
    return torch.where(is_there[(..., *(None,) * (x.dim() - 2))], windows, 0)


def convolved(
    windows: Tensor, weight: Tensor, bias: Tensor | None, dim: int, padding: Sequence[Any], **options: Any
) -> Tensor:
    """The rows of the result."""
    if weight.dim() == 3:
        return F.linear(windows.flatten(1), weight.mT.flatten(1), bias).t()[None]
    windows = F.pad(windows.movedim(1, dim), [width for pair in reversed(padding) for width in pair])
    return getattr(torch, f"conv{len(padding)}d")(windows, weight, bias, **options).transpose(0, dim)
