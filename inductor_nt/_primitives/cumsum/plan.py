"""A scan's kernels. On a GPU the first sums the tiles of long sequences, and the second scans each tile."""

from __future__ import annotations

from typing import Any

from ..._kernels.launch import Blocks, Buffer, Kernel, Launcher, Operand, Output, Plan
from ..._layout.sequences import Sequences
from ..._layout.tiles import block, ceil_div, tiles
from ..reduce import plan as folding
from ..reduce.blocks import triton_blocks, triton_constants, typical_width
from ..reduce.folds import FOLDS


def _scan(
    launch: Launcher,
    sequences: Sequences,
    values: Operand,
    reverse: bool,
    constants: dict[str, Any],
    blocks: Blocks,
) -> Buffer:
    """Each tile adds up the sums of all tiles before it, so `constants` must allow few."""
    takes = "next" if reverse else "previous"
    partials = folding.fold_slots(launch, sequences, values, FOLDS["sum"], constants, takes)
    constants = {**constants, **blocks}
    kernel = Kernel(
        "cumsum/cumsum",
        sequences,
        {"out": Output(values.size, values.dtype)},
        {"values": values, "partials": partials},
        tiles(sequences, constants["TILE"]),
        ceil_div(values.width, constants["COLUMNS"]),
        constants,
        {"reverse": reverse},
    )
    return launch(kernel)[0]


def _triton(launch: Launcher, sequences: Sequences, values: Operand, reverse: bool) -> Buffer:
    values = values.as_matrix()
    # A scan across threads is slow. So one warp takes a tile, and where rows are wide, one row at a time.
    columns = block(typical_width(values), 1, 128)
    rows = 1 if columns >= 64 else block(sequences.mean_length, 1, 128 // columns)
    unroll = block(sequences.mean_length // rows, 2, 16 if rows == 1 else 4)
    blocks = launch.tuned({"ROWS": rows, "COLUMNS": columns, "UNROLL": unroll, "WARPS": 1})
    constants = triton_constants(values, triton_blocks(sequences, values, FOLDS["sum"]), 2048)
    return _scan(launch, sequences, values, reverse, constants, blocks)


def _metal(launch: Launcher, sequences: Sequences, values: Operand, reverse: bool) -> Buffer:
    values = values.as_matrix()
    constants = folding.metal_constants(values, max_tiles=512)
    columns = constants["COLUMNS"]
    rows = max(32 // columns, folding.metal_lanes(sequences, min(constants["ROWS"], 32)))
    return _scan(launch, sequences, values, reverse, constants, {"ROWS": rows, "THREADS": rows * columns})


def _cpp(launch: Launcher, sequences: Sequences, values: Operand, reverse: bool) -> Buffer:
    outputs, context = {"out": Output(values.size, values.dtype)}, {"reverse": reverse}
    return launch(Kernel("cumsum/cumsum", sequences, outputs, {"values": values}, context=context))[0]


CUMSUM = Plan(_triton, _cpp, _metal)
