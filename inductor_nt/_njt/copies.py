"""``copy_`` between NJTs, and the warning for a write to a slice, which is a copy."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._primitives.windows.op import copy_into_windows
from .boundary import base_of
from .dispatch import overrides
from .errors import name_of
from .jagged import Jagged, is_njt
from .rowwise import map_rows

_SLICES = WeakTensorKeyDictionary()


@overrides("copy_")
def copy_(self: Any, other: Any, non_blocking: bool = False) -> Any:
    """Stock pairs the wrong rows if the offsets differ, or loops over the sequences, which does not compile."""
    if not is_njt(self):
        return NotImplemented
    warn_if_slice(torch.Tensor.copy_, self)
    if not is_njt(other):
        return map_rows(Tensor.copy_, self, [self, other], in_place=True)
    if self.device != other.device or (self._offsets is other._offsets and self._lengths is other._lengths):
        return NotImplemented
    destination, source = Jagged.of(self), Jagged.of(other)
    if (destination.batch, destination.ragged_dim, destination.values.shape[1:]) != (
        source.batch,
        source.ragged_dim,
        source.values.shape[1:],
    ):
        return NotImplemented
    # A start of -1 is an error, which is how differing lengths are reported without a sync.
    starts = torch.where(destination.sizes() == source.sizes(), destination.offsets[:-1], -1)
    copy_into_windows(destination.values[None], source.values, source.offsets, source.lengths, starts)
    return self


def mark_as_slice(x: Tensor) -> Tensor:
    _SLICES[x] = True
    return x


def warn_if_slice(func: Any, x: Tensor) -> None:
    if _SLICES and _SLICES.pop(base_of(x), False):
        warnings.warn(
            f"inductor_nt: a slice of the ragged dim is a copy, so {name_of(func)} leaves the tensor that it came from "
            "unchanged. To change that one, assign to it: x[:, a:b] = value. To silence this, clone the slice.",
            stacklevel=6,
        )


def augmented(stock: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    """``x[:, 1:] += 1`` ends in an assignment, but reaches ``__torch_function__`` as ``add_``."""

    def method(x: Tensor, other: Any) -> Tensor:
        if _SLICES:
            _SLICES.pop(base_of(x), None)
        return stock(x, other)

    return method
