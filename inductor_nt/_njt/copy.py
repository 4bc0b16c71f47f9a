"""``copy_`` between NJTs whose sequences lie in different places.

Stock copies the whole values buffer when the ragged sizes are the same object, which is wrong if the offsets
differ, and otherwise loops over the sequences on the host, which does not compile.
"""

from __future__ import annotations

from typing import Any

import torch

from .._primitives.windows.op import copy_into_windows
from .dispatch import overrides
from .jagged import Jagged, is_njt


@overrides("copy_")
def copy_(self: Any, other: Any, non_blocking: bool = False) -> Any:
    if not is_njt(self) or not is_njt(other) or self.device != other.device:
        return NotImplemented
    if self._offsets is other._offsets and self._lengths is other._lengths:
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
