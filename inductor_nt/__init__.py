"""Fused kernels for jagged tensors and casting scatters under ``torch.compile``.

Importing this package is the whole set-up.
"""

from . import _activation
from ._activation import disable, enable, is_enabled

__all__ = ["disable", "enable", "is_enabled"]

_activation.start()
