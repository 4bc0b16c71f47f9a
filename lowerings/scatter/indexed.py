"""Lower ``index_put_`` and the ``scatter_`` family into a region, with stock's kernels."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.utils import parallel_num_threads
from torch._inductor.virtualized import V, ops
from torch.fx import Node

from inductor_nt._kernels.launch import Kernel

from ..codegen import cpp
from ..ir.builder import scalar, typical, view
from ..ir.cache import per_graph
from ..ir.operand import GraphOperand
from .checks import after
from .plan import ATOMIC_COST
from .stores import Destination, store_into

aten = torch.ops.aten

_MASKS = (torch.bool, torch.uint8)
_NO_GPU_ATOMICS = (torch.int8, torch.uint8, torch.int16)


def lower_index_put_(
    base: Any, region: Any, indices: list[Any], values: Any, accumulate: bool, wrap: bool
) -> Any:
    destination = Destination(base)
    (region,) = destination.regions
    values = destination.stored(values)
    indices = [index if index is None else destination.operand(index) for index in indices]
    has_mask = any(index is not None and index.get_dtype() in _MASKS for index in indices)
    if has_mask and len(indices) == 1 and values.get_numel() == 1:
        with destination.writing():
            _fill_where(region, indices[0], values, accumulate)
        return destination.base

    checks = []
    if not has_mask:
        sizes, nodes = region.get_size() or [sympy.S.One], V.graph.current_node.args[2]
        for dim, index in enumerate(indices):
            if index is not None:
                checks += _check_first(nodes[dim], index, region, sizes[dim], wrap)
                if not wrap and not checks:
                    indices[dim] = _without_wrapping(index, sizes[dim])
    with after(checks), destination.writing():
        if accumulate and _lacks_atomics(region):
            lowering.index_put_fallback(region, indices, values, accumulate)
        else:
            lowering.index_put_impl_(region, indices, values, accumulate, check=not checks)
    return destination.base


def lower_scatter_(
    base: Any, region: Any, dim: int, index: Any, source: Any, reduce: str | None, include_self: bool
) -> Any:
    destination = Destination(base)
    (region,) = destination.regions
    index, source = destination.operand(index), destination.stored(source)
    if index.get_numel() == 0:
        return destination.base
    if not source.get_size():
        source = lowering.expand(source, index.get_size())
    size = (region.get_size() or [sympy.S.One])[dim]
    checks = _check_first(V.graph.current_node.args[3], index, region, size, wrap=False)

    # With several threads stock leaves sums to ATen, which needs the cast source in memory.
    is_small = typical(index.get_numel()) * ATOMIC_COST <= typical(destination.base.get_numel())
    use_aten = config.cpp.fallback_scatter_reduce_sum and not is_small
    with after(checks), destination.writing(), config.patch({"cpp.fallback_scatter_reduce_sum": use_aten}):
        if reduce is None and torch.are_deterministic_algorithms_enabled():
            ir.ScatterFallback(aten.scatter_.src, region, dim, index, source)
        elif reduce is not None and _lacks_atomics(region):
            op = aten.scatter_reduce_.two
            ir.ScatterFallback(op, region, dim, index, source, reduce=reduce, include_self=include_self)
        else:
            lowering.scatter_reduce_(region, dim, index, source, reduce, include_self=include_self)
    return destination.base


def _lacks_atomics(region: Any) -> bool:
    return region.get_device().type != "cpu" and region.get_dtype() in _NO_GPU_ATOMICS


def _fill_where(region: Any, mask: Any, value: Any, accumulate: bool) -> None:
    mask = lowering.to_dtype(lowering.to_device(mask, region.get_device()), torch.bool)
    while len(mask.get_size()) < len(region.get_size()):
        mask = lowering.unsqueeze(mask, -1)
    value = lowering.view(value, [])
    store_into(region, lowering.where(mask, lowering.add(region, value) if accumulate else value, region))


def _check_first(node: Node, index: Any, region: Any, size: sympy.Expr, wrap: bool) -> list[str]:
    """Check `index` before the write, where an assertion inside the kernel could end the process."""
    if (
        region.get_device().type != "cpu"
        or config.cpu_backend != "cpp"
        or not config.assert_indirect_indexing
    ):
        return []
    if (parallel_num_threads() == 1 and not config.cpp.dynamic_threads) or index.get_numel() == 0:
        return []
    done = per_graph("checked indices")  # The layers of a cache share one check.
    if (node, size, wrap) not in done:
        lowest = -size if wrap else sympy.S.Zero
        index = _unexpanded(node, index)
        operands = {"index": GraphOperand(view(index, [index.get_numel()]))}
        kernel = Kernel(
            "check_indices", None, {}, operands, scalars={"lowest": lowest, "limit": size}, raises=IndexError
        )
        done[node, size, wrap] = [cpp.add_node(kernel)[0].get_name()]
    return done[node, size, wrap]


def _unexpanded(node: Node, index: Any) -> Any:
    for dim, stride in enumerate(node.meta["val"].stride()):
        if isinstance(stride, int) and stride == 0:
            index = lowering.slice_(index, dim, 0, 1)
    return index


def _without_wrapping(index: Any, size: sympy.Expr) -> Any:
    """Send negative indices past the end, where the kernel's assertion catches them."""

    def moved(position: Any) -> Any:
        position = ops.to_dtype(position, torch.int64)
        return ops.where(ops.lt(position, scalar(0)), scalar(size), position)

    return lowering.make_pointwise(moved, override_return_dtype=torch.int64)(index)
