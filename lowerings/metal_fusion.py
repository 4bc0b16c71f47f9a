"""Keeps kernels that hold one of our ops within Metal's limit on arguments.

Inductor fuses every op that reads the same offsets, which for a batch of many features is too many buffers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch._inductor.codegen.mps import MetalScheduling

from inductor_nt._patches import Patches

# Of Metal's 31, up to three are the kernel's extents and one is for errors. Two are for derived sizes.
_MOST_ARGUMENTS = 25


def _fits(*nodes: Any) -> bool:
    parts = [part.node for node in nodes for part in node.get_nodes()]
    if not any(str(origin.target).startswith("inductor_nt.") for part in parts for origin in part.origins):
        return True
    buffers = {access.name for node in nodes for access in node.read_writes.reads_and_writes()}
    sizes = {symbol for part in parts for symbol in part.get_free_symbol_uses()}
    return len(buffers) + len(sizes) <= _MOST_ARGUMENTS


def _within_limit(can_fuse: Callable[..., bool]) -> Callable[..., bool]:
    return lambda scheduling, first, second: can_fuse(scheduling, first, second) and _fits(first, second)


def install(patches: Patches) -> None:
    for name in ("can_fuse_horizontal", "can_fuse_vertical"):
        limited = _within_limit(getattr(MetalScheduling, name))
        if name in vars(MetalScheduling):
            patches.set_attribute(MetalScheduling, name, limited)
        else:  # Inherited from the base class that Triton shares.
            patches.on_undo(partial(delattr, MetalScheduling, name))
            setattr(MetalScheduling, name, limited)
