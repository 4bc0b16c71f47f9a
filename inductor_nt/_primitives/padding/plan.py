"""Conversions as kernels of their own, which move bits. Compiled code mostly has Pointwise IR in their place."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._kernels.launch import Buffer, Kernel, Launcher, Output
from ..._layout.sequences import Sequences, Size
from ..._layout.tiles import block, ceil_div
from ..row_ids.plan import eager_row_ids


def as_words(bits: Tensor) -> Tensor:
    """Rows in the widest integers that divide them. Triton widens loads only for multiples of 16 elements."""
    if bits.stride(-1) == 1:
        counts = (bits.shape[-1], bits.storage_offset(), *bits.stride()[:-1])
        for dtype in (torch.int64, torch.int32, torch.int16):
            ratio = dtype.itemsize // bits.element_size()
            if ratio > 1 and not any(count % ratio for count in counts):
                return bits.view(dtype)
    return bits


def move_kernel(template: str, sequences: Sequences, height: int, words: Tensor) -> Kernel:
    width = words.shape[-1]
    columns = block(width, 1, 128)
    rows = min(8192 // max(words.element_size(), 4) // columns, 512)
    return Kernel(
        template,
        sequences,
        {"out": Output([height, width], words.dtype)},
        items=ceil_div(height, rows),
        blocks=ceil_div(width, columns),
        constants={"ROWS": rows, "COLUMNS": columns, "WARPS": 4},
    )


def eager_from_padded(launch: Launcher, sequences: Sequences, bits: Tensor) -> Tensor:
    """(B, S, width) integers -> (N, width), in Triton."""
    words = as_words(bits)
    kernel = move_kernel("padding/take", sequences, sequences.total, words)
    kernel.operands = {
        "padded": launch.operand(words),
        "ids": launch.operand(eager_row_ids(launch, sequences)),
    }
    return launch(kernel)[0].view(bits.dtype)


def eager_to_padded(launch: Launcher, sequences: Sequences, bits: Tensor, longest: int, fill: int) -> Tensor:
    """(N, width) integers -> (B * longest, width), in Triton."""
    words = as_words(bits)
    filled = fill.to_bytes(bits.element_size(), "little", signed=True) * (words.itemsize // bits.itemsize)
    kernel = move_kernel("padding/pad", sequences, sequences.batch * longest, words)
    kernel.operands = {"values": launch.operand(words)}
    kernel.scalars = {"longest": longest, "fill": int.from_bytes(filled, "little", signed=True)}
    return launch(kernel)[0].view(bits.dtype)


def cpp_copy(
    launch: Launcher,
    sequences: Sequences,
    source: Buffer,
    result: Output,
    padded_size: Sequence[Size],
    padding_bits: int | None = None,
) -> Buffer:
    """``to_padded`` if there is a padding, else ``from_padded``, of a contiguous buffer."""
    kernel = Kernel(
        "padding/copy",
        sequences,
        {"out": result},
        buffers={"source": source},
        scalars={"width": padded_size[1], "row_size": math.prod(padded_size[2:])},
        context={"padding": padding_bits, "itemsize": result.dtype.itemsize},
    )
    return launch(kernel)[0]
