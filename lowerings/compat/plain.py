"""ATen's own jagged ops on plain tensors: ``segment_reduce``, ``embedding_bag`` and ``repeat_interleave``."""

from __future__ import annotations

from typing import Any

import torch

from inductor_nt._plugin import switches
from inductor_nt._plugin.changes import set_items
from inductor_nt._plugin.patches import Patch
from inductor_nt._plugin.undo import UndoLog

from ..plain import LOWERINGS, PlainPass
from ._shared import DECOMPOSITION_TABLE, LOWERING_TABLE, read_by, set_decompositions


def _run_first(log: UndoLog, module: Any, name: str) -> None:
    """So that every other pass, ours included, sees what this one writes."""
    passes, ours = getattr(module, name), PlainPass()
    passes.insert(0, ours)
    log.on_undo(lambda: passes.remove(ours))


_PATCHES = [
    Patch(
        "torch._inductor.fx_passes.joint_graph.pass_patterns",
        _run_first,
        "`segment_reduce`, `embedding_bag` and `repeat_interleave` become our primitives, and so fuse.",
        reads=[*read_by("plain/*.py"), "torch.utils._python_dispatch: _disable_current_modes"],
        dense=True,
    ),
    Patch(LOWERING_TABLE, set_items(LOWERINGS), "The operator of that pass becomes Inductor IR."),
    Patch(
        DECOMPOSITION_TABLE,
        set_decompositions({}, removed=[torch.ops.aten.repeat_interleave.Tensor]),
        "The decomposition of `repeat_interleave` would hide it from that pass.",
        dense=True,
    ),
]

FEATURES = {"jagged ops on plain tensors": _PATCHES if switches.PLAIN else []}
