"""Block sizes for the Triton kernels, from shapes and dtypes alone. They were tuned on an H100."""

from __future__ import annotations

import math

from .._layout.tiles import Layout, Rows, block, contraction_tiles
from .folds import Fold

Blocks = dict[str, int]


def _width(values: Rows) -> int:
    return math.prod(values.typical[1:])


def reduce(sequences: Layout, values: Rows, fold: Fold, **_: object) -> Blocks:
    """A thread has 8 elements of a block, and a pass loads UNROLL blocks, each a copy of the producer.

    With several STAGES, the next passes are loaded into shared memory meanwhile.
    """
    width = _width(values)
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


def softmax(sequences: Layout, values: Rows, **_: object) -> Blocks:
    """A tile is read twice. Narrow blocks with many rows keep all tiles in flight within the L2 cache."""
    columns = block(_width(values), 1, 64)
    rows = block(math.ceil(sequences.mean_length / 4), max(64 // columns, 1), min(1024 // columns, 256))
    warps = block(rows * columns // 256, 1, 4)
    tile, stages = max(512, 8 * rows), 3 if rows * columns == 1024 else 1
    return {"ROWS": rows, "COLUMNS": columns, "TILE": tile, "UNROLL": 4, "WARPS": warps, "STAGES": stages}


def cumsum(sequences: Layout, values: Rows, **_: object) -> Blocks:
    """A scan across threads is slow. So one warp takes a tile, and where rows are wide, one row at a time."""
    columns = block(_width(values), 1, 128)
    rows = 1 if columns >= 64 else block(sequences.mean_length, 1, 128 // columns)
    unroll = block(sequences.mean_length // rows, 2, 16 if rows == 1 else 4)
    return {"ROWS": rows, "COLUMNS": columns, "UNROLL": unroll, "WARPS": 1}


def matmul(sequences: Layout, values: Rows, dense: Rows) -> Blocks:
    (depth, width), half = dense.typical[2:], values.dtype.itemsize == 2
    step = block(depth, 16, 64 if half else 32)
    return {
        "ROWS": block(sequences.mean_length, 16, 64),
        "COLUMNS": block(width, 16, 128 if half else 64),
        "DEPTH": step,
        "WARPS": 4,
        "STAGES": 3 if depth > 2 * step else 2,
    }


def contract(sequences: Layout, left: Rows, right: Rows) -> Blocks:
    depth, width, half = left.typical[2], right.typical[2], left.dtype.itemsize == 2
    return {
        "ROWS": block(sequences.mean_length, 16, 64 if half else 32),
        "DEPTH": block(depth, 16, 64),
        "COLUMNS": block(width, 16, 128 if half else 64),
        **contraction_tiles(depth, width),
        "WARPS": 4,
        "STAGES": 3,
    }
