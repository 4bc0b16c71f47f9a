"""Sizes that are read from the device.

In a training graph, two moves by equal lengths read the same total, and each read binds a symbol of its own. The partitioner merges the
reads, but leaves the second symbol in the shapes of what it saves.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from inductor_nt._plugin.changes import wrap
from inductor_nt._plugin.patches import Patch

from ._shared import has_our_op

_READ = torch.ops.aten._local_scalar_dense.default


def _with_merged_symbols(stock: Callable[..., Graph], graph: Graph, *args: Any, **kwargs: Any) -> Graph:
    reads = graph.find_nodes(op="call_function", target=_READ)
    if len(reads) < 2 or not has_our_op(graph):
        return stock(graph, *args, **kwargs)
    # The pass returns a copy of the graph. An extra last output says what each read has become.
    output = graph.output_node()
    results: Any = output.args
    output.args = (*results, reads)
    merged = stock(graph, *args, **kwargs)
    *kept, survivors = merged.output_node().args
    output.args, merged.output_node().args = results, tuple(kept)
    for read, survivor in zip(reads, survivors):  # type: ignore[arg-type]
        _rename(read, survivor)
    return merged


def _rename(old: Node, new: Any) -> None:
    before, after = old.meta["val"], new.meta["val"]
    symbols = [x.node.expr for x in (before, after) if isinstance(x, torch.SymInt)]
    if len({x for x in symbols if x.is_Symbol and free_unbacked_symbols(x)}) == 2:
        before.node.shape_env._rename_unbacked_to(*symbols)


def _with_no_rows(stock: Callable[..., None], grid: Any, *args: Any, **kwargs: Any) -> None:
    stock(grid, *args, **kwargs)
    grid.y_grid = grid.ceildiv("y_grid_raw_", "(y_grid_div_ + (y_grid_div_ == 0))")


FEATURES = {
    "a size that turns out to be zero": [
        Patch(
            "torch._inductor.runtime.triton_heuristics.Grid2DWithYZOverflow.generate",
            wrap(_with_no_rows),
            "The launch of a tiled kernel divides by zero, as for an expert that gets no token.",
            until="2.13",
            dense=True,
        )
    ],
    "equal sizes that depend on the data": [
        Patch(
            "torch._functorch.partitioners.fx_graph_cse",
            wrap(_with_merged_symbols),
            "Merging two reads of a size leaves the backward graph with a symbol that nothing binds.",
            reads=["torch.fx.experimental.symbolic_shapes.ShapeEnv: _rename_unbacked_to"],
        )
    ],
}
