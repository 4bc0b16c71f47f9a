"""A chain's kernels. On a GPU the first folds the tiles of long sequences, and the second finishes each.

The Triton blocks were tuned on an H100. On Metal, neighbouring threads take neighbouring columns, and rows are
shared out among the rest of a threadgroup. Threads meet only at threadgroup barriers, so nothing depends on the
width of a SIMD-group.
"""

from __future__ import annotations

import math
from typing import Any

from ..._kernels import limits
from ..._kernels.launch import Blocks, Buffer, Kernel, Language, Launcher, Operand, Output, Plan
from ..._kernels.spelling import triton_type
from ..._layout.dtypes import accumulator
from ..._layout.sequences import Sequences
from ..._layout.tiles import block, ceil_div, slots, tiles
from .chain import Chain
from .folds import Fold

METAL_THREADS = 256
# For loading ahead. More would leave room for too few programs, and not fit every GPU.
_SHARED_BYTES = 32 * 1024


def typical_width(values: Operand) -> int:
    return math.prod(values.typical[1:])


def keeps_rows_in_cache(language: Language, mean_length: int) -> bool:
    """Whether a chain with `rows` beats a pointwise op. On short sequences a program spends its time finding one."""
    return language == "cpp" or mean_length >= 32


def _partials(
    launch: Launcher, sequences: Sequences, chain: Chain, constants: dict[str, Any], takes: str
) -> dict[str, Operand]:
    """Each part of a partial result, for each slot. The template says which rows a slot `takes`."""
    count, width = slots(sequences, constants["TILE"]) * (2 if takes == "all" else 1), chain.values.width
    parts = {part: dtype for member in chain.members for part, dtype in member.parts.items()}
    kernel = Kernel(
        "reduce/fold_tiles",
        sequences,
        {f"out_{part}": Output([count, width], dtype) for part, dtype in parts.items()},
        chain.operands,
        count,
        ceil_div(width, constants["COLUMNS"]),
        constants,
        {"takes": takes, "members": tuple(chain.members)},
    )
    return {f"partial_{part}": launch.operand(buffer) for part, buffer in zip(parts, launch(kernel))}


def fold_slots(
    launch: Launcher, sequences: Sequences, values: Operand, fold: Fold, constants: dict[str, Any], takes: str
) -> Operand:
    """The partial results of a fold whose state has one part."""
    (partials,) = _partials(launch, sequences, Chain.of(fold, values), constants, takes).values()
    return partials


def _kernel(launch: Launcher, sequences: Sequences, chain: Chain, partials: dict[str, Operand]) -> Kernel:
    """The kernel that finishes a chain, but for its grid. Its outputs are the rows, and then the results."""
    row = chain.values.size[1:] if launch.language == "cpp" else [chain.values.width]
    outputs = {f"out_{name}": Output([sequences.total, *row], x.dtype) for name, x in chain.rows.items()}
    outputs |= {
        f"out_{name}": Output([sequences.batch, *row], dtype) for name, dtype in chain.results.items()
    }
    fuses = len(outputs) == 1 and not chain.dense and launch.language != "metal"
    return Kernel(
        "reduce/chain" if chain.rows else "reduce/fold_sequences",
        sequences,
        outputs,
        {**chain.operands, **partials, **chain.dense, **chain.rows},
        context={**chain.context(), "fuses": fuses},
        fuse_consumers=fuses,
    )


def _fold(
    launch: Launcher, sequences: Sequences, chain: Chain, constants: dict[str, Any], rows: int
) -> list[Buffer]:
    """Each sequence gets `rows` of a block's rows, so short ones share a block."""
    kernel = _kernel(launch, sequences, chain, _partials(launch, sequences, chain, constants, "own"))
    sharing = constants["ROWS"] // rows
    kernel.items, kernel.blocks = (
        ceil_div(sequences.batch, sharing),
        ceil_div(chain.values.width, constants["COLUMNS"]),
    )
    kernel.constants = {**constants, "SEQUENCES": sharing, "ROWS": rows}
    return launch(kernel)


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
    texts, is_long = {fold.text for fold in folds}, columns >= 16 and sequences.mean_length >= 64
    unroll, stages = (2, 3) if is_long and texts == {"plain"} else (4, 1)
    if is_long and texts == {"position"}:
        unroll = 8
    if columns == 1:  # So little data that the longest tile sets the time. One pass takes all of it.
        unroll = tile // rows
    return _fitted(
        sequences, ROWS=rows, COLUMNS=columns, TILE=tile, UNROLL=unroll, WARPS=warps, STAGES=stages
    )


def _fitted(sequences: Sequences, **blocks: int) -> Blocks:
    """With few registers, a thread takes a quarter of the elements, and loads fewer ahead."""
    if not limits.limits_of(sequences.device).has_few_registers:
        return blocks
    return blocks | {"WARPS": 4 * blocks["WARPS"], "UNROLL": min(blocks["UNROLL"], 2)}


def _resident_blocks(sequences: Sequences, values: Operand) -> Blocks:
    """A tile is read twice. Narrow blocks with many rows keep all tiles in flight within the L2 cache."""
    columns = block(typical_width(values), 1, 64)
    rows = block(math.ceil(sequences.mean_length / 4), max(64 // columns, 1), min(1024 // columns, 256))
    warps = block(rows * columns // 256, 1, 4)
    tile, stages = max(512, 8 * rows), 3 if rows * columns == 1024 else 1
    return _fitted(sequences, ROWS=rows, COLUMNS=columns, TILE=tile, UNROLL=4, WARPS=warps, STAGES=stages)


def triton_constants(values: Operand, blocks: Blocks, max_tiles: int, bytes_read: int = 0) -> dict[str, Any]:
    """A block is (SEQUENCES, ROWS, COLUMNS)."""
    elements = (blocks["STAGES"] - 1) * blocks["UNROLL"] * blocks["ROWS"] * blocks["COLUMNS"]
    stages = blocks["STAGES"] if elements * max(values.bytes_read, bytes_read) <= _SHARED_BYTES else 1
    wide = triton_type(accumulator(values.dtype))
    return {"SEQUENCES": 1, **blocks, "STAGES": stages, "MAX_TILES": max_tiles, "ACC_TYPE": wide}


def _chain_constants(chain: Chain, blocks: Blocks, max_tiles: int) -> dict[str, Any]:
    bytes_read = max(sum(x.bytes_read for x in stage.values()) for stage in (chain.operands, chain.rows))
    # With a large state, unrolling the rare loop over partial results would take more registers than any other.
    is_small = len(chain.members) == 1 and chain.members[0].fold.text in ("plain", "weighted")
    return {
        "MERGED": blocks["UNROLL"] if is_small else 1,
        **triton_constants(chain.values, blocks, max_tiles, bytes_read),
    }


def triton_resident(launch: Launcher, sequences: Sequences, chain: Chain) -> Kernel:
    """For a template that includes reduce/resident. The kernel before it has been launched."""
    blocks = launch.tuned(_resident_blocks(sequences, chain.values))
    # Each tile folds the partial results of its whole sequence, so there must not be many.
    constants = _chain_constants(chain, blocks, 1024)
    kernel = _kernel(launch, sequences, chain, _partials(launch, sequences, chain, constants, "all"))
    kernel.items, kernel.blocks = (
        tiles(sequences, blocks["TILE"]) + 1,
        ceil_div(chain.values.width, blocks["COLUMNS"]),
    )
    kernel.constants = constants
    return kernel


def _triton(launch: Launcher, sequences: Sequences, chain: Chain) -> list[Buffer]:
    if chain.rows:
        return launch(triton_resident(launch, sequences, chain))
    blocks = launch.tuned(triton_blocks(sequences, chain.values, *(member.fold for member in chain.members)))
    # With narrow rows the longest sequence sets the time, so fewer share a program.
    per_pass = blocks["UNROLL"] if blocks["COLUMNS"] >= 16 else 1
    rows = block(math.ceil(sequences.mean_length / per_pass), 1, blocks["ROWS"])
    return _fold(launch, sequences, chain, _chain_constants(chain, blocks, 4096), rows)


def metal_constants(values: Operand, max_tiles: int) -> dict[str, int]:
    columns = block(typical_width(values), 1, 32)
    rows = METAL_THREADS // columns
    sizes = {"SEQUENCES": 1, "ROWS": rows, "COLUMNS": columns, "TILE": max(256, 4 * rows)}
    return {**sizes, "MAX_TILES": max_tiles, "THREADS": METAL_THREADS}


def metal_lanes(sequences: Sequences, most: int) -> int:
    """The threads that share a column of one sequence: about eight rows of a typical one to each."""
    return block(sequences.mean_length // 8, 1, most)


def _metal(launch: Launcher, sequences: Sequences, chain: Chain) -> list[Buffer]:
    constants = metal_constants(chain.values, max_tiles=512 if chain.rows else 1024)
    if not chain.rows:
        return _fold(launch, sequences, chain, constants, metal_lanes(sequences, constants["ROWS"]))
    kernel = _kernel(launch, sequences, chain, _partials(launch, sequences, chain, constants, "own"))
    kernel.items, kernel.blocks = (
        tiles(sequences, constants["TILE"]),
        ceil_div(chain.values.width, constants["COLUMNS"]),
    )
    kernel.constants = constants
    return launch(kernel)


def _cpp(launch: Launcher, sequences: Sequences, chain: Chain) -> list[Buffer]:
    return launch(_kernel(launch, sequences, chain, {}))


# Returns the chain's rows and then its results. Their trailing dims may be merged.
CHAIN = Plan(_triton, _cpp, _metal)


def _one_fold(
    launch: Launcher, sequences: Sequences, values: Operand, fold: Fold, dtype: Any = None
) -> list[Buffer]:
    return CHAIN(launch, sequences, Chain.of(fold, values.as_matrix(), dtype))


FOLD = Plan(_one_fold, _one_fold, _one_fold)
