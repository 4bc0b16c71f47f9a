"""Generated code for our primitives. Without it they run their eager kernels."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import Graph

from inductor_nt._plugin.changes import set_items, wrap
from inductor_nt._plugin.patches import Patch

from ..passes.copies import group_copies
from ..primitives import DECOMPOSITIONS, LOWERINGS
from ._shared import DECOMPOSITION_TABLE, LOWERING_TABLE, read_by, set_decompositions


def _stock_then_groups(stock: Callable[..., None], graph: Graph) -> None:
    stock(graph)
    group_copies(graph)


FEATURES = {
    "jagged kernels": [
        Patch(
            LOWERING_TABLE,
            set_items(LOWERINGS),
            "Each primitive becomes Inductor IR.",
            reads=read_by("ir/*.py", "primitives/**/*.py", "codegen/**/*.py"),
        ),
        Patch(
            DECOMPOSITION_TABLE,
            set_decompositions(DECOMPOSITIONS),
            "ATen's two jagged conversions become ours, under inference mode too.",
        ),
        Patch(
            "torch._inductor.fx_passes.post_grad.move_constructors_to_gpu",
            wrap(_stock_then_groups),
            "On a GPU, the gradient of chosen sequences starts with a sort of their numbers.",
        ),
    ]
}
