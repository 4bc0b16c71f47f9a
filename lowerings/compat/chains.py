"""The graph pass that joins ops over the same sequences."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import Graph

from inductor_nt._plugin.changes import set_items, wrap
from inductor_nt._plugin.patches import Patch

from ..chains.folds import FOLD_OPS, fuse_folds
from ..chains.lower import lower_chain
from ..chains.pooling import fuse_pooling
from ..chains.recipe import chain
from ._shared import LOWERING_TABLE, read_by


def _stock_then_chains(stock: Callable[..., None], graph: Graph) -> None:
    """This runs once the user's own passes have seen the ops. Pooling goes first, or a chain would take its sum."""
    stock(graph)
    if any(graph.find_nodes(op="call_function", target=op) for op in FOLD_OPS):
        fuse_pooling(graph)
        fuse_folds(graph)


FEATURES = {
    "chains in one pass": [
        Patch(
            LOWERING_TABLE,
            set_items({chain: lower_chain}),
            "A chain of folds and elementwise ops becomes one kernel.",
            reads=read_by("chains/*.py", "ir/*.py", "codegen/**/*.py"),
        ),
        Patch(
            "torch._inductor.fx_passes.post_grad.move_constructors_to_gpu",
            wrap(_stock_then_chains),
            "Folds that share a read, what is computed from them, and pooling by softmax weights become chains.",
            reads=["torch.fx.Node: _erased"],
        ),
    ]
}
