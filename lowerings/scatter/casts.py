"""Casts that give eager's bits.

Inductor computes half and bfloat16 in float32 and rounds only when it stores, so a cast that is fused into its
consumer does not round. Each back end also has conversions of its own that differ from ATen's.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import fallback_node_due_to_unsupported_type
from torch._inductor.virtualized import V
from torch._inductor.virtualized import ops as scalar
from torch.fx import Graph, Node
from torch.utils._python_dispatch import _disable_current_modes

from inductor_nt._layout.dtypes import FLOAT8
from inductor_nt._primitives.windows.op import write_padded

from ..passes.fx_nodes import VIEW_SCATTERS, aten, first_input, insert, is_view, named_arguments
from . import ops
from .plan import IN_PLACE_FORMS, is_switched_on

_CONVERT = torch.ops.prims.convert_element_type.default
_HALVES = frozenset({torch.float16, torch.bfloat16})
_NARROW_FLOATS = _HALVES | FLOAT8
_WIDE_FLOATS = frozenset({torch.float32, torch.float64})

# Float8 dtype -> the greatest float32 that rounds to a finite value.
_LAST_FINITE = {torch.float8_e4m3fn: 464.0, torch.float8_e5m2: 61439.99609375}


def keep_casts(graph: Graph) -> None:
    """Turn the conversions on the way into each write into ``ops.cast``."""
    for op in IN_PLACE_FORMS:
        for write in graph.find_nodes(op="call_function", target=op):
            given = named_arguments(write)
            source = next((given[name] for name in ("src", "values", "source") if name in given), None)
            if not isinstance(source, Node) or fallback_node_due_to_unsupported_type(write):
                continue
            value, result = source.meta["val"], write.meta["val"]
            if not isinstance(value, torch.Tensor) or _is_plain_whole_copy(write, value.dtype):
                continue
            if not is_switched_on([first_input(write), write]):
                continue
            _keep_conversions(source)
            if value.dtype != result.dtype and (op is aten.copy.default or op in VIEW_SCATTERS):
                write.update_arg(1, insert(write, ops.cast, source, result.dtype))


def _is_plain_whole_copy(write: Node, source: torch.dtype) -> bool:
    """A copy over a whole input whose only rounding is the store's: stock's code is already right."""
    dtype = write.meta["val"].dtype
    return (
        write.target is aten.copy.default
        and all(user.target is aten.copy_.default for user in write.users)
        and (source == dtype or {source, dtype} <= _WIDE_FLOATS | _HALVES)
        and not (source == torch.float64 and dtype in _HALVES and _rounds_doubles_once(dtype))
    )


def _keep_conversions(node: Node) -> None:
    while is_view(node) or node.target in (_CONVERT, ops.cast):
        if node.target is _CONVERT and not node.kwargs and not fallback_node_due_to_unsupported_type(node):
            node.target = ops.cast
        node = first_input(node)


def lower_cast(x: Any, dtype: torch.dtype) -> Any:
    return cast(x, dtype, round_result=not _is_only_stored(V.graph.current_node))


def cast(x: Any, dtype: torch.dtype, round_result: bool) -> Any:
    """`round_result` may be false where the result is only stored, since a store rounds."""
    source, device, load = x.get_dtype(), x.get_device(), x.make_loader()
    round_source = source in _HALVES and source != dtype and not _is_graph_input(x)
    round_result = round_result and dtype in _HALVES and not (source == dtype and _is_graph_input(x))

    def element(index: Any) -> Any:
        value = _round(load(index), source) if round_source else load(index)
        value = _convert(value, source, dtype, device)
        return _round(value, dtype) if round_result else value

    return ir.Pointwise.create(device=device, dtype=dtype, inner_fn=element, ranges=list(x.get_size()))


def _is_graph_input(x: Any) -> bool:
    while isinstance(x, (ir.MutableBox, ir.BaseView)):
        x = x.data
    return isinstance(x, ir.InputBuffer)


def _is_only_stored(node: Node) -> bool:
    passes_on = (aten.copy.default, ops.read_first)
    stores = (*ops.WRITES, aten.copy_.default, aten.index_put_.default, aten.index_put.default, write_padded)
    return all(
        user.target in stores or ((is_view(user) or user.target in passes_on) and _is_only_stored(user))
        for user in node.users
    )


def _round(value: Any, dtype: torch.dtype) -> Any:
    # A bit cast needs the real bits, so no back end can skip the rounding before it.
    return scalar.to_dtype_bitcast(value, dtype, dtype)


def _convert(value: Any, source: torch.dtype, dtype: torch.dtype, device: torch.device) -> Any:
    if source == dtype:
        return value
    if torch.float32 not in (source, dtype) and not _NARROW_FLOATS.isdisjoint((source, dtype)):
        if source == torch.float64 and _rounds_doubles_once(dtype):
            return _convert(_rounded_to_odd(value), torch.float32, dtype, device)
        # ATen converts these through float32, which rounds a double or a long twice.
        value = scalar.to_dtype(value, torch.float32, src_dtype=source)
        if not source.is_floating_point and device.type != "cpu":
            # Triton would merge the two conversions into one. It cannot drop this, which changes -0.0.
            value = scalar.add(value, scalar.constant(0.0, torch.float32))
        return _convert(value, torch.float32, dtype, device)
    if source.is_floating_point and dtype == torch.uint8:
        # Through int64, so that a negative value wraps.
        value, source = scalar.to_dtype(value, torch.int64, src_dtype=source), torch.int64
    converted = scalar.to_dtype(value, dtype, src_dtype=source)
    if dtype in _LAST_FINITE and device.type != "cpu":
        return _with_eager_overflow(value, converted, dtype)
    return converted


@functools.cache
def _rounds_doubles_once(dtype: torch.dtype) -> bool:
    """Whether this version of ATen rounds up a double so near a tie that float32 would round it to the tie."""
    with _disable_current_modes():
        above_tie = 1 + torch.finfo(dtype).eps / 2 + 2.0**-40
        return float(torch.tensor(above_tie, dtype=torch.float64, device="cpu").to(dtype)) > 1


def _rounded_to_odd(double: Any) -> Any:
    """As float32, cut towards zero and with the last bit set if inexact. Rounding that further rounds once."""
    single = scalar.to_dtype(double, torch.float32, src_dtype=torch.float64)
    size, exact_size = (
        scalar.abs(scalar.to_dtype(single, torch.float64, src_dtype=torch.float32)),
        scalar.abs(double),
    )
    bits, one = scalar.to_dtype_bitcast(single, torch.int32, torch.float32), scalar.constant(1, torch.int32)
    bits = scalar.where(scalar.gt(size, exact_size), scalar.bitwise_or(scalar.sub(bits, one), one), bits)
    bits = scalar.where(scalar.lt(size, exact_size), scalar.bitwise_or(bits, one), bits)
    return scalar.to_dtype_bitcast(bits, torch.float32, torch.int32)


def _with_eager_overflow(value: Any, converted: Any, dtype: torch.dtype) -> Any:
    """A GPU's conversion to float8 saturates. ATen's may give infinity or NaN."""
    bits = _overflow_bits(dtype)
    if bits is None:
        return converted
    limit = _LAST_FINITE[dtype]
    result = scalar.to_dtype_bitcast(converted, torch.uint8, dtype)
    for beyond, bound, special in ((scalar.gt, limit, bits), (scalar.lt, -limit, bits | 0x80)):
        is_beyond = beyond(value, scalar.constant(bound, torch.float32))
        result = scalar.where(is_beyond, scalar.constant(special, torch.uint8), result)
    return scalar.to_dtype_bitcast(result, dtype, torch.uint8)


@functools.cache
def _overflow_bits(dtype: torch.dtype) -> int | None:
    """What this version of ATen makes of a value that is too large, or None if it saturates."""
    with _disable_current_modes():
        result = torch.tensor(1e9, dtype=torch.float32, device="cpu").to(dtype)
        return None if result.float().isfinite() else int(result.view(torch.uint8))
