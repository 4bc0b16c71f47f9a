"""The graph pass that removes padding which a program makes only to drop it again."""

from __future__ import annotations

from inductor_nt._plugin.changes import append
from inductor_nt._plugin.patches import Patch

from ..passes.padding import UnpadPass

FEATURES = {
    "removal of padding": [
        Patch(
            "torch._inductor.fx_passes.joint_graph.pass_patterns",
            append(UnpadPass()),
            "Work on a tensor that is padded and then unpadded or reduced is done on its rows.",
        )
    ]
}
