"""Convolution and pooling along each sequence. Rows hold the channels, so values are (N, C)."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _primitives
from .._layout.dtypes import accumulator, autocast_operand, extreme
from .._layout.sequences import Sequences, along_rows
from .._primitives.gather.op import lookup
from .folds import argmax, mean
from .moves import Places, Source, Total, is_known, lay_out, require
from .selection import gather_elements

Padding = int | tuple[int, int] | str


class Window(NamedTuple):
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    pools: bool = False
    ceil_mode: bool = False

    @staticmethod
    def of_convolution(taps: int, stride: int, padding: Padding, dilation: int) -> Window:
        if isinstance(padding, str):
            if padding not in ("same", "valid") or (padding == "same" and stride != 1):
                raise RuntimeError(
                    f"conv1d(): padding={padding!r} must be 'valid', or 'same' with a stride of 1"
                )
            needed = dilation * (taps - 1) if padding == "same" else 0
            padding = needed // 2, needed - needed // 2
        before, after = padding if isinstance(padding, tuple) else (padding, padding)
        return Window._checked(taps, stride, dilation, before, after)

    @staticmethod
    def of_pooling(taps: int, stride: int | None, padding: int, dilation: int, ceil_mode: bool) -> Window:
        if padding > taps // 2:
            raise RuntimeError(f"pad should be at most half of kernel size, but got {padding} and {taps}")
        window = Window._checked(taps, taps if stride is None else stride, dilation, padding, padding)
        return window._replace(pools=True, ceil_mode=ceil_mode)

    @staticmethod
    def _checked(*numbers: int) -> Window:
        # Kernels are built for their window, so a symbolic one is specialised.
        taps, stride, dilation, before, after = [operator.index(number) for number in numbers]
        if min(taps, stride, dilation) < 1 or min(before, after) < 0:
            raise RuntimeError(
                "kernel size, stride and dilation must be positive, and padding must not be negative"
            )
        return Window(taps, stride, dilation, before, after)

    @property
    def growth(self) -> int:
        """Of each sequence, at a stride of 1."""
        return self.before + self.after - self.dilation * (self.taps - 1)

    @property
    def keeps_lengths(self) -> bool:
        return self.stride == 1 and self.growth == 0

    def count(
        self, size: Any, low: Callable[..., Any] = torch.clamp_max, high: Callable[..., Any] = torch.clamp_min
    ) -> Any:
        """How many windows fit, for a tensor of lengths, or given `low` and `high` for one."""
        count = (size + (self.growth - 1 + (self.stride - 1) * self.ceil_mode)) // self.stride + 1
        if self.ceil_mode:  # The last one must start before the padding at the end.
            count = low(count, (size + (self.before - 1)) // self.stride + 1)
        # An empty sequence has nothing to pool. No other has more windows than twice its length.
        return high(low(count, 2 * size) if self.pools else count, 0)

    def target(self, values: Tensor, offsets: Tensor, lengths: Tensor | None, total: Total) -> Sequences:
        if self.keeps_lengths and (callable(total) or (total is None and lengths is None)):
            return Sequences(offsets, lengths, values.shape[0])
        sizes = Source.of(values, offsets, lengths).sizes
        count = self.count(sizes)
        if self.growth < 0:
            reason = (
                "Output size is too small"
                if self.pools
                else "Kernel size can't be greater than actual input size"
            )
            count = require(count, (count > 0) | (sizes == 0), reason)
        grows = lengths is None and self.stride == 1 and self.growth >= 0 and not self.pools
        return lay_out(count, total, values.shape[0] + sizes.shape[0] * self.growth if grows else None)

    def positions(self, places: Places) -> Tensor:
        """(M, taps): what each row of the result covers."""
        taps = torch.arange(self.taps, device=places.ids.device)
        return places.position[:, None] * self.stride + (taps * self.dilation - self.before)

    def convolve(
        self, values: Tensor, weight: Tensor, offsets: Tensor, lengths: Tensor | None, target: Sequences
    ) -> Tensor:
        steps = self.stride, 1, self.dilation, self.before
        return _primitives.segment_convolve(values, weight, offsets, lengths, *target, *steps)


def conv1d(
    values: Tensor,
    offsets: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: Padding = 0,
    dilation: int = 1,
    groups: int = 1,
    *,
    lengths: Tensor | None = None,
    total: Total = None,
) -> tuple[Tensor, Tensor]:
    """(N, C) -> (M, weight.shape[0]). `padding` may be (before, after). Returns (values, offsets)."""
    values, weight = autocast_operand(values), autocast_operand(weight)
    bias = weight.new_zeros(weight.shape[:1]) if bias is None else autocast_operand(bias)
    if (
        values.dim() != 2
        or weight.dim() != 3
        or values.shape[1] != weight.shape[1] * groups
        or weight.shape[0] % groups
    ):
        raise RuntimeError(
            f"conv1d(): given groups={groups}, a weight of shape {tuple(weight.shape)} does not fit rows of "
            f"shape {tuple(values.shape[1:])}"
        )
    if not values.dtype == weight.dtype == bias.dtype or bias.shape != weight.shape[:1]:
        raise RuntimeError(
            "conv1d(): expected input, weight and bias of one dtype, and a bias for each channel"
        )
    channels, per_group, taps = weight.shape
    window = Window.of_convolution(taps, stride, padding, dilation)
    target = window.target(values, offsets, lengths, total)
    if per_group == 1 and (groups > 1 or channels == 1):
        if channels != groups:
            values = values.repeat_interleave(channels // groups, 1)
        weight = torch.cat([weight[:, 0].T, bias[None]])
        return window.convolve(values, weight, offsets, lengths, target), target.offsets
    places = Places.of(target)
    covered = Source.of(values, offsets, lengths).take(places.ids[:, None], window.positions(places))
    if groups == 1:
        result = F.linear(covered.flatten(1), weight.transpose(1, 2).flatten(1), bias)
    else:
        grouped = covered.unflatten(2, (groups, per_group)).permute(2, 0, 1, 3).flatten(2)
        matrices = weight.unflatten(0, (groups, channels // groups)).permute(0, 3, 2, 1).flatten(1, 2)
        count = grouped.shape[1]
        if not is_known(count > 1):  # On the CPU, Inductor asks whether there is just one row.
            grouped = F.pad(grouped, (0, 0, 0, 2))
        result = torch.bmm(grouped, matrices).narrow(1, 0, count).transpose(0, 1).flatten(1) + bias
    return result.masked_fill(along_rows(places.ids < 0, result), 0), target.offsets


def avg_pool1d(
    values: Tensor,
    offsets: Tensor,
    kernel_size: int,
    stride: int | None = None,
    padding: int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    lengths: Tensor | None = None,
    total: Total = None,
) -> tuple[Tensor, Tensor]:
    """Returns (values, offsets)."""
    if not values.is_floating_point():
        raise TypeError(f"inductor_nt: avg_pool1d needs floating-point values, but got {values.dtype}")
    window = Window.of_pooling(kernel_size, stride, padding, 1, ceil_mode)
    target, width = window.target(values, offsets, lengths, total), math.prod(values.shape[1:])
    weight = F.pad(
        values.new_full((window.taps, width), 1 / window.taps, dtype=accumulator(values.dtype)), (0, 0, 0, 1)
    )
    result = window.convolve(values.reshape(values.shape[0], width), weight, offsets, lengths, target)
    if ceil_mode or (padding > 0 and not count_include_pad):
        ids, position = Places.of(target)
        margin, first = padding if count_include_pad else 0, position * window.stride - padding
        last = torch.minimum(
            first + window.taps, lookup(Source.of(values, offsets, lengths).sizes, ids) + margin
        )
        counted = (last - first.clamp(min=-margin)).clamp(min=1).to(weight.dtype)
        result = (result * (window.taps / counted)[:, None]).to(values.dtype)
    return result.view(target.total, *values.shape[1:]), target.offsets


def max_pool1d(
    values: Tensor,
    offsets: Tensor,
    kernel_size: int,
    stride: int | None = None,
    padding: int = 0,
    dilation: int = 1,
    ceil_mode: bool = False,
    *,
    lengths: Tensor | None = None,
    total: Total = None,
) -> tuple[Tensor, Tensor]:
    """Returns (values, offsets)."""
    window = Window.of_pooling(kernel_size, stride, padding, dilation, ceil_mode)
    return max_pool(values, offsets, window, lengths=lengths, total=total)[:2]


def max_pool(
    values: Tensor, offsets: Tensor, window: Window, *, lengths: Tensor | None, total: Total
) -> tuple[Tensor, Tensor, Tensor]:
    """The maxima, their offsets, and their positions."""
    target = window.target(values, offsets, lengths, total)
    places = Places.of(target)
    positions = window.positions(places)
    rows = Source.of(values, offsets, lengths).rows(places.ids[:, None], positions)
    covered = _primitives.gather_rows(values, rows, True)
    is_padding = ((rows < 0) & (places.ids[:, None] >= 0)).view(*rows.shape, *[1] * (values.dim() - 1))
    result, tap = covered.masked_fill(is_padding, extreme(values.dtype, highest=False)).max(1)
    return result, target.offsets, along_rows(positions[:, 0], tap) + tap * window.dilation


def adaptive_avg_pool1d(
    values: Tensor, offsets: Tensor, output_size: int, *, lengths: Tensor | None = None
) -> Tensor:
    """(N, ...) -> (B, output_size, ...). An empty sequence gives NaN."""
    if output_size == 1:
        return mean(values, offsets, lengths=lengths).unsqueeze(1)
    covered, windows, _ = _adaptive_windows(values, offsets, lengths, output_size)
    return mean(covered, windows).unflatten(0, (offsets.shape[0] - 1, output_size))


def adaptive_max_pool1d(
    values: Tensor, offsets: Tensor, output_size: int, *, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """(N, ...) -> (B, output_size, ...) twice: the maxima and their positions. An empty sequence is as in `amax`."""
    covered, windows, first = _adaptive_windows(values.detach(), offsets, lengths, output_size)
    position = (along_rows(first, covered) + argmax(covered, windows)).unflatten(
        0, (offsets.shape[0] - 1, output_size)
    )
    is_empty = along_rows(Source.of(values, offsets, lengths).sizes == 0, position)
    rows = (along_rows(offsets[:-1], position) + position).masked_fill(is_empty, -1)
    result = gather_elements(values, rows.flatten(0, 1)).view(position.shape)
    return result.masked_fill(is_empty, extreme(values.dtype, highest=False, finite=True)), position


def _adaptive_windows(
    values: Tensor, offsets: Tensor, lengths: Tensor | None, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each window as a sequence of its own: their rows, their offsets, and the position at which each starts."""
    if count < 1:
        raise RuntimeError(f"adaptive pooling needs an output size of 1 or more, but got {count}")
    source = Source.of(values, offsets, lengths)
    sizes, window = source.sizes[:, None], torch.arange(count, device=values.device)
    first, last = window * sizes // count, ((window + 1) * sizes + (count - 1)) // count
    # Neighbours share at most one row.
    windows = lay_out((last - first).flatten(), values.shape[0] + sizes.shape[0] * count)
    ids, position = Places.of(windows)
    rows = torch.where(ids >= 0, lookup((source.starts[:, None] + first).flatten(), ids) + position, -1)
    return _primitives.gather_rows(values, rows, False), windows.offsets, first.flatten()
