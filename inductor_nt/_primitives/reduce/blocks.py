"""The blocks of a chain's Triton kernels, which were tuned on an H100 and an H200."""

from __future__ import annotations

import math
from typing import Any

from ..._kernels import limits
from ..._kernels.launch import Blocks, Operand
from ..._kernels.spelling import triton_type
from ..._layout.dtypes import accumulator
from ..._layout.sequences import Sequences
from ..._layout.tiles import block
from .chain import Chain
from .folds import Fold

# For loading ahead. More would leave room for too few programs, and not fit every GPU.
_SHARED_BYTES = 32 * 1024
_LONG = 64  # The mean length from which many sequences have several tiles.


def typical_width(values: Operand) -> int:
    return math.prod(values.typical[1:])


def triton_blocks(sequences: Sequences, values: Operand, *folds: Fold) -> Blocks:
    """A thread has 8 elements of a block, and a pass loads UNROLL blocks, each a copy of the producer.

    With several STAGES, the next passes are loaded into shared memory meanwhile.
    """
    width, is_light = typical_width(values), all(len(fold.parts) == 1 for fold in folds)
    # A state of several parts is costly to fold across the rows of its block.
    warps = 4 if is_light or width < 64 else 2 if len(folds) == 1 else 1
    columns = block(width, 1, 64)
    rows = min(256 * warps // columns, 256)
    # Wide rows give enough programs without cutting sequences finely.
    tile = max(512 if width >= 512 else 256, 8 * rows)
    # Loading ahead puts the count of a moments fold into a layout of its own, which doubles the work.
    texts, is_long = {fold.text for fold in folds}, columns >= 16 and sequences.mean_length >= _LONG
    unroll, stages = (2, 3) if is_long and texts == {"plain"} else (4, 1)
    if is_long and texts == {"position"}:
        unroll = 8
    if columns == 1:  # So little data that the longest tile sets the time. One pass takes all of it.
        unroll = tile // rows
    return _fitted(
        sequences, ROWS=rows, COLUMNS=columns, TILE=tile, UNROLL=unroll, WARPS=warps, STAGES=stages
    )


def fold_blocks(sequences: Sequences, chain: Chain) -> Blocks:
    """With WHOLE, a program has one sequence, and the chain several results."""
    blocks = triton_blocks(sequences, chain.values, *(member.fold for member in chain.members))
    if not (_has_moments(chain) and _is_bound_by_instructions(sequences, chain)):
        return blocks
    warps = 1 if len(chain.members) == 1 else 2
    return blocks | {"ROWS": 4, "WARPS": warps, "UNROLL": 4 * warps, "WHOLE": 1}


def _fitted(sequences: Sequences, **blocks: int) -> Blocks:
    """With few registers, a thread takes a quarter of the elements, and loads fewer ahead."""
    if not limits.limits_of(sequences.device).has_few_registers:
        return blocks
    return blocks | {"WARPS": 4 * blocks["WARPS"], "UNROLL": min(blocks["UNROLL"], 2)}


def resident_blocks(sequences: Sequences, chain: Chain) -> Blocks:
    """A tile is read twice. Narrow blocks with many rows keep all tiles in flight within the L2 cache."""
    columns = block(typical_width(chain.values), 1, 64)
    rows = block(math.ceil(sequences.mean_length / 4), max(64 // columns, 1), min(1024 // columns, 256))
    warps = block(rows * columns // 256, 1, 4)
    tile, stages = max(512, 8 * rows), 3 if rows * columns == 1024 else 1
    blocks = {"ROWS": rows, "COLUMNS": columns, "TILE": tile, "UNROLL": 4, "WARPS": warps, "STAGES": stages}
    if _is_bound_by_instructions(sequences, chain):
        if _has_moments(chain):
            blocks |= {"ROWS": 8, "UNROLL": 8, "STAGES": 1, "WHOLE": 1}
        elif any(member.fold.weight == "exp" for member in chain.members):
            blocks |= {"ROWS": 8, "WARPS": 2}
    return _fitted(sequences, **blocks)


def _has_moments(chain: Chain) -> bool:
    return any(member.fold.text == "moments" for member in chain.members)


def _streamed(*operands: Operand) -> int:
    """The bytes that they read from memory, together, for one element."""
    return sum({buffer: size for x in operands for buffer, size in x.streams.items()}.values())


def _is_bound_by_instructions(sequences: Sequences, chain: Chain) -> bool:
    """Whether a state of several parts would be: on wide rows of 16 bits, in sequences that fill a block.

    Then fewer rows to a block pay, because folding across them costs as much as several passes.
    """
    is_full = typical_width(chain.values) >= 64 and sequences.mean_length >= _LONG
    is_nvidia = limits.limits_of(sequences.device).vendor == "nvidia"
    return is_full and is_nvidia and _streamed(*chain.operands.values()) == 2


def triton_constants(values: Operand, blocks: Blocks, max_tiles: int) -> dict[str, Any]:
    """A block is (SEQUENCES, ROWS, COLUMNS)."""
    stages = blocks["STAGES"] if _loaded_ahead(blocks) * values.bytes_read <= _SHARED_BYTES else 1
    wide = triton_type(accumulator(values.dtype))
    return {"SEQUENCES": 1, **blocks, "STAGES": stages, "MAX_TILES": max_tiles, "ACC_TYPE": wide}


def _loaded_ahead(blocks: Blocks) -> int:
    return (blocks["STAGES"] - 1) * blocks["UNROLL"] * blocks["ROWS"] * blocks["COLUMNS"]


def _can_load_ahead(sequences: Sequences, chain: Chain, blocks: Blocks) -> bool:
    """What a chain with rows reads for each sequence is loaded once, and takes no stages. But a small buffer may also
    be a table that each row indexes, so all of them must fit the device."""
    loops, elements = (chain.operands.values(), chain.rows.values()), _loaded_ahead(blocks)
    most, device = max(sum(x.bytes_read for x in loop) for loop in loops), limits.limits_of(sequences.device)
    if not chain.rows or device.vendor != "nvidia":
        return elements * most <= _SHARED_BYTES
    likely = max(_streamed(*loop) for loop in loops)
    return elements * likely <= _SHARED_BYTES and elements * most <= device.shared_bytes - _SHARED_BYTES


def chain_constants(sequences: Sequences, chain: Chain, blocks: Blocks, max_tiles: int) -> dict[str, Any]:
    # With a large state, unrolling the rare loop over partial results would take more registers than any other.
    is_small = len(chain.members) == 1 and chain.members[0].fold.text in ("plain", "weighted")
    return {
        "MERGED": blocks["UNROLL"] if is_small else 1,
        **triton_constants(chain.values, blocks, max_tiles),
        "STAGES": blocks["STAGES"] if _can_load_ahead(sequences, chain, blocks) else 1,
    }
