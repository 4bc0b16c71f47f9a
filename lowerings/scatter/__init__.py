"""Writes into part of a tensor: cast inside the store, touch only what is written.

Functionalization turns ``x[a] = s`` into a new copy of ``x`` that is copied back at the end of the graph. The
passes here undo that, just before Inductor's own re-inplacing, which sees whatever they decline.

=============  ==========================================================================
``ops``        the in-place operators that the passes emit
``regions``    which elements a view covers
``aliases``    which nodes share a tensor's memory, and which read it
``plan``       finds the writes in a chain of functional scatters
``in_place``   the pass: emits them, and merges stores that can share a kernel
``ordering``   keeps each read on the right side of each write
``outputs``    keeps a returned copy from becoming a view of the input
``refresh``    brings the graph's fake tensors up to date
``stock``      keeps Inductor's re-inplacing safe on the writes that are left to it
``repairs``    mends Inductor's fusion and tiling where they corrupt a write
``casts``      casts with eager's bits
``stores``     lowering: plain stores
``indexed``    lowering: ``index_put_`` and the ``scatter_`` family
``masked``     lowering: ``masked_scatter``
``jagged``     lowering: sequences into their windows of a padded tensor, and back
``checks``     run-time errors that do not end the process
=============  ==========================================================================
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._inductor import compile_fx, decomposition
from torch._inductor.fx_passes import post_grad
from torch._inductor.lowering import lowerings

from inductor_nt._plugin.patches import Patches
from inductor_nt._primitives.windows.op import read_padded, write_padded

from ..ir.registry import install_lowerings
from . import casts, indexed, jagged, masked, ops, repairs, stock, stores
from .in_place import write_in_place
from .outputs import keeping_outputs_apart
from .refresh import refresher

_LOWERINGS = {
    ops.cast: casts.lower_cast,
    ops.read_first: stores.lower_read_first,
    ops.store_: stores.lower_store_,
    ops.index_put_: indexed.lower_index_put_,
    ops.scatter_: indexed.lower_scatter_,
    ops.masked_scatter_: masked.lower_masked_scatter_,
    ops.write_padded_: jagged.lower_write_padded_,
    torch.ops.aten.masked_scatter.default: masked.lower_masked_scatter,
}


def install(patches: Patches) -> None:
    for op, lowering in _LOWERINGS.items():
        patches.set_item(lowerings, op, lowering)
    install_lowerings(patches, {write_padded: jagged.write_padded, read_padded: jagged.read_padded})

    patches.on_undo(decomposition.fast_random_decomps.cache_clear)
    patches.remove_item(decomposition.decompositions, torch.ops.aten.masked_scatter.default)
    decomposition.fast_random_decomps.cache_clear()

    stock_reinplace = post_grad.reinplace_inplaceable_ops

    @functools.wraps(stock_reinplace)
    def ours_then_stock(updater: Any, graph: torch.fx.Graph, **options: Any) -> None:
        write_in_place(graph, refresh=refresher(updater, graph))
        stock_reinplace(updater, graph, **options)

    patches.set_attribute(post_grad, "reinplace_inplaceable_ops", ours_then_stock)
    stock.install(patches)
    repairs.install(patches)
    for owner, name in ((compile_fx, "joint_graph_passes"), (post_grad, "remove_noop_ops")):
        patches.set_attribute(owner, name, keeping_outputs_apart(getattr(owner, name)))
