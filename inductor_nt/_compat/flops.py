"""Operation counts for ``FlopCounterMode``."""

from __future__ import annotations

from .._plugin.patches import Patch
from .._primitives.attention import flops

FEATURES = {
    "operation counts": [
        Patch(
            "torch.utils.flop_counter.flop_registry",
            lambda log, owner, name: flops.install(log),
            "Our operators would count as free.",
        )
    ]
}
