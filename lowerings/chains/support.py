"""Where a chain's kernels can run. A chain has no fallback, so this is asked before the graph is changed."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import config
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_nt._kernels.launch import Decline, Language
from inductor_nt._layout.dtypes import has_dtype

from ..codegen.launcher import GraphLauncher
from ..ir import registry
from .elementwise import Node, is_plain, same, value


def language_for(fold: Node) -> Language | None:
    """Of the kernels for a fold, whose first arguments are the values and the offsets."""
    values, offsets = value(fold.args[0]), value(fold.args[1])
    if not is_plain(fold.args[0]) or same(values.numel(), 0) or same(offsets.shape[0], 1):
        return None
    if not has_dtype(values.device, values.dtype):
        return None
    try:
        language = GraphLauncher(values.device).language
    except Decline:
        return None
    if language == "metal" and (config.cpp_wrapper or guard_or_false(values.numel() >= registry.METAL_LIMIT)):
        return None
    return language


def mean_length(fold: Node) -> int:
    """When the graph was traced."""
    return _hint(value(fold.args[0]).shape[0], 4096) // max(_hint(value(fold.args[1]).shape[0], 64) - 1, 1)


def _hint(size: Any, unknown: int) -> int:
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return unknown if hint is None else int(hint)
