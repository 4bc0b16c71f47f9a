"""A fold's kernels. On a GPU the first folds the later tiles of long sequences, and the second finishes each.

The Triton blocks were tuned on an H100. On Metal, neighbouring threads take neighbouring columns, and rows are
shared out among the rest of a threadgroup. Threads meet only at threadgroup barriers, so nothing depends on the
width of a SIMD-group.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from ..._kernels.launch import Blocks, Buffer, Kernel, Launcher, Operand, Output, Plan
from ..._layout.dtypes import accumulator
from ..._layout.sequences import Sequences
from ..._layout.tiles import block, ceil_div, slots
from .folds import Fold

METAL_THREADS = 256
# For loading ahead. More would leave room for too few programs, and not fit every GPU.
_SHARED_BYTES = 32 * 1024
_TRITON_TYPES = {torch.float32: "tl.float32", torch.float64: "tl.float64", torch.int64: "tl.int64"}


def typical_width(values: Operand) -> int:
    return math.prod(values.typical[1:])


def fold_slots(
    launch: Launcher, sequences: Sequences, values: Operand, fold: Fold, constants: dict[str, Any], takes: str
) -> Operand:
    """A partial result for each slot. The template says which rows a slot `takes`."""
    count = slots(sequences, constants["TILE"]) * (2 if takes == "all" else 1)
    kernel = Kernel(
        "reduce/fold_tiles",
        sequences,
        {"out": Output([count * (2 if fold.paired else 1), values.width], accumulator(values.dtype))},
        {"values": values},
        count,
        ceil_div(values.width, constants["COLUMNS"]),
        constants,
        {"takes": takes, **fold_context(values, fold)},
    )
    return launch.operand(launch(kernel)[0])


def _finish(
    launch: Launcher,
    sequences: Sequences,
    values: Operand,
    fold: Fold,
    dtype: torch.dtype,
    constants: dict[str, Any],
    rows: int,
) -> Buffer:
    """Each sequence gets `rows` of a block's rows, so short ones share a block."""
    partials, sharing = (
        fold_slots(launch, sequences, values, fold, constants, "own"),
        constants["ROWS"] // rows,
    )
    kernel = Kernel(
        "reduce/fold_sequences",
        sequences,
        {"out": Output([*([2] if fold.paired else []), sequences.batch, values.width], dtype)},
        {"values": values, "partials": partials},
        ceil_div(sequences.batch, sharing),
        ceil_div(values.width, constants["COLUMNS"]),
        {**constants, "SEQUENCES": sharing, "ROWS": rows},
        {"empty": _triton_literal(fold.empty(values.dtype)), **fold_context(values, fold)},
        fuse_consumers=not fold.paired,
    )
    return launch(kernel)[0]


def _triton_literal(value: float) -> str:
    return f"float('{value}')" if math.isinf(value) else repr(value)


def fold_context(values: Operand, fold: Fold) -> dict[str, Any]:
    wide = accumulator(values.dtype)
    lowest = torch.finfo(wide).min if wide.is_floating_point else 0
    return {"fold": fold, "identity": _triton_literal(fold.identity(wide)), "lowest": lowest}


def triton_blocks(sequences: Sequences, values: Operand, fold: Fold) -> Blocks:
    """A thread has 8 elements of a block, and a pass loads UNROLL blocks, each a copy of the producer.

    With several STAGES, the next passes are loaded into shared memory meanwhile.
    """
    width = typical_width(values)
    # A paired fold is bound by arithmetic, and each row of its block costs an exp at the end.
    warps = 2 if fold.paired and width >= 64 else 4
    columns = block(width, 1, 64)
    rows = min(256 * warps // columns, 256)
    # Wide rows give enough programs without cutting sequences finely.
    tile = max(512 if width >= 512 else 256, 8 * rows)
    unroll, stages = (2, 3) if not fold.paired and columns >= 16 and sequences.mean_length >= 64 else (4, 1)
    if columns == 1:  # So little data that the longest tile sets the time. One pass takes all of it.
        unroll = tile // rows
    return {
        "ROWS": rows,
        "COLUMNS": columns,
        "TILE": tile,
        "UNROLL": unroll,
        "WARPS": warps,
        "STAGES": stages,
    }


def triton_constants(values: Operand, blocks: Blocks, max_tiles: int) -> dict[str, Any]:
    """A block is (SEQUENCES, ROWS, COLUMNS)."""
    wide = _TRITON_TYPES[accumulator(values.dtype)]
    ahead = (blocks["STAGES"] - 1) * blocks["UNROLL"] * blocks["ROWS"] * blocks["COLUMNS"] * values.bytes_read
    stages = blocks["STAGES"] if ahead <= _SHARED_BYTES else 1
    return {"SEQUENCES": 1, **blocks, "STAGES": stages, "MAX_TILES": max_tiles, "ACC_TYPE": wide}


def _triton(
    launch: Launcher, sequences: Sequences, values: Operand, fold: Fold, dtype: torch.dtype
) -> Buffer:
    values = values.as_matrix()
    blocks = launch.tuned(triton_blocks(sequences, values, fold))
    # With narrow rows the longest sequence sets the time, so fewer share a program.
    per_pass = blocks["UNROLL"] if blocks["COLUMNS"] >= 16 else 1
    rows = block(math.ceil(sequences.mean_length / per_pass), 1, blocks["ROWS"])
    return _finish(launch, sequences, values, fold, dtype, triton_constants(values, blocks, 4096), rows)


def metal_constants(values: Operand, max_tiles: int) -> dict[str, int]:
    columns = block(typical_width(values), 1, 32)
    rows = METAL_THREADS // columns
    sizes = {"SEQUENCES": 1, "ROWS": rows, "COLUMNS": columns, "TILE": max(256, 4 * rows)}
    return {**sizes, "MAX_TILES": max_tiles, "THREADS": METAL_THREADS}


def metal_lanes(sequences: Sequences, most: int) -> int:
    """The threads that share a column of one sequence: about eight rows of a typical one to each."""
    return block(sequences.mean_length // 8, 1, most)


def _metal(launch: Launcher, sequences: Sequences, values: Operand, fold: Fold, dtype: torch.dtype) -> Buffer:
    values = values.as_matrix()
    constants = metal_constants(values, max_tiles=1024)
    return _finish(
        launch, sequences, values, fold, dtype, constants, metal_lanes(sequences, constants["ROWS"])
    )


def _cpp(launch: Launcher, sequences: Sequences, values: Operand, fold: Fold, dtype: torch.dtype) -> Buffer:
    empty = fold.empty(values.dtype)
    # The lowest int64 has no literal.
    literal = f"{empty + 1}LL - 1" if isinstance(empty, int) and empty < 0 else repr(empty)
    kernel = Kernel(
        "reduce/reduce",
        sequences,
        {"out": Output([*([2] if fold.paired else []), sequences.batch, *values.size[1:]], dtype)},
        {"values": values},
        context={"fold": fold, "empty": literal},
        fuse_consumers=not fold.paired,
    )
    return launch(kernel)[0]


# (N, ...) -> (B, ...), or (2, B, ...) for a paired fold. Trailing dims may be merged.
FOLD = Plan(_triton, _cpp, _metal)
