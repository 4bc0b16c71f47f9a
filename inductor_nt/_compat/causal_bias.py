"""``causal_lower_right`` and ``causal_upper_left`` as the mask of attention on NJTs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._attention import attention
from .._plugin.changes import replace
from .._plugin.patches import Patch


def _jagged_first(stock: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        is_jagged = torch.jagged in (query.layout, key.layout)
        return (attention if is_jagged else stock)(query, key, value, *args, **kwargs)

    return dispatch


FEATURES = {
    "causal biases on NJTs": [
        Patch(
            "torch.nn.attention.bias.CausalBias._dispatch",
            replace(_jagged_first),
            "Dynamo asks the bias first, which would align all sequences by its own two sizes.",
        )
    ]
}
