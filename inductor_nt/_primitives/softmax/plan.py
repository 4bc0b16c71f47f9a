"""Softmax in kernels that fold a sequence, and normalise it while it is still in the cache."""

from __future__ import annotations

import math

from ..._kernels.launch import Blocks, Buffer, Kernel, Language, Launcher, Operand, Output, Plan
from ..._layout.sequences import Sequences
from ..._layout.tiles import block, ceil_div, tiles
from ..reduce.folds import FOLDS
from ..reduce.plan import fold_context, fold_slots, triton_constants, typical_width


def beats_two_passes(language: Language, sequences: Sequences) -> bool:
    """Whether these kernels are faster than a fold and a pointwise op."""
    # On short sequences a Triton program spends its time finding one. Metal would need timings from a Mac.
    return language == "cpp" or (language == "triton" and sequences.mean_length >= 32)


def _triton_blocks(sequences: Sequences, values: Operand) -> Blocks:
    """A tile is read twice. Narrow blocks with many rows keep all tiles in flight within the L2 cache."""
    columns = block(typical_width(values), 1, 64)
    rows = block(math.ceil(sequences.mean_length / 4), max(64 // columns, 1), min(1024 // columns, 256))
    warps = block(rows * columns // 256, 1, 4)
    tile, stages = max(512, 8 * rows), 3 if rows * columns == 1024 else 1
    return {"ROWS": rows, "COLUMNS": columns, "TILE": tile, "UNROLL": 4, "WARPS": warps, "STAGES": stages}


def _triton(launch: Launcher, sequences: Sequences, values: Operand, log: bool) -> Buffer:
    values, fold = values.as_matrix(), FOLDS["logsumexp"]
    # Each tile folds the partial results of its whole sequence, so there must not be many.
    constants = triton_constants(values, launch.tuned(_triton_blocks(sequences, values)), max_tiles=1024)
    kernel = Kernel(
        "softmax/softmax",
        sequences,
        {"out": Output(values.size, values.dtype)},
        {"values": values, "partials": fold_slots(launch, sequences, values, fold, constants, "all")},
        tiles(sequences, constants["TILE"]) + 1,
        ceil_div(values.width, constants["COLUMNS"]),
        constants,
        {"log": log, **fold_context(values, fold)},
    )
    return launch(kernel)[0]


def _cpp(launch: Launcher, sequences: Sequences, values: Operand, log: bool) -> Buffer:
    outputs = {"out": Output(values.size, values.dtype)}
    return launch(Kernel("softmax/softmax", sequences, outputs, {"values": values}, context={"log": log}))[0]


SOFTMAX = Plan(_triton, _cpp)
