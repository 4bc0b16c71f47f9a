"""Fused kernels for jagged tensors and casting scatters under ``torch.compile``.

Importing this package is the whole set-up.
"""

from . import ops
from ._attention import attention
from ._bucket import bucket
from ._explain import explain
from ._nested import from_padded, positions
from ._nn import convert
from ._plugin import activation as _activation
from ._plugin.activation import disable, enable, is_enabled
from ._unpad.api import unpad

__all__ = [
    "attention",
    "bucket",
    "convert",
    "disable",
    "enable",
    "explain",
    "from_padded",
    "is_enabled",
    "ops",
    "positions",
    "unpad",
]

_activation.start()
