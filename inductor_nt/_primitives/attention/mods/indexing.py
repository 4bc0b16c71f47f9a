"""``table[h, q_idx]`` in a mod. Torch would read an index with no dims on the host, which a trace cannot."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _is_scalar(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() == 0 and item.dtype != torch.bool


def get_item(x: Tensor, index: Any) -> Tensor:
    """``x[index]``, with each scalar tensor as an advanced index."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(_is_scalar(item) for item in items):
        return x[index]
    if not all(_is_scalar(item) for item in items):
        x = x[tuple([slice(None) if _is_scalar(item) else item for item in items])]
    staying = [item for item in items if not isinstance(item, int)]
    indices: list[Tensor | None] = []
    for item in staying:
        count = x.dim() - len(staying) + 1 if item is Ellipsis else 1
        indices += [item if _is_scalar(item) else None] * count
    return torch.ops.aten.index.Tensor(x, indices)


class ScalarIndices(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return get_item(*args) if func is Tensor.__getitem__ else func(*args, **(kwargs or {}))
