"""The few IR constructs that our lowerings are written in. Each gives the same IR on every back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._sympy.functions import Mod

from inductor_nt._layout.dtypes import FLOAT8

Size = Any  # A sympy expression or an int.
Index = Sequence[Size]
Value = Any  # A scalar inside a kernel.
Box = Any  # A tensor in Inductor's IR, which is a `TensorBox`.


def pointwise(
    like: Box, size: Sequence[Size], body: Callable[[Index], Value], dtype: torch.dtype | None = None
) -> Box:
    dtype = dtype or like.get_dtype()
    return ir.Pointwise.create(device=like.get_device(), dtype=dtype, inner_fn=body, ranges=list(size))


def scalar(value: Any, dtype: torch.dtype = torch.int64) -> Value:
    """A constant, or a size that is known when the kernel runs."""
    if isinstance(value, sympy.Expr) and not value.is_number:
        return ops.index_expr(value, dtype)
    if dtype == torch.bool:
        return ops.constant(bool(value), dtype)
    if dtype.is_floating_point and str(value) == "-0.0":  # Triton drops the sign of this constant.
        return ops.to_dtype(
            ops.to_dtype_bitcast(scalar(-(2**31), torch.int32), torch.float32, torch.int32), dtype
        )
    return ops.constant(float(value) if dtype.is_floating_point else int(value), dtype)


def full(like: Box, size: Sequence[Size], value: Any, dtype: torch.dtype | None = None) -> Box:
    dtype = dtype or like.get_dtype()
    return pointwise(like, size, lambda index: scalar(value, dtype), dtype)


def cast(node: Box, dtype: torch.dtype) -> Box:
    return lowering.to_dtype(node, dtype)


def view(node: Box, size: Sequence[Size]) -> Box:
    return lowering.view(node, list(size))


def size_of(fake: torch.Tensor) -> list[Size]:
    return [x.node.expr if isinstance(x, torch.SymInt) else sympy.Integer(x) for x in fake.shape]


def in_memory(node: Box) -> Box:
    """`node` as a contiguous buffer."""
    return ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(node))


def as_index(value: Value, size: Size) -> sympy.Expr:
    """Use a value that is known to lie within `size` as an index."""
    return ops.indirect_indexing(value, size, check=False, wrap_neg=False)


def clamp(value: Value, low: Value, high: Value) -> Value:
    return ops.minimum(ops.maximum(value, low), high)


def load_if(condition: Value, load: Callable[[], Value], other: Any, dtype: torch.dtype) -> Value:
    """``load() if condition else other``. Memory is not touched where the condition is false."""
    if dtype in FLOAT8:  # No back end selects between float8 values.
        wide = load_if(
            condition, lambda: ops.to_dtype(load(), torch.float32, src_dtype=dtype), other, torch.float32
        )
        return ops.to_dtype(wide, dtype, src_dtype=torch.float32)
    if dtype == torch.bool and V.graph.device_type == "cpu":
        # Inductor's vectors of bool are ten times slower than its scalar loops, and int16 has no vectors.
        narrow = load_if(
            condition, lambda: ops.to_dtype(load(), torch.int16, src_dtype=dtype), int(other), torch.int16
        )
        return ops.to_dtype(narrow, dtype, src_dtype=torch.int16)
    if not isinstance(other, sympy.Expr) and other == 0 and str(other)[0] != "-":
        return ops.masked(
            condition, load, False if dtype == torch.bool else 0.0 if dtype.is_floating_point else 0
        )
    # A masked load's own fill passes through a float on some back ends, which is not exact.
    return ops.where(condition, load_if(condition, load, 0, dtype), scalar(other, dtype))


def specialise_alignment(tensor: Box) -> None:
    """Guard on symbolic feature dims being multiples of 16, where they are. Only then does Triton vectorise."""
    # A guard added for the backward pass is never checked, and an exported program takes no new ones.
    if tensor.get_device().type not in ("cuda", "xpu") or V.graph.is_backward or V.graph.aot_mode:
        return
    size = tensor.get_size()[-1] if len(tensor.get_size()) > 1 else 1
    if isinstance(size, sympy.Symbol) and not has_free_unbacked_symbols(size) and typical(size) % 16 == 0:
        for remainder in (Mod(size, 16), size % 16):  # Releases differ in which of the two they ask about.
            V.graph.sizevars.guard_or_false(sympy.Eq(remainder, 0))


def is_empty(*sizes: Size) -> bool:
    """Whether a tensor of these sizes is known to have no elements."""
    return any(V.graph.sizevars.statically_known_equals(size, 0) for size in sizes)


def typical(size: Size, unknown: int = 4096) -> int:
    """What a size was when the graph was traced. For choosing block sizes, never for correctness."""
    size = sympy.sympify(size)
    known = V.graph.sizevars.shape_env.backed_var_to_val
    size = V.graph.sizevars.remove_precomputed_replacements(size)
    return int(
        size.xreplace({symbol: known.get(symbol, sympy.Integer(unknown)) for symbol in size.free_symbols})
    )
