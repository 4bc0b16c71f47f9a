"""The NJT front end: stock PyTorch calls on ``torch.nested`` jagged tensors, rewritten into our primitives.

``_compat/njt.py`` installs it.
"""

from __future__ import annotations

import importlib

import torch.nested._internal.ops  # noqa: F401  First, because importing it installs the modules below.

# Importing one of these registers its overrides and rules.
_FAMILIES = [
    "attention",
    "backward",
    "conversions",
    "copies",
    "einsum",
    "feature_dims",
    "indexing",
    "layers",
    "losses",
    "matmul",
    "metadata",
    "normalisations",
    "pointwise",
    "reductions",
    "shapes",
]

for _family in _FAMILIES:
    importlib.import_module(f".{_family}", __name__)
