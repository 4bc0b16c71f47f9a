"""Operation counts for ``FlopCounterMode``."""

from __future__ import annotations

from .._plugin.changes import set_items
from .._plugin.patches import Patch
from .._primitives.attention import flops

FEATURES = {
    "operation counts": [
        Patch(
            "torch.utils.flop_counter.flop_registry",
            set_items(flops.FLOPS),
            "Our operators would count as free.",
        )
    ]
}
