"""A sort's kernels. On a GPU it is a merge sort of a few passes, whatever the lengths.

A pass merges groups of sorted runs. Each element finds its own place, by a binary search in every other run of
its group, so no two threads meet. In [3 8 | 1 9 | 2 4] the 4 has one smaller key in each run, and goes to place 3.
"""

from __future__ import annotations

from functools import partial

import torch

from ..._kernels.launch import Buffer, Kernel, Launcher, Operand, Output, Plan
from ..._layout.sequences import Sequences, Size, known
from ..._layout.tiles import ceil_div
from ..row_ids.plan import ROW_IDS

# The length of the runs that each pass takes. Few sequences reach the later ones, so those merge more at once.
_RUNS = (1, 16, 128, 1024, 2**14, 2**19)
_BLOCK = 256


def _merge(
    launch: Launcher, sequences: Sequences, keys: Operand, limit: Size | None, constants: dict[str, int]
) -> Buffer:
    size = [sequences.total, keys.width]
    operands = {"keys": keys.stored(size), "ids": launch.operand(ROW_IDS(launch, sequences))}
    runs = [run for run in _RUNS if run == 1 or run < known(sequences.total, 2**63)]
    for run, merged in zip(runs, [*runs[1:], None]):
        between = {"next_keys": Output(size, keys.dtype), "next_order": Output(size, torch.int32)}
        kernel = Kernel(
            "sort/merge",
            sequences,
            between if merged else {"out": Output(size, torch.int64)},
            operands,
            ceil_div(sequences.total * keys.width, _BLOCK),
            constants={**constants, "RUN": run},
            context={
                "merged": merged,
                "steps": (run if limit is None else min(run, known(limit, run))).bit_length(),
            },
            scalars={"wanted": sequences.total if limit is None else limit},
        )
        results = launch(kernel)
        operands = operands | dict(zip(("keys", "order"), map(launch.operand, results)))
    return results[0]


def _cpp(launch: Launcher, sequences: Sequences, keys: Operand, limit: Size | None) -> Buffer:
    kernel = Kernel(
        "sort/sort",
        sequences,
        {"out": Output(keys.size, torch.int64)},
        {"keys": keys},
        context={"wide": keys.dtype},
        scalars={"wanted": sequences.total if limit is None else limit},
    )
    return launch(kernel)[0]


ARGSORT = Plan(
    partial(_merge, constants={"BLOCK": _BLOCK, "WARPS": 4}),
    _cpp,
    partial(_merge, constants={"THREADS": _BLOCK}),
)
