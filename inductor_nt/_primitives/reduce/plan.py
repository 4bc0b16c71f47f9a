"""A chain's kernels. On a GPU the first folds the tiles of long sequences, and the second finishes each.

On Metal, neighbouring threads take neighbouring columns, and rows are shared out among the rest of a threadgroup.
Threads meet only at threadgroup barriers, so nothing depends on the width of a SIMD-group.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from ..._kernels.launch import Buffer, Kernel, Language, Launcher, Operand, Output, Plan
from ..._layout.sequences import Sequences
from ..._layout.tiles import block, ceil_div, slots, tiles
from .blocks import chain_constants, fold_blocks, resident_blocks, typical_width
from .chain import Chain
from .folds import Fold

METAL_THREADS = 256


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


def _fold_all_tiles(
    launch: Launcher, sequences: Sequences, chain: Chain, constants: dict[str, Any]
) -> list[Buffer]:
    """One kernel reads all rows, so the GPU fills and drains once. Results come from two, so no consumer fuses."""
    count, width = slots(sequences, constants["TILE"]), chain.values.width
    parts = {part: dtype for member in chain.members for part, dtype in member.parts.items()}
    first = _kernel(launch, sequences, chain, {})
    names = list(first.outputs)
    first.outputs = {
        **first.outputs,
        **{f"out_{part}_part": Output([2 * count, width], dtype) for part, dtype in parts.items()},
    }
    first.template, first.items = "reduce/fold_all_tiles", count + sequences.batch
    first.blocks, first.constants = ceil_div(width, constants["COLUMNS"]), constants
    stored = launch(first)
    partials = {f"partial_{part}": launch.operand(x) for part, x in zip(parts, stored[len(names) :])}
    second = _kernel(launch, sequences, chain, partials)
    second.outputs, second.updates = {"unused": Output([1], torch.int32)}, dict(zip(names, stored))
    second.template, second.items = "reduce/merge_tiles", sequences.batch
    second.blocks, second.constants = first.blocks, constants
    return launch(second)[1:]


def triton_resident(launch: Launcher, sequences: Sequences, chain: Chain) -> Kernel:
    """For a template that includes reduce/resident. The kernel before it has been launched."""
    blocks = launch.tuned(resident_blocks(sequences, chain))
    # Each tile folds the partial results of its whole sequence, so there must not be many.
    constants = chain_constants(sequences, chain, blocks, 1024)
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
    blocks = launch.tuned(fold_blocks(sequences, chain))
    if "WHOLE" in blocks:
        return _fold_all_tiles(launch, sequences, chain, chain_constants(sequences, chain, blocks, 4096))
    # With narrow rows the longest sequence sets the time, so fewer share a program.
    per_pass = blocks["UNROLL"] if blocks["COLUMNS"] >= 16 else 1
    rows = block(math.ceil(sequences.mean_length / per_pass), 1, blocks["ROWS"])
    return _fold(launch, sequences, chain, chain_constants(sequences, chain, blocks, 4096), rows)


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
