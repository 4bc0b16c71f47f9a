"""The NJT front end: stock PyTorch calls on ``torch.nested`` jagged tensors, rewritten into our primitives."""

from __future__ import annotations

import importlib

from .._plugin.patches import Patches
from . import dispatch

# Importing one of these registers its overrides.
_FAMILIES = [
    "attention",
    "conversions",
    "copy",
    "creation",
    "indexing",
    "losses",
    "matmul",
    "metadata",
    "normalisations",
    "pointwise",
    "reductions",
    "rowwise",
]

for _family in _FAMILIES:
    importlib.import_module(f".{_family}", __name__)


def install(patches: Patches) -> None:
    dispatch.install(patches)
