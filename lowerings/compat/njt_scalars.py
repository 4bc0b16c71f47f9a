"""Gradient formulas make constants with the options of an NJT, and Inductor refuses their jagged layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from inductor_nt._plugin.changes import wrap_items
from inductor_nt._plugin.patches import Patch

from ._shared import LOWERING_TABLE


def _strided(stock: Callable[..., Any], *args: Any, layout: torch.layout | None = None, **kwargs: Any) -> Any:
    return stock(*args, layout=None if layout == torch.jagged else layout, **kwargs)


FEATURES = {
    "constants in NJT gradients": [
        Patch(
            LOWERING_TABLE,
            wrap_items({torch.ops.aten.scalar_tensor.default: _strided}),
            "Inductor refuses a `scalar_tensor` with the jagged layout.",
        )
    ]
}
