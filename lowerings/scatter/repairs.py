"""Repairs to Inductor's fusion and tiling, for two faults that silently corrupt a write. Torch 2.16 has neither."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.cpp import TilingSelect
from torch._inductor.dependencies import MemoryDep, extract_read_writes
from torch._inductor.scheduler import Scheduler

from inductor_nt._plugin.patches import Patches


def install(patches: Patches) -> None:
    patches.wrap_method(Scheduler, "fusable_weak_dep", _may_read_inside_write)
    patches.wrap_method(TilingSelect, "_select_tiling_indices", _dims_to_tile)


def _may_read_inside_write(
    stock: Callable[..., bool], scheduler: Any, order: Any, reader: Any, writer: Any
) -> bool:
    """A kernel that overwrites a buffer may read only the element that it replaces.

    Each write renames the buffer, and stock looks for reads under the first name alone.
    """
    if not stock(scheduler, order, reader, writer):
        return False
    first_name = scheduler.mutation_real_name
    write = next(access for access in writer.read_writes.writes if access.name == order.mutating_buf)
    return all(
        isinstance(read, MemoryDep) and (read.index, read.size) == (write.index, write.size)
        for read in reader.read_writes.reads
        if first_name.get(read.name) == first_name[write.name]
    )


def _dims_to_tile(
    stock: Callable[..., list[int]], select: Any, bodies: Any, sizes: Any, factor: int
) -> list[int]:
    """In a C++ tile of two dims, an atomic add counts its row twice, and can land outside the buffer."""
    dims = stock(select, bodies, sizes, factor)
    writes = (write for body, size in zip(bodies, sizes) for write in extract_read_writes(body, *size).writes)
    if len(dims) > 1 and any(isinstance(write, MemoryDep) and write.mode == "atomic_add" for write in writes):
        return dims[-1:]
    return dims
