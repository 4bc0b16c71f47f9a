"""The graph pass that joins ops over the same sequences."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph

from inductor_nt._plugin.changes import append, set_items
from inductor_nt._plugin.patches import Patch

from ..chains.folds import FOLD_OPS, fuse_folds
from ..chains.lower import lower_chain
from ..chains.pooling import fuse_pooling
from ..chains.recipe import chain
from ._shared import LOWERING_TABLE, read_by


class _ChainPass:
    """Pooling goes first, because a chain of folds would take its softmax or its sum."""

    def apply(self, graph: Any) -> int:
        graph = graph if isinstance(graph, Graph) else graph.graph
        if not any(graph.find_nodes(op="call_function", target=op) for op in FOLD_OPS):
            return 0
        return fuse_pooling(graph) + fuse_folds(graph)


FEATURES = {
    "chains in one pass": [
        Patch(
            LOWERING_TABLE,
            set_items({chain: lower_chain}),
            "A chain of folds and elementwise ops becomes one kernel.",
            reads=read_by("chains/*.py", "ir/*.py", "codegen/**/*.py"),
        ),
        Patch(
            "torch._inductor.fx_passes.post_grad.pass_patterns",
            append(_ChainPass()),
            "Folds that share a read, what is computed from them, and pooling by softmax weights become chains.",
            reads=["torch.fx.Node: _erased"],
        ),
    ]
}
