"""Launches of the Metal segment kernels, for MPS. Block sizes come from shapes alone.

Neighbouring threads take neighbouring columns, and rows are shared out among the rest of a threadgroup.
Threads meet only at threadgroup barriers, so nothing depends on the width of a SIMD-group.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch._inductor import ir
from torch.utils._sympy.functions import CeilDiv

from inductor_nt._layout.dtypes import accumulator
from inductor_nt._layout.tiles import block, contraction_tiles, slots, tiles
from inductor_nt._segment.folds import FOLDS, Fold

from ..ir.builder import Node, Size, typical
from ..ir.operand import Operand
from ..ir.registry import Decline
from .metal_kernel import Launch, metal_kernel

if TYPE_CHECKING:
    from ..ir.sequences import Sequences

_THREADS = 256
# Of Metal's 31 buffers, a kernel keeps seven: out, offsets, lengths, partials, errors and two lists of scalars.
_MOST_INLINED_BUFFERS = 24


def _within_buffer_limit(operand: Operand) -> Operand:
    if len(operand.buffers()) <= _MOST_INLINED_BUFFERS:
        return operand
    tensor = ir.Pointwise.create(
        device=operand.device, dtype=operand.dtype, inner_fn=operand.load, ranges=operand.size
    )
    tensor.realize()
    return Operand(tensor)


def row_ids(sequences: Sequences) -> Node:
    launch = Launch(_THREADS, CeilDiv(sequences.total + 1, _THREADS))
    return metal_kernel("row_ids.metal.jinja", launch, [sequences.total], torch.int32, sequences, {}, {})


def _fold_constants(values: Operand, max_tiles: int) -> dict[str, int]:
    columns = block(typical(values.width), 1, 32)
    rows = _THREADS // columns
    return {
        "SEQUENCES": 1,
        "ROWS": rows,
        "COLUMNS": columns,
        "TILE": max(256, 4 * rows),
        "MAX_TILES": max_tiles,
    }


def _fold_later_tiles(
    values: Operand, sequences: Sequences, fold: Fold, constants: dict[str, int], carry: str | None = None
) -> Operand:
    """The first kernel of a reduction. With `carry`, a direction, each slot gets the tile before its own."""
    count = slots(sequences, constants["TILE"])
    partials = metal_kernel(
        "fold_tiles.metal.jinja",
        Launch(_THREADS, count, CeilDiv(values.width, constants["COLUMNS"])),
        [count * (2 if fold.paired else 1), values.width],
        accumulator(values.dtype),
        sequences,
        {"values": values},
        constants,
        fold=fold,
        carry=carry,
    )
    return Operand(partials)


def _lanes_per_sequence(sequences: Sequences, most: int) -> int:
    """About eight rows of a typical sequence to a thread."""
    return block(sequences.mean_length // 8, 1, most)


def reduce(values: Operand, sequences: Sequences, fold: Fold, dtype: torch.dtype) -> Node:
    values = _within_buffer_limit(values)
    constants = _fold_constants(values, max_tiles=1024)
    partials = _fold_later_tiles(values, sequences, fold, constants)
    rows = _lanes_per_sequence(sequences, constants["ROWS"])
    sharing = constants["ROWS"] // rows  # Short sequences share a threadgroup.
    pair = [2] if fold.paired else []
    return metal_kernel(
        "fold_sequences.metal.jinja",
        Launch(_THREADS, CeilDiv(sequences.batch, sharing), CeilDiv(values.width, constants["COLUMNS"])),
        [*pair, sequences.batch, values.width],
        dtype,
        sequences,
        {"values": values, "partials": partials},
        {**constants, "SEQUENCES": sharing, "ROWS": rows},
        fold=fold,
    )


def softmax(values: Operand, sequences: Sequences, log: bool) -> None:
    """A second form would need timings from a Mac to justify it."""


def cumsum(values: Operand, sequences: Sequences, reverse: bool) -> Node:
    values = _within_buffer_limit(values)
    # Each tile adds up the sums of all tiles before it, so there must be few.
    constants = _fold_constants(values, max_tiles=512)
    direction = "reverse" if reverse else "forward"
    partials = _fold_later_tiles(values, sequences, FOLDS["sum"], constants, direction)
    columns = constants["COLUMNS"]
    rows = max(32 // columns, _lanes_per_sequence(sequences, min(constants["ROWS"], 32)))
    return metal_kernel(
        "cumsum.metal.jinja",
        Launch(rows * columns, tiles(sequences, constants["TILE"]), CeilDiv(values.width, columns)),
        values.size,
        values.dtype,
        sequences,
        {"values": values, "partials": partials},
        {**constants, "ROWS": rows},
        reverse=reverse,
    )


def _product_constants(operand: Operand, height: Size, width: Size) -> tuple[int, dict[str, int]]:
    """A threadgroup computes DOWN x ACROSS results, PATCH x PATCH to a thread, STEP terms at a time."""
    if operand.dtype == torch.bool:
        raise Decline("there is no matrix product of bool")
    down, across = block(typical(height), 8, 64), block(typical(width), 8, 64)
    patch = 4 if down * across >= 512 else 2 if down * across >= 128 else 1
    return down * across // patch**2, {"DOWN": down, "ACROSS": across, "PATCH": patch, "STEP": 16}


def matmul(values: Operand, dense: Operand, sequences: Sequences) -> Node:
    _, heads, _, width = dense.size
    threads, constants = _product_constants(values, sequences.mean_length, width)
    return metal_kernel(
        "matmul.metal.jinja",
        Launch(threads, tiles(sequences, constants["DOWN"]), heads * CeilDiv(width, constants["ACROSS"])),
        [sequences.total, heads, width],
        values.dtype,
        sequences,
        {"values": values, "dense": dense},
        constants,
    )


def contract(left: Operand, right: Operand, sequences: Sequences) -> Node:
    (_, heads, depth), width = left.size, right.size[2]
    threads, constants = _product_constants(left, depth, width)
    constants |= contraction_tiles(typical(depth), typical(width))
    blocks = heads * CeilDiv(depth, constants["DOWN"]) * CeilDiv(width, constants["ACROSS"])

    def kernel(count: Size, dtype: torch.dtype, **partials: Operand) -> Node:
        return metal_kernel(
            "contract.metal.jinja",
            Launch(threads, count, blocks),
            [count, heads, depth, width],
            dtype,
            sequences,
            {"left": left, "right": right, **partials},
            constants,
            finish=bool(partials),
        )

    partials = kernel(slots(sequences, constants["TILE"]), accumulator(left.dtype))
    return kernel(sequences.batch, left.dtype, partials=Operand(partials))
