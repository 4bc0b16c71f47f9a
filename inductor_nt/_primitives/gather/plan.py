"""The Triton kernels of a gather in eager mode, where compiled code has Pointwise IR, and of the sum of copies."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._kernels import limits
from ..._kernels.launch import Blocks, Buffer, Kernel, Launcher, Operand, Output, Plan
from ..._kernels.spelling import triton_type
from ..._layout.dtypes import accumulator
from ..._layout.sequences import Sequences, Size
from ..._layout.tiles import block, ceil_div, floor_div
from ..padding.plan import as_words, move_kernel
from ..reduce.blocks import typical_width
from ..row_ids.plan import ROW_IDS

# A sequence with more copies than this has partial sums, so that no thread adds up a long list.
FEW_COPIES = 32


def eager_gather(launch: Launcher, numbers: Sequences, bits: Tensor) -> Tensor:
    """(N, width) integers -> (M, width), in Triton."""
    words = as_words(bits)
    kernel = move_kernel("gather/gather", numbers, numbers.offsets.shape[0], words)
    kernel.operands = {"values": launch.operand(words)}
    return launch(kernel)[0].view(bits.dtype)


def _sum_groups(
    launch: Launcher, sequences: Sequences, copies: Operand, chosen: Size, tile: Size, **buffers: Buffer
) -> Buffer:
    """One kernel makes the partial sums, of which there are mostly none, and a second the result.

    Each thread works out the numbers of its rows, which costs more than adding them, so it takes few rows.
    """
    wide, columns = accumulator(copies.dtype), block(typical_width(copies), 1, 256)
    rows = min(1024 // columns, 128)
    blocks = {"ROWS": rows, "COLUMNS": columns, "ACC_TYPE": triton_type(wide)}

    def add_up(
        template: str, height: Size, dtype: torch.dtype, constants: Blocks, **found: Operand
    ) -> Buffer:
        kernel = Kernel(
            template,
            sequences,
            {"out": Output([height, copies.width], dtype)},
            {"copies": copies.as_matrix(), **found},
            ceil_div(height, rows),
            ceil_div(copies.width, columns),
            blocks | constants,
            buffers=buffers,
            scalars={"height": height, "chosen": chosen, "tile": tile},
            fuse_consumers=bool(found),
        )
        return launch(kernel)[0]

    # A tile has at least FEW_COPIES copies, but for a sequence's last.
    height = floor_div(copies.size[0], FEW_COPIES // 2) + 1
    partial = add_up("gather/sum_tiles", height, wide, {"WARPS": 4, "UNROLL": 4})
    found = {"partial": launch.operand(partial), "ids": launch.operand(ROW_IDS(launch, sequences))}
    warps = 8 if limits.limits_of(sequences.device).has_few_registers else 2
    constants = {"WARPS": warps, "FEW": FEW_COPIES}
    return add_up("gather/sum_copies", sequences.total, copies.dtype, constants, **found)


SUM_GROUPS = Plan(triton=_sum_groups)
