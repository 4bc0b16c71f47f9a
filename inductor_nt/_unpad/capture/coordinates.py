"""Ops whose size is the number of true flags in a mask. They are all recorded as ``nonzero`` and indices of integers.

No pass could work with an unknown size. So that number is taken to be `COUNT`, until `analysis/selections.py` has put
every node that has it inside one that does not.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..nodes import aten

# A prime that no real size is a multiple of.
COUNT = 2**31 - 1
_AS_MATRIX = aten.nonzero.default, aten.argwhere.default
_AS_TUPLE = aten.nonzero_numpy.default, aten.where.default
_PUTS = aten.index_put.default, aten.index_put_.default


def depends_on_count(size: Any) -> bool:
    if isinstance(size, torch.SymInt):
        size = size.node.hint
    return isinstance(size, int) and size != 0 and size % COUNT == 0


def record(recorder: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result, or None for any other op."""
    if func in _AS_MATRIX:
        return _matrix(recorder, args[0])
    if func in _AS_TUPLE:
        return _vectors(recorder, args[0])
    is_indexing = func is aten.index.Tensor or (func in _PUTS and any(map(depends_on_count, args[2].shape)))
    if is_indexing and any(map(_is_mask, args[1])):
        indices = [one for x in args[1] for one in (_vectors(recorder, x) if _is_mask(x) else [x])]
        return recorder(func, (args[0], indices, *args[2:]), kwargs)
    return None


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool and index.dim() > 0


def _matrix(recorder: Any, mask: Tensor) -> Tensor:
    result = torch.empty([COUNT, mask.dim()], dtype=torch.int64, device=mask.device)
    recorder.add(aten.nonzero.default, (mask,), result)
    return result


def _vectors(recorder: Any, mask: Tensor) -> list[Tensor]:
    matrix = _matrix(recorder, mask)
    return [recorder(aten.select.int, (matrix, 1, dim), {}) for dim in range(mask.dim())]
