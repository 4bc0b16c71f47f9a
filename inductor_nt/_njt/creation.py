"""An NJT with no sequences, which stock builds from values and offsets but not from a list."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nested._internal import nested_tensor as stock

from .._plugin.patches import Patches
from .dispatch import on_install


@on_install
def _from_an_empty_list(patches: Patches) -> None:
    stock_from_list = stock.jagged_from_list

    def jagged_from_list(
        tensors: list[Tensor], offsets: Tensor | None, dtype: Any = None, device: Any = None
    ) -> tuple[Tensor, Tensor]:
        if len(tensors) > 0 or offsets is not None:
            return stock_from_list(tensors, offsets, dtype, device)
        values = torch.empty(0, dtype=dtype, device=device)
        offsets = values.new_zeros(1, dtype=torch.int64)
        return stock.nested_view_from_values_offsets(values, offsets, min_seqlen=0, max_seqlen=0), offsets

    patches.set_attribute(stock, "jagged_from_list", jagged_from_list)
