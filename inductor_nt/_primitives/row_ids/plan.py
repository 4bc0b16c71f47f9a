"""The kernel that finds each row's sequence, as int32, and checks the offsets."""

from __future__ import annotations

import torch

from ..._kernels.launch import Buffer, Kernel, Launcher, Output, Plan
from ..._layout.derived import once
from ..._layout.sequences import Sequences
from ..._layout.tiles import ceil_div


def _launch(launch: Launcher, sequences: Sequences, rows: int, **constants: int) -> Buffer:
    outputs, items = {"out": Output([sequences.total], torch.int32)}, ceil_div(sequences.total + 1, rows)
    return launch(Kernel("row_ids/row_ids", sequences, outputs, items=items, constants=constants))[0]


def _check(launch: Launcher, sequences: Sequences) -> None:
    launch(Kernel("row_ids/check", sequences, {}))


ROW_IDS = Plan(
    triton=lambda launch, sequences: _launch(launch, sequences, 1024, BLOCK=1024, WARPS=4),
    cpp=lambda launch, sequences: _launch(launch, sequences, 1),
    metal=lambda launch, sequences: _launch(launch, sequences, 256, THREADS=256),
)
# Only checks the offsets, where pointwise kernels cannot.
CHECK = Plan(cpp=_check)


def eager_row_ids(launch: Launcher, sequences: Sequences) -> Buffer:
    """Found once for each offsets tensor, which also checks it once. They are a hint: see `derived.once`."""
    return once(*sequences, "row ids", lambda: ROW_IDS(launch, sequences))
