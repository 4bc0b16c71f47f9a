"""The kernels of a pooling. As in a fold, on a GPU the first takes the later tiles of long sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._kernels.launch import Blocks, Buffer, Kernel, Launcher, Operand, Output, Plan
from ..._layout.dtypes import accumulator
from ..._layout.sequences import Sequences
from ..._layout.tiles import block, ceil_div, slots

WIDEST = 1024  # A block holds the whole row of a head.


def _triton_blocks(sequences: Sequences, depth: int, width: int) -> Blocks:
    """A thread has 8 elements of a block."""
    widest = max(depth, width)
    columns, warps = (
        max(block(widest, 2, 64), block(widest, 4, WIDEST) // 4),
        1 if sequences.mean_length < 32 else 2,
    )
    unroll = 2 if widest > 2 * columns else 4
    return {
        "ROWS": 256 * warps // columns,
        "COLUMNS": columns,
        "TILE": 128,
        "UNROLL": unroll,
        "WARPS": warps,
        "STAGES": 1,
    }


def _pool(
    launch: Launcher,
    sequences: Sequences,
    values: Operand,
    terms: Operand,
    scores: Operand,
    dtypes: Sequence[torch.dtype],
) -> list[Buffer]:
    (_, heads, width), depth = values.size, int(terms.size[2])
    wide = accumulator(torch.promote_types(torch.promote_types(values.dtype, terms.dtype), dtypes[0]))
    outputs = {"out": Output([sequences.batch, heads, width], dtypes[0])}
    kept = {"out_scores": Output([sequences.total, heads], dtypes[1])} if dtypes[1:] else {}
    operands = {"values": values, "terms": terms, "scores": scores}
    context: dict[str, Any] = {
        "state_dtype": wide,
        "keeps_scores": bool(kept),
        "depth": depth,
        "width": int(width),
    }
    if launch.language == "cpp":
        return launch(Kernel("pool/pool", sequences, outputs | kept, operands, context=context))
    if launch.language == "triton":
        constants = _triton_blocks(sequences, depth, int(width))
    else:
        constants = {"ROWS": 32, "SHARERS": 8, "TILE": 256, "THREADS": 256}
    constants |= {"MAX_TILES": 4096}
    count = slots(sequences, constants["TILE"])
    # A partial result is the sums, and then their peak and their weight, in a row that keeps them aligned.
    context["partial_width"] = ceil_div(int(width) + 2, 16) * 16
    first = {"out": Output([count, heads, context["partial_width"]], wide), **kept}
    kernel = Kernel(
        "pool/pool", sequences, first, operands, count, heads, constants, {**context, "finish": False}
    )
    partials, *stored = launch(kernel)
    kernel = Kernel(
        "pool/pool",
        sequences,
        outputs,
        {**operands, "partials": launch.operand(partials)},
        sequences.batch,
        heads,
        constants,
        {**context, "finish": True},
        updates=dict(zip(kept, stored)),
    )
    return launch(kernel)


# Values (N, heads, D) and terms (N, heads, K) -> (B, heads, D). `scores` is (N, heads), and reads the sum of each
# head's terms from the variable `dot`. With a second dtype, the scores of used rows are a second result.
POOL = Plan(_pool, _pool, _pool)
