"""Gradient formulas make constants with the options of an NJT, and Inductor refuses their jagged layout."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import lowering

from inductor_nt._plugin.patches import Patches


def install(patches: Patches) -> None:
    op = torch.ops.aten.scalar_tensor.default
    stock = lowering.lowerings[op]

    def scalar_tensor(*args: Any, layout: torch.layout | None = None, **kwargs: Any) -> Any:
        return stock(*args, layout=None if layout == torch.jagged else layout, **kwargs)

    patches.set_item(lowering.lowerings, op, scalar_tensor)
