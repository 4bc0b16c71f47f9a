"""Which Triton kernels each op runs, and on what grids.

Each function takes a `kernel`, which launches a template at once in eager mode and adds a node to the graph when
compiling, and the block sizes from the function of the same name in `blocks`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from .._layout.dtypes import accumulator
from .._layout.tiles import Layout, Rows, Size, block, ceil_div, slots, tiles
from . import blocks as default_blocks
from .blocks import Blocks
from .folds import FOLDS, Fold

# For loading ahead. More would leave room for too few programs, and not fit every GPU.
_SHARED_BYTES = 32 * 1024
_ACCUMULATORS = {torch.float32: "tl.float32", torch.float64: "tl.float64", torch.int64: "tl.int64"}


class Kernel(Protocol):
    def __call__(
        self,
        template: str,
        programs: Size,
        size: Sequence[Size],
        dtype: torch.dtype,
        sequences: Any,
        operands: dict[str, Any],
        constants: dict[str, Any],
        **context: Any,
    ) -> Any:
        """Returns a new tensor of `size`, which may be an operand of the next kernel.

        `constants` become ``tl.constexpr``s, and WARPS and STAGES among them set the launch options too.
        They, `context` and the operands are also variables of the template.
        """


def _literal(value: float) -> str:
    return f"float('{value}')" if math.isinf(value) else repr(value)


def row_ids(kernel: Kernel, sequences: Layout) -> Any:
    rows = 1024
    programs = ceil_div(sequences.total + 1, rows)
    constants = {"BLOCK": rows, "WARPS": 4}
    return kernel("row_ids.triton.jinja", programs, [sequences.total], torch.int32, sequences, {}, constants)


def _fold_constants(values: Rows, blocks: Blocks, max_tiles: int) -> dict[str, Any]:
    """A block is (SEQUENCES, ROWS, COLUMNS)."""
    wide = _ACCUMULATORS[accumulator(values.dtype)]
    ahead = (blocks["STAGES"] - 1) * blocks["UNROLL"] * blocks["ROWS"] * blocks["COLUMNS"] * values.bytes_read
    stages = blocks["STAGES"] if ahead <= _SHARED_BYTES else 1
    return {"SEQUENCES": 1, **blocks, "STAGES": stages, "MAX_TILES": max_tiles, "ACC_TYPE": wide}


def _fold_context(values: Rows, fold: Fold) -> dict[str, Any]:
    wide = accumulator(values.dtype)
    lowest = torch.finfo(wide).min if wide.is_floating_point else 0
    return {"fold": fold, "identity": _literal(fold.identity(wide)), "lowest": lowest}


def _fold_slots(
    kernel: Kernel, constants: dict[str, Any], sequences: Layout, values: Rows, fold: Fold, takes: str
) -> Any:
    """A partial result for each slot. The template says which rows a slot `takes`."""
    count = slots(sequences, constants["TILE"]) * (2 if takes == "all" else 1)
    return kernel(
        "fold_tiles.triton.jinja",
        count * ceil_div(values.width, constants["COLUMNS"]),
        [count * (2 if fold.paired else 1), values.width],
        accumulator(values.dtype),
        sequences,
        {"values": values},
        constants,
        takes=takes,
        **_fold_context(values, fold),
    )


def reduce(
    kernel: Kernel, blocks: Blocks, sequences: Layout, values: Rows, fold: Fold, dtype: torch.dtype
) -> Any:
    """(B, width), or (2, B, width) for a paired fold."""
    constants = _fold_constants(values, blocks, max_tiles=4096)
    partials = _fold_slots(kernel, constants, sequences, values, fold, "own")
    # Short sequences share a program. With narrow rows the longest one sets the time, so fewer do.
    per_pass = blocks["UNROLL"] if blocks["COLUMNS"] >= 16 else 1
    rows = block(math.ceil(sequences.mean_length / per_pass), 1, blocks["ROWS"])
    sharing = blocks["ROWS"] // rows
    return kernel(
        "fold_sequences.triton.jinja",
        ceil_div(sequences.batch, sharing) * ceil_div(values.width, blocks["COLUMNS"]),
        [*([2] if fold.paired else []), sequences.batch, values.width],
        dtype,
        sequences,
        {"values": values, "partials": partials},
        {**constants, "SEQUENCES": sharing, "ROWS": rows},
        fuse_consumers=not fold.paired,
        empty=_literal(fold.empty(values.dtype)),
        **_fold_context(values, fold),
    )


def softmax(kernel: Kernel, blocks: Blocks, sequences: Layout, values: Rows, log: bool) -> Any:
    fold = FOLDS["softmax"]
    # Each tile folds the partial results of its whole sequence, so there must not be many.
    constants = _fold_constants(values, blocks, max_tiles=1024)
    partials = _fold_slots(kernel, constants, sequences, values, fold, "all")
    return kernel(
        "softmax.triton.jinja",
        (tiles(sequences, blocks["TILE"]) + 1) * ceil_div(values.width, blocks["COLUMNS"]),
        values.size,
        values.dtype,
        sequences,
        {"values": values, "partials": partials},
        constants,
        log=log,
        **_fold_context(values, fold),
    )


def cumsum(kernel: Kernel, blocks: Blocks, sequences: Layout, values: Rows, reverse: bool) -> Any:
    fold = FOLDS["sum"]
    # Each tile adds up the sums of all tiles before it, so there must not be many.
    constants = _fold_constants(values, default_blocks.reduce(sequences, values, fold), max_tiles=2048)
    partials = _fold_slots(kernel, constants, sequences, values, fold, "next" if reverse else "previous")
    return kernel(
        "cumsum.triton.jinja",
        tiles(sequences, constants["TILE"]) * ceil_div(values.width, blocks["COLUMNS"]),
        values.size,
        values.dtype,
        sequences,
        {"values": values, "partials": partials},
        {**constants, **blocks},
        reverse=reverse,
    )


def _dot_constants(operand: Rows, blocks: Blocks) -> dict[str, Any]:
    tf32 = operand.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return {"PRECISION": repr("tf32" if tf32 else "ieee"), "ACC_TYPE": "tl.float32", **blocks}


def matmul(kernel: Kernel, blocks: Blocks, sequences: Layout, values: Rows, dense: Rows) -> Any:
    _, heads, _, width = dense.size
    return kernel(
        "matmul.triton.jinja",
        tiles(sequences, blocks["ROWS"]) * heads * ceil_div(width, blocks["COLUMNS"]),
        [sequences.total, heads, width],
        values.dtype,
        sequences,
        {"values": values, "dense": dense},
        _dot_constants(values, blocks),
    )


def contract(kernel: Kernel, blocks: Blocks, sequences: Layout, left: Rows, right: Rows) -> Any:
    (_, heads, depth), width = left.size, right.size[2]
    per_item = heads * ceil_div(depth, blocks["DEPTH"]) * ceil_div(width, blocks["COLUMNS"])

    def launch(count: Size, dtype: torch.dtype, **partials: Any) -> Any:
        return kernel(
            "contract.triton.jinja",
            count * per_item,
            [count, heads, depth, width],
            dtype,
            sequences,
            {"left": left, "right": right, **partials},
            _dot_constants(left, blocks),
            finish=bool(partials),
        )

    partials = launch(slots(sequences, blocks["TILE"]), torch.float32)
    return launch(sequences.batch, left.dtype, partials=partials)
