"""Tell Inductor's Triton heuristics what they cannot see about jagged kernels. None of it changes a result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.dependencies import MemoryDep
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.utils import is_gpu
from torch._inductor.virtualized import V

from inductor_nt import _primitives
from inductor_nt._plugin.patches import Patches

from ..ir.builder import typical
from ..ir.sequences import reads_row_ids


def _sum_rows_in_one_pass(patches: Patches) -> None:
    """A sum along each row, as in ``(x * q).sum(-1)``, would get two rows to a program and wait on launches."""
    op = torch.ops.aten.sum.dim_IntList
    stock_sum = lowering.lowerings[op]

    def lower_sum(values: Any, dims: Any = None, *args: Any, **kwargs: Any) -> Any:
        before = len(V.graph.operations)
        result = stock_sum(values, dims, *args, **kwargs)
        if not dims or [dim % max(len(values.get_size()), 1) for dim in dims] != [len(values.get_size()) - 1]:
            return result
        for buffer in V.graph.operations[before:]:
            loops: Any = getattr(buffer, "data", None)
            if type(loops) is ir.Reduction and is_gpu(loops.device.type) and reads_row_ids(loops):
                buffer.data = dataclasses.replace(loops, reduction_hint=ReductionHint.INNER)
        return result

    patches.set_item(lowering.lowerings, op, lower_sum)


def _ops_in(kernel: Any) -> list[Any]:
    return [origin.target for node in kernel.features.scheduler_nodes() for origin in node.node.get_origins()]


def _is_ours(kernel: Any) -> bool:
    return any(getattr(op, "namespace", None) == "inductor_nt" for op in _ops_in(kernel))


def _mostly_writes(kernel: Any) -> bool:
    if _primitives.to_padded in _ops_in(kernel):
        return True
    reads = (read for node in kernel.features.scheduler_nodes() for read in node.read_writes.reads)
    names = {read.name for read in reads if isinstance(read, MemoryDep)}
    return 8 * sum(typical(V.graph.get_numel(name)) for name in names) <= typical(kernel.features.numel)


def _write_in_larger_blocks(stock: Callable[..., str], kernel: Any, *args: Any, **kwargs: Any) -> str:
    """Padding writes mostly a constant, and a broadcast what is in the cache. In Inductor's usual blocks, too
    few stores follow each launch and each wait for the offsets or row ids."""
    if (
        not kernel.features.is_reduction()
        and _is_ours(kernel)
        and not torch.version.hip  # With warps of 64, the block could pass Inductor's largest.
        and typical(kernel.features.numel) >= 2**24
        and all(node.node.get_dtype().itemsize <= 2 for node in kernel.features.scheduler_nodes())
        and _mostly_writes(kernel)
    ):
        kernel.min_elem_per_thread = max(kernel.min_elem_per_thread, 16)
    return stock(kernel, *args, **kwargs)


def _see_multiples_in_products(stock: Callable[..., str], kernel: Any, *args: Any, **kwargs: Any) -> str:
    """Triton vectorises only if told that sizes are multiples of 16. Inductor tells it so of a symbolic D, but
    not of S * D, and then each element costs its own divisions and its own loads of the offsets."""
    if not _is_ours(kernel):
        return stock(kernel, *args, **kwargs)
    sizes = V.graph.sizevars
    is_known = sizes.statically_known_multiple_of

    def is_multiple(size: Any, of: Any) -> bool:
        size = sizes.remove_precomputed_replacements(sympy.sympify(size))
        if isinstance(size, sympy.Add) and all(is_multiple(term, of) for term in size.args):
            return True
        if isinstance(size, sympy.Mul) and all(factor.is_integer for factor in size.args):
            return any(is_multiple(factor, of) for factor in size.args) or is_known(size, of)
        return is_known(size, of)

    with patch.object(sizes, "statically_known_multiple_of", is_multiple):
        return stock(kernel, *args, **kwargs)


def install(patches: Patches) -> None:
    _sum_rows_in_one_pass(patches)
    patches.wrap_method(TritonKernel, "codegen_kernel", _write_in_larger_blocks)
    patches.wrap_method(TritonKernel, "codegen_kernel", _see_multiples_in_products)
