"""The kernels of running totals. A GPU takes few counts in one program, and many in two passes over chunks."""

from __future__ import annotations

from typing import Any

import torch

from ..._kernels.launch import Buffer, Kernel, Launcher, Operand, Output
from ..._layout.tiles import block, ceil_div

_BLOCK = 2048
_MOST_ALONE = 4 * _BLOCK
_CHUNKS = 256


def totals(launch: Launcher, counts: Operand, typical: int) -> Buffer:
    (count,) = counts.size
    operands, result = {"counts": counts}, Output([count + 1], torch.int64)
    if launch.language == "cpp":
        return launch(Kernel("offsets/totals", None, {"out": result}, operands))[0]
    chunks = 1 if typical <= _MOST_ALONE else _CHUNKS
    width = block(typical, 32, _BLOCK)
    constants: dict[str, Any] = {"BLOCK": width, "CHUNKS": chunks, "WARPS": block(width // 128, 1, 16)}
    # Whole blocks, so that loads are aligned.
    scalars = {"height": ceil_div(count, chunks * width) * width}

    def run(output: Output, scans: bool) -> Buffer:
        kernel = Kernel(
            "offsets/totals",
            None,
            {"out": output},
            dict(operands),
            chunks,
            1,
            constants | {"SCANS": scans},
            scalars=scalars,
        )
        return launch(kernel)[0]

    if chunks > 1:
        operands["sums"] = launch.operand(run(Output([chunks], torch.int64), False))
    return run(result, True)
