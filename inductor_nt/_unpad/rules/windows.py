"""Convolutions and pooling, each of whose results reads a window of positions."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..analysis.facts import Facts
from ..dims import Dims, Fact, whole
from ..nodes import Size, arguments, elements, first, hint, is_size, op_of, ops, rank, shape
from ..rule import Halo, Rule, rule_for
from .along import KeepsPositions, same_places

_PADS = ops("pad constant_pad_nd")


@rule_for("conv1d conv2d conv3d convolution")
class Convolution(Rule):
    is_heavy = is_costly = is_windowed = may_clear = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        given, self.kernel = arguments(node), shape(self.operands[1])[2:]
        count = len(self.kernel)
        # One number stands for all dims. The padding may also be "same" or "valid".
        self.options: dict[str, Any] = {
            name: own if isinstance(own := given[name], str) else [*own * count][:count]
            for name in ("stride", "padding", "dilation")
        }

    @classmethod
    def claims(cls, node: Node) -> bool:
        given = arguments(node)
        return not given.get("transposed") and rank(given["input"]) == rank(given["weight"])

    def find_dims(self) -> list[Dims]:
        """Along a dim in which it has one tap, it is a linear layer."""
        padding = self.options["padding"]
        is_unpadded = [isinstance(padding, str) or is_size(padding[at], 0) for at in range(len(self.kernel))]
        is_linear = [
            is_size(taps, 1) and is_size(stride, 1) and fits
            for taps, stride, fits in zip(self.kernel, self.options["stride"], is_unpadded)
        ]
        own = (0, None, *(dim if carried else None for dim, carried in enumerate(is_linear, 2)))
        return [own, *map(whole, self.operands[1:])]

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        """The model may have padded the operand itself, as for a causal convolution."""
        x = self.operands[0]
        given = [x, first(x)] if op_of(x) in _PADS else [x]
        return [(one, self.node, _same_positions(one, self.node)) for one in given]

    def overhangs(self, cut: Node) -> Iterable[tuple[Node, Dims]]:
        return [(self.operands[0], _same_positions(self.operands[0], cut))]

    def halo(self, x: Node, dim: int, windows: Collection[Node]) -> Halo:
        given = self.operands[0]
        if self.node not in windows or dim < 2 or not is_size(self.options["stride"][dim - 2], 1):
            return Halo(0, 0)
        span, before = self.span(dim), self.padding_before(dim)
        if x is not given and op_of(given) in _PADS:
            before += [*arguments(given)["pad"], *(0, 0) * rank(given)][2 * (rank(given) - 1 - dim)]
        return Halo(max(hint(before), 0), max(hint(span - before), 0))

    def span(self, dim: int) -> Size:
        """From the first tap to the last."""
        return self.options["dilation"][dim - 2] * (self.kernel[dim - 2] - 1)

    def padding_before(self, dim: int) -> Size:
        padding = self.options["padding"]
        return (
            {"same": self.span(dim) // 2, "valid": 0}[padding]
            if isinstance(padding, str)
            else padding[dim - 2]
        )

    def gains_from(self) -> Collection[Node]:
        return [self.node] if any(dim is not None for dim in self.find_dims()[0][2:]) else []

    def reads(self, facts: Facts, flags: Sequence[Fact | None]) -> Fact:
        if any(flag is not None for flag in flags[1:]) or None not in self.find_dims()[0][2:]:
            return super().reads(facts, flags)
        return facts.call(
            in_windows, flags[0], list(shape(self.operands[0])[2:]), list(self.kernel), **self.options
        )

    def work(self) -> int:
        return elements(self.node) * math.prod(map(hint, shape(self.operands[1])[1:]))


def _same_positions(x: Node, node: Node) -> Dims:
    return 0, None, *same_places(x, node)[0][2][2:]


def in_windows(flags: Tensor, sizes: Sequence[int], kernel: Sequence[int], **options: Any) -> Tensor:
    """Which windows hold a flagged element, in any channel."""
    flags = flags.any(1, keepdim=True).expand(-1, -1, *sizes).float()
    convolve = getattr(torch, f"conv{len(kernel)}d")
    return convolve(flags, flags.new_ones([1, 1, *kernel]), **options) > 0.5


@rule_for("conv_transpose1d conv_transpose2d conv_transpose3d")
class Transposed(Rule):
    is_costly = True

    def find_dims(self) -> list[Dims] | None:
        x, weight = self.operands[:2]
        return [(0, *whole(x)[1:]), *map(whole, self.operands[1:])] if rank(x) == rank(weight) else None

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        x = self.operands[0]
        return [(x, self.node, _same_positions(x, self.node))] if self.dims else []

    def work(self) -> int:
        return elements(self.operands[0]) * math.prod(map(hint, shape(self.operands[1])[1:]))


@rule_for("avg_pool1d max_pool1d")
class Pool(KeepsPositions):
    pass


@rule_for("lstm gru rnn_tanh rnn_relu")
class Recurrence(Rule):
    is_costly = True
