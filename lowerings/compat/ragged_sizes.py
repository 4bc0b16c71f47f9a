"""An error for a graph that computes with the size of a ragged dim, as ``x.sum(1) / x.size(1)`` does."""

from __future__ import annotations

import torch
from torch.fx.experimental.symbolic_shapes import is_nested_int

from inductor_nt._plugin.changes import append
from inductor_nt._plugin.patches import Patch


class _Check:
    def apply(self, graph: torch.fx.Graph) -> int:
        sizes = [node for node in graph.find_nodes(op="placeholder") if is_nested_int(node.meta.get("val"))]
        for size in sizes:
            for user in size.users:
                value = user.meta.get("val")
                if user.op == "call_function" and isinstance(value, torch.Tensor):
                    from inductor_nt._njt.ragged_size import not_a_number  # It loads the whole front end.

                    raise not_a_number(user.target.__name__.split(".")[0])
                if is_nested_int(value):
                    sizes.append(user)
        return 0


FEATURES = {
    "errors for a ragged size in a graph": [
        Patch(
            "torch._inductor.fx_passes.joint_graph.pass_patterns",
            append(_Check()),
            "A kernel would be handed the size of a ragged dim, which is no number.",
        )
    ]
}
