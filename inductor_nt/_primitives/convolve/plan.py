"""The kernel of a convolution, or given `grad` in place of `weight`, of a correlation.

The target's rows are cut into chunks, which may end within a sequence. A program walks the sequences
in its chunk. For a correlation each chunk leaves a partial sum, and the caller adds those up.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._kernels import limits
from ..._kernels.launch import Buffer, Decline, Kernel, Launcher, Operand, Output, Plan
from ..._layout.dtypes import accumulator
from ..._layout.sequences import Sequences, known
from ..._layout.tiles import at_most, block, ceil_div

_MOST_TAPS = 128  # Triton keeps every weight in a register.
_FEW_TAPS = 8
_WARPS_TO_A_PROCESSOR = 8  # As many as fit if each takes all the registers that it may.
_MOST_PARTIAL_SUMS = {"triton": 1024, "cpp": 64, "metal": 256}


class Taps(NamedTuple):
    count: int  # type: ignore[assignment]
    stride: int
    spread: int
    dilation: int
    padding: int

    def reach(self, outputs: int) -> dict[int, list[tuple[int, int]]]:
        """For neighbouring outputs: each distance from the first one's first tap -> the (output, tap) that meet it."""
        met: dict[int, list[tuple[int, int]]] = {}
        for output in range(outputs):
            for tap in range(self.count):
                met.setdefault(output * self.stride + tap * self.dilation, []).append((output, tap))
        return dict(sorted(met.items()))


def _triton_constants(sequences: Sequences, values: Operand, taps: Taps) -> dict[str, Any]:
    """A thread makes UNROLL neighbouring outputs, and loads each row that they share once."""
    if taps.count > _MOST_TAPS:
        raise Decline(f"the Triton kernel takes up to {_MOST_TAPS} taps")
    width = values.typical[1]
    # The weights and as many sums or rows, at two columns to a thread, may take half of the registers.
    registers = limits.limits_of(sequences.device).register_bytes
    is_tight = 2 * taps.count * 64 * 4 > registers // 2
    widest = 32 if is_tight else 128 if taps.count <= _FEW_TAPS and width % 128 == 0 else 64
    columns = block(width, 1, widest)
    rows = max(32 // columns, 1)
    unroll = block(sequences.mean_length // rows, 1, 16)
    while unroll > 1 and (len(taps.reach(unroll)) > registers // 512 or unroll * taps.count > 512):
        unroll //= 2
    wide = str(accumulator(values.dtype)).replace("torch", "tl")
    return {"ROWS": rows, "COLUMNS": columns, "UNROLL": unroll, "WARPS": 1, "ACC_TYPE": wide}


def _slides(sequences: Sequences, taps: Taps, rows: int) -> bool:
    """Many taps are bound by arithmetic. There a thread slides along a sequence, and loads each row once in all."""
    # The loop is written for NVIDIA's compiler. Each sequence takes a step for every tap before its first output.
    return (
        limits.limits_of(sequences.device).vendor == "nvidia"
        and rows == taps.stride == taps.spread == taps.dilation == 1
        and _FEW_TAPS < taps.count <= min(sequences.mean_length // 2, 64)
    )


def _as_sliding(kernel: Kernel, sequences: Sequences, taps: Taps) -> Kernel:
    """One wave of programs, whatever the number of rows: a second that is partly full would take as long."""
    values, columns = kernel.operands["values"], kernel.constants["COLUMNS"]
    programs = _WARPS_TO_A_PROCESSOR * limits.processors(sequences.device)
    chunks = max(programs // ceil_div(values.typical[1], columns), 1)
    toll = taps.count // 2 + 12  # In rows: the steps past a sequence's end, and the wait for its first loads.
    cost = sequences.total + toll * (sequences.batch + 1)
    points = ceil_div(columns * values.dtype.itemsize, 64)  # A prefetch for each 64 bytes of a row.
    constants = {"UNROLL": 16, "GROUP": 4, "AHEAD": 32, "TOLL": toll, "LEAST_HEIGHT": 128}
    return dataclasses.replace(
        kernel,
        template="convolve/slide",
        items=at_most(ceil_div(cost, constants["LEAST_HEIGHT"]), chunks),
        constants={**kernel.constants, **constants, "POINTS": points},
        buffers={**kernel.buffers, "memory": values.buffer()},
        scalars={"height": ceil_div(cost, chunks)},
    )


def _convolve(
    launch: Launcher,
    sequences: Sequences,
    values: Operand,
    *,
    source: Sequence[Buffer],
    taps: Taps,
    **other: Operand,
) -> Buffer:
    """`sequences` is the target, and `source` the offsets of the values, with their lengths if they have any."""
    if launch.language == "triton":
        constants = _triton_constants(sequences, values, taps)
    else:
        constants = dict.fromkeys(("COLUMNS", "THREADS"), block(values.typical[1], 1, 64))
    height = 64 * constants.get("ROWS", 1)
    if "weight" in other:
        chunks = ceil_div(sequences.total, height)
        result = Output([sequences.total, values.width], values.dtype)
    else:
        chunks = block(known(sequences.total, 2**30) // height, 1, _MOST_PARTIAL_SUMS[launch.language])
        result = Output([chunks, taps.count + 1, values.width], accumulator(values.dtype))
    kernel = Kernel(
        "convolve/convolve",
        sequences,
        {"out": result},
        {"values": values if taps.count <= _FEW_TAPS else values.stored(values.size), **other},
        chunks,
        ceil_div(values.width, constants["COLUMNS"]),
        constants,
        {"taps": taps},
        buffers={"source": source[0], "source_lengths": source[1] if len(source) > 1 else None},
        scalars={
            "chunks": chunks,
            "height": height if "weight" in other else ceil_div(sequences.total, chunks),
        },
    )
    if launch.language == "triton" and "weight" in other and _slides(sequences, taps, constants["ROWS"]):
        kernel = _as_sliding(kernel, sequences, taps)
    return launch(kernel)[0]


CONVOLVE = Plan(_convolve, _convolve, _convolve)
