"""The graph pass that fuses the producer of an attention mask."""

from __future__ import annotations

from inductor_nt._plugin.changes import append
from inductor_nt._plugin.patches import Patch

from ..passes.masks import InlineMasks

FEATURES = {
    "fused attention masks": [
        Patch(
            "torch._inductor.fx_passes.joint_graph.pass_patterns",
            append(InlineMasks()),
            "A mask that is computed from positions would be stored, and saved for the backward pass.",
        )
    ]
}
