"""A graph of `unpad` serves any number of rows, so a choice that only tunes it must add no guard on that number."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch._inductor.virtualized import V

from inductor_nt._plugin.changes import wrap
from inductor_nt._plugin.patches import Patch


def _by_first_sizes(stock: Callable[..., bool], *args: Any) -> bool:
    shapes = V.graph.sizevars.shape_env
    with shapes.suppress_guards() if getattr(shapes, "serves_any_rows", False) else nullcontext():
        return stock(*args)


FEATURES = {
    "one graph for any number of rows": [
        Patch(
            "torch._inductor.scheduler.MixOrderReduction.can_fuse",
            wrap(_by_first_sizes),
            "A norm's gradient in an unpadded model would be compiled again whenever the rows pass one of several limits.",
        )
    ]
}
