"""Launches of the Triton segment kernels, for CUDA and XPU. Block sizes come from shapes and dtypes alone."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch._inductor.utils import triton_type
from torch.utils._sympy.functions import CeilDiv

from inductor_nt._dtypes import accumulator

from ..builder import Node, Size, typical, view
from ..registry import Decline
from .folds import FOLDS, Fold
from .operand import Operand
from .tiling import block, contraction_tiles, mean_length, slots, tiles
from .triton_kernel import Launch, triton_kernel

if TYPE_CHECKING:
    from ..sequences import Sequences

# How many blocks one pass of a fold loads. Each is a copy of the producer, with its own registers.
_UNROLL = 4


def _literal(value: float) -> str:
    return f"float('{value}')" if math.isinf(value) else repr(value)


def row_ids(sequences: Sequences) -> Node:
    rows = 1024
    launch = Launch(CeilDiv(sequences.total + 1, rows))
    return triton_kernel(
        "row_ids.triton.jinja", launch, [sequences.total], torch.int32, sequences, {}, {"BLOCK": rows}
    )


def _fold_constants(values: Operand, fold: Fold) -> dict[str, Any]:
    """A block is (SEQUENCES, ROWS, COLUMNS), with 8 elements a thread."""
    # More rows to a block mean fewer passes, but each row of a paired fold costs an exp at the end.
    columns = block(values.width, 1, 128 if fold.paired else 64)
    rows = min(1024 // columns, 256)
    # Wide rows give enough programs without cutting sequences finely.
    tile = max(512 if typical(values.width) >= 512 else 256, 8 * rows)
    wide = triton_type(accumulator(values.dtype))
    return {
        "SEQUENCES": 1,
        "ROWS": rows,
        "COLUMNS": columns,
        "TILE": tile,
        "MAX_TILES": 4096,
        "ACC_TYPE": wide,
    }


def _fold_context(values: Operand, fold: Fold) -> dict[str, Any]:
    wide = accumulator(values.dtype)
    lowest = torch.finfo(wide).min if wide.is_floating_point else 0
    return {"fold": fold, "identity": _literal(fold.identity(wide)), "lowest": lowest, "unroll": _UNROLL}


def _fold_later_tiles(
    values: Operand, sequences: Sequences, fold: Fold, constants: dict[str, Any], carry: str | None = None
) -> Operand:
    """The first kernel of a reduction. With `carry`, a direction, each slot gets the tile before its own."""
    count = slots(sequences, constants["TILE"])
    partials = triton_kernel(
        "fold_tiles.triton.jinja",
        Launch(count * CeilDiv(values.width, constants["COLUMNS"])),
        [count * (2 if fold.paired else 1), values.width],
        accumulator(values.dtype),
        sequences,
        {"values": values},
        constants,
        carry=carry,
        **_fold_context(values, fold),
    )
    return Operand(partials)


def reduce(values: Operand, sequences: Sequences, fold: Fold, dtype: torch.dtype) -> Node:
    constants, context = _fold_constants(values, fold), _fold_context(values, fold)
    partials = _fold_later_tiles(values, sequences, fold, constants)
    # Short sequences share a program. With narrow rows the longest one sets the time, so fewer do.
    per_pass = _UNROLL if constants["COLUMNS"] >= 16 else 1
    rows = block(math.ceil(mean_length(sequences) / per_pass), 1, constants["ROWS"])
    constants = {**constants, "SEQUENCES": constants["ROWS"] // rows, "ROWS": rows}
    programs = CeilDiv(sequences.batch, constants["SEQUENCES"]) * CeilDiv(values.width, constants["COLUMNS"])
    pair = [2] if fold.paired else []
    result = triton_kernel(
        "fold_sequences.triton.jinja",
        Launch(programs),
        [*pair, sequences.batch, values.width],
        dtype,
        sequences,
        {"values": values, "partials": partials},
        constants,
        fuse_consumers=not fold.paired,
        empty=_literal(fold.empty(values.dtype)),
        **context,
    )
    return view(result, [*pair, sequences.batch, *values.size[1:]])


def cumsum(values: Operand, sequences: Sequences, reverse: bool) -> Node:
    # Each tile adds up the sums of all tiles before it, so there must not be many.
    constants = {**_fold_constants(values, FOLDS["sum"]), "MAX_TILES": 2048}
    partials = _fold_later_tiles(
        values, sequences, FOLDS["sum"], constants, "reverse" if reverse else "forward"
    )
    # A scan across threads is slow. So one warp takes a tile, and where rows are wide, one row at a time.
    columns = block(values.width, 1, 128)
    rows = 1 if columns >= 64 else block(mean_length(sequences), 1, 128 // columns)
    unroll = block(mean_length(sequences) // rows, 2, 16 if rows == 1 else 4)
    return triton_kernel(
        "cumsum.triton.jinja",
        Launch(tiles(sequences, constants["TILE"]) * CeilDiv(values.width, columns), warps=1),
        values.size,
        values.dtype,
        sequences,
        {"values": values, "partials": partials},
        {**constants, "ROWS": rows, "COLUMNS": columns},
        reverse=reverse,
        unroll=unroll,
    )


def _dot_constants(operand: Operand) -> dict[str, Any]:
    if operand.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise Decline(f"Triton has no matrix product for {operand.dtype} on every device")
    tf32 = operand.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return {"PRECISION": repr("tf32" if tf32 else "ieee"), "ACC_TYPE": "tl.float32"}


def matmul(values: Operand, dense: Operand, sequences: Sequences) -> Node:
    _, heads, depth, width = dense.size
    half = values.dtype.itemsize == 2
    constants = {
        **_dot_constants(values),
        "ROWS": block(mean_length(sequences), 16, 64),
        "COLUMNS": block(width, 16, 128 if half else 64),
        "DEPTH": block(depth, 16, 64 if half else 32),
    }
    programs = tiles(sequences, constants["ROWS"]) * heads * CeilDiv(width, constants["COLUMNS"])
    return triton_kernel(
        "matmul.triton.jinja",
        Launch(programs, stages=3 if typical(depth) > 2 * constants["DEPTH"] else 2),
        [sequences.total, heads, width],
        values.dtype,
        sequences,
        {"values": values, "dense": dense},
        constants,
    )


def contract(left: Operand, right: Operand, sequences: Sequences) -> Node:
    (_, heads, depth), width = left.size, right.size[2]
    half = left.dtype.itemsize == 2
    constants = {
        **_dot_constants(left),
        "ROWS": block(mean_length(sequences), 16, 64 if half else 32),
        "DEPTH": block(depth, 16, 64),
        "COLUMNS": block(width, 16, 128 if half else 64),
        **contraction_tiles(depth, width),
    }
    blocks = heads * CeilDiv(depth, constants["DEPTH"]) * CeilDiv(width, constants["COLUMNS"])

    def kernel(count: Size, dtype: torch.dtype, **partials: Operand) -> Node:
        launch = Launch(count * blocks, stages=3)
        operands = {"left": left, "right": right, **partials}
        size = [count, heads, depth, width]
        return triton_kernel(
            "contract.triton.jinja",
            launch,
            size,
            dtype,
            sequences,
            operands,
            constants,
            finish=bool(partials),
        )

    partials = kernel(slots(sequences, constants["TILE"]), torch.float32)
    return kernel(sequences.batch, left.dtype, partials=Operand(partials))
