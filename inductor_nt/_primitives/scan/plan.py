"""A scan's kernels. On a GPU one template runs twice: for the state of each tile of a long sequence, and then
for the rows, starting from the states of the tiles before."""

from __future__ import annotations

from typing import Any

import torch

from ..._kernels import limits
from ..._kernels.launch import Buffer, Kernel, Launcher, Operand, Output, Plan
from ..._layout.dtypes import accumulator
from ..._layout.sequences import Sequences
from ..._layout.tiles import block, ceil_div, slots, tiles
from ..reduce.blocks import typical_width
from .scans import RECURRENCE, SCANS
from .text import ScanText


def _constants(launch: Launcher, sequences: Sequences, values: Operand) -> dict[str, Any]:
    columns = block(typical_width(values), 1, 64)
    if launch.language == "metal":
        return {"COLUMNS": columns, "THREADS": columns, "TILE": 256, "MAX_TILES": 512}
    # A scan across threads is slow. So one warp takes a tile, and where rows are wide, one row at a time.
    is_small = limits.limits_of(sequences.device).has_few_registers
    rows = 1 if columns >= 32 else block(sequences.mean_length, 1, (32 if is_small else 128) // columns)
    return {
        "ROWS": rows,
        "COLUMNS": columns,
        "UNROLL": (2 if is_small else 8) if rows == 1 else 1,
        "TILE": 128 if rows == 1 else 512,
        "MAX_TILES": 4096,
        "WARPS": 1,
        "ACC_TYPE": str(accumulator(values.dtype)).replace("torch", "tl"),
    }


def _scan(
    launch: Launcher,
    sequences: Sequences,
    values: Operand,
    gates: Operand | None = None,
    *,
    reduction: str | None = None,
    reverse: bool = False,
) -> Buffer:
    scan = RECURRENCE if reduction is None else SCANS[reduction]
    text = ScanText(scan, accumulator(values.dtype), launch.language)
    operands = {"values": values.as_matrix()} | ({} if gates is None else {"gates": gates.as_matrix()})
    context = {"scan": text, "reverse": reverse}
    result = {"out": Output(values.size, torch.int64 if scan.is_position else values.dtype)}
    if launch.language == "cpp":
        return launch(Kernel("scan/scan", sequences, result, operands, context=context))[0]
    constants = _constants(launch, sequences, values)
    count, blocks = slots(sequences, constants["TILE"]), ceil_div(values.width, constants["COLUMNS"])
    states = {f"tiles{part}": Output([count, values.width], dtype) for part, dtype in enumerate(text.dtypes)}
    earlier = launch(Kernel("scan/scan", sequences, states, operands, count, blocks, constants, context))
    operands = operands | dict(zip(states, map(launch.operand, earlier)))
    count = tiles(sequences, constants["TILE"])
    return launch(Kernel("scan/scan", sequences, result, operands, count, blocks, constants, context))[0]


SCAN = Plan(_scan, _scan, _scan)
