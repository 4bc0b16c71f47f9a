"""Launches of the Triton segment kernels, for CUDA and XPU. Block sizes come from shapes and dtypes alone."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.utils import triton_type
from torch.utils._sympy.functions import CeilDiv, FloorDiv

from inductor_nt._dtypes import accumulator

from ..builder import Node, Size, typical, view
from ..registry import Decline
from .folds import FOLDS, Fold
from .operand import Operand
from .triton_kernel import Launch, triton_kernel

if TYPE_CHECKING:
    from ..sequences import Sequences

# TEMPORARY
TUNE: dict[str, Any] = {}


def _block(size: Size, low: int, high: int) -> int:
    return max(low, min(high, next_power_of_2(max(typical(size), 1))))


def _literal(value: float) -> str:
    return f"float('{value}')" if math.isinf(value) else repr(value)


def _slots(sequences: Sequences, tile: int) -> Size:
    return FloorDiv(sequences.total, tile) + 1


def _tiles(sequences: Sequences, tile: int) -> Size:
    return FloorDiv(sequences.total, tile) + sequences.batch + 2


def _mean_length(sequences: Sequences) -> int:
    return math.ceil(typical(sequences.total) / max(typical(sequences.batch, unknown=64), 1))


def row_ids(sequences: Sequences) -> Node:
    block = TUNE.get("ids_block", 512)
    launch = Launch(CeilDiv(sequences.total + 1, block), warps=TUNE.get("ids_warps", 4))
    return triton_kernel(
        "row_ids.triton.jinja", launch, [sequences.total], torch.int32, sequences, {}, {"BLOCK": block}
    )


def _fold_constants(values: Operand, max_tiles: int) -> dict[str, Any]:
    """One pass of the loop reads UNROLL blocks of (SEQUENCES, ROWS, COLUMNS), 8 elements a thread."""
    columns = _block(values.width, 1, TUNE.get("columns", 128))
    rows = min(TUNE.get("elements", 1024) // columns, 256)
    tile = max(TUNE.get("tile", 256), 8 * rows)
    wide = triton_type(accumulator(values.dtype))
    return {
        "SEQUENCES": 1,
        "ROWS": rows,
        "COLUMNS": columns,
        "TILE": tile,
        "MAX_TILES": max_tiles,
        "ACC_TYPE": wide,
    }


def _fold_context(values: Operand, fold: Fold) -> dict[str, Any]:
    wide = accumulator(values.dtype)
    lowest = torch.finfo(wide).min if wide.is_floating_point else 0
    return {
        "fold": fold,
        "identity": _literal(fold.identity(wide)),
        "lowest": lowest,
        "unroll": TUNE.get("unroll", 4),
    }


def _fold_later_tiles(
    values: Operand, sequences: Sequences, fold: Fold, constants: dict[str, Any], carry: str | None = None
) -> Operand:
    """The first kernel of a reduction. With `carry`, a direction, each slot gets the tile before its own."""
    slots = _slots(sequences, constants["TILE"])
    partials = triton_kernel(
        "fold_tiles.triton.jinja",
        Launch(slots * CeilDiv(values.width, constants["COLUMNS"]), TUNE.get("warps", 4)),
        [slots * (2 if fold.paired else 1), values.width],
        accumulator(values.dtype),
        sequences,
        {"values": values},
        constants,
        carry=carry,
        **_fold_context(values, fold),
    )
    return Operand(partials)


def reduce(values: Operand, sequences: Sequences, fold: Fold, dtype: torch.dtype) -> Node:
    constants, context = _fold_constants(values, max_tiles=4096), _fold_context(values, fold)
    partials = _fold_later_tiles(values, sequences, fold, constants)
    # Short sequences share a program.
    rows = min(
        constants["ROWS"], next_power_of_2(max(math.ceil(_mean_length(sequences) / context["unroll"]), 1))
    )
    constants = {**constants, "SEQUENCES": constants["ROWS"] // rows, "ROWS": rows}
    programs = CeilDiv(sequences.batch, constants["SEQUENCES"]) * CeilDiv(values.width, constants["COLUMNS"])
    pair = [2] if fold.paired else []
    result = triton_kernel(
        "fold_sequences.triton.jinja",
        Launch(programs, TUNE.get("warps", 4)),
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
    # Each tile adds up the sums of all tiles before it, so there must be few.
    constants = _fold_constants(values, max_tiles=512)
    partials = _fold_later_tiles(
        values, sequences, FOLDS["sum"], constants, "reverse" if reverse else "forward"
    )
    rows = _block(_mean_length(sequences), 4, min(4 * constants["ROWS"], 256))
    return triton_kernel(
        "cumsum.triton.jinja",
        Launch(
            _tiles(sequences, constants["TILE"]) * CeilDiv(values.width, constants["COLUMNS"]),
            warps=_block(rows * constants["COLUMNS"] // 512, 1, 4),
        ),
        values.size,
        values.dtype,
        sequences,
        {"values": values, "partials": partials},
        {**constants, "ROWS": rows},
        reverse=reverse,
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
        "ROWS": _block(_mean_length(sequences), 16, TUNE.get("mm_rows", 128) if half else 64),
        "COLUMNS": _block(width, 16, TUNE.get("mm_columns", 128) if half else 64),
        "DEPTH": _block(depth, 16, TUNE.get("mm_depth", 64) if half else 32),
    }
    programs = _tiles(sequences, constants["ROWS"]) * heads * CeilDiv(width, constants["COLUMNS"])
    return triton_kernel(
        "matmul.triton.jinja",
        Launch(
            programs,
            TUNE.get("mm_warps", 4),
            stages=TUNE.get("mm_stages", 3 if typical(depth) > 2 * constants["DEPTH"] else 2),
        ),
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
        "ROWS": _block(_mean_length(sequences), 16, TUNE.get("ct_rows", 64) if half else 32),
        "DEPTH": _block(depth, 16, TUNE.get("ct_depth", 128) if half else 64),
        "COLUMNS": _block(width, 16, TUNE.get("ct_columns", 128) if half else 64),
        # A partial result is a whole matrix. Tiles this tall keep them all near a tenth of the operands.
        "TILE": _block(10 * min(typical(depth), typical(width)), 256, 16384),
        "MAX_TILES": 1024,
    }
    blocks = heads * CeilDiv(depth, constants["DEPTH"]) * CeilDiv(width, constants["COLUMNS"])

    def kernel(count: Size, dtype: torch.dtype, **partials: Operand) -> Node:
        launch = Launch(
            count * blocks,
            TUNE.get("ct_warps", 8 if constants["DEPTH"] * constants["COLUMNS"] > 8192 else 4),
            TUNE.get("ct_stages", 3),
        )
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

    partials = kernel(_slots(sequences, constants["TILE"]), torch.float32)
    return kernel(sequences.batch, left.dtype, partials=Operand(partials))
