"""What several files of rows need."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch._inductor.virtualized import V
from torch.fx import Graph

from inductor_nt._plugin.changes import Change
from inductor_nt._plugin.undo import UndoLog

from ..ir.cache import per_graph

LOWERING_TABLE = "torch._inductor.lowering.lowerings"
DECOMPOSITION_TABLE = "torch._inductor.decomposition.decompositions"

# How our sources spell the parts of Inductor whose names they look up as they run.
_OWNERS = {
    "V.graph.sizevars.shape_env": "torch.fx.experimental.symbolic_shapes.ShapeEnv",
    "V.graph.sizevars": "torch._inductor.sizevars.SizeVarAllocator",
    "V.graph": "torch._inductor.graph.GraphLowering",
    "config.cpp": "torch._inductor.config.cpp",
    "config.triton": "torch._inductor.config.triton",
    "config": "torch._inductor.config",
    "lowering": "torch._inductor.lowering",
    "ir": "torch._inductor.ir",
}
_LOOK_UPS = {
    owner: re.compile(rf"{re.escape(spelling)}\.(?<![\w.]{re.escape(spelling)}\.)(\w+)")
    for spelling, owner in _OWNERS.items()
}


def read_by(*patterns: str) -> list[str]:
    """For a patch's `reads`: each ``lowering.x``, ``V.graph.x`` and so on in the files of `lowerings` that match."""
    root = Path(__file__).parents[1]
    text = "".join(path.read_text("utf-8") for pattern in patterns for path in root.glob(pattern))
    found = {owner: sorted(set(look_up.findall(text))) for owner, look_up in _LOOK_UPS.items()}
    return [f"{owner}: {' '.join(names)}" for owner, names in found.items() if names]


def set_decompositions(added: Mapping[Any, Any], removed: Iterable[Any] = ()) -> Change:
    def change(log: UndoLog, module: Any, name: str) -> None:
        forget = module.fast_random_decomps.cache_clear  # It holds a copy of the table.
        log.on_undo(forget)
        for op, decompose in added.items():
            log.set_item(getattr(module, name), op, decompose)
        for op in removed:
            log.remove_item(getattr(module, name), op)
        forget()

    return change


def is_our_op(target: Any) -> bool:
    return getattr(target, "namespace", None) == "inductor_nt"


def has_our_op(graph: Graph) -> bool:
    return any(is_our_op(node.target) for node in graph.nodes)


def is_lowering_our_op() -> bool:
    """`has_our_op` for the graph being lowered, which no longer changes."""
    known = per_graph("has our op")
    if not known:
        known[None] = has_our_op(V.graph.graph)
    return bool(known[None])
