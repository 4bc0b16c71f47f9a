"""The NJT front end: stock PyTorch calls on ``torch.nested`` jagged tensors, rewritten into our primitives.

``_compat/njt.py`` installs it.
"""

from __future__ import annotations

import importlib

import torch.nested._internal.ops  # noqa: F401  First, because importing it installs the modules below.

# Importing one of these registers its overrides and rules.
_FAMILIES = [
    "assignment",
    "attention",
    "backward",
    "batches",
    "channel_norms",
    "contraction",
    "conversions",
    "copies",
    "einsum",
    "feature_dims",
    "indexing",
    "layers",
    "losses",
    "matmul",
    "merging",
    "metadata",
    "normalisations",
    "order",
    "pointwise",
    "recurrent",
    "reductions",
    "selection",
    "shapes",
    "shifts",
    "summaries",
    "windows",
    "last_resort",  # Last, because overrides are asked in this order.
]

for _family in _FAMILIES:
    importlib.import_module(f".{_family}", __name__)
