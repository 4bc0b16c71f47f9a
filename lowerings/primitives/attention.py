"""Attention's kernels as nodes of the graph. A call of the operator costs the host several times more."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from inductor_nt._kernels.launch import Decline
from inductor_nt._primitives.attention import choice, op, plan
from inductor_nt._primitives.attention.call import Backward, Call, split
from inductor_nt._primitives.attention.hopper import choice as hopper
from inductor_nt._primitives.attention.problem import Problem

from ..codegen.launcher import GraphLauncher
from ..ir.builder import Box, in_memory, is_empty, typical
from ..ir.sequences import GraphSequences


def _stored(tensor: Box) -> Box:
    """In memory, with strides that no longer change."""
    tensor = ir.ExternKernel.realize_input(tensor)
    return tensor if isinstance(tensor.get_layout(), ir.FixedLayout) else in_memory(tensor)


def _readable(tensor: Box) -> Box:
    """With static heads and width, and its own strides if the last is 1."""
    sizes = V.graph.sizevars
    rows, *fixed = (sizes.simplify(size) for size in tensor.get_size())
    if not all(size.is_number for size in fixed):
        # A guard added for the backward pass is never checked, and an exported program takes no new ones.
        if V.graph.is_backward or V.graph.aot_mode or has_free_unbacked_symbols(fixed):
            raise Decline("the number or the width of its heads is not static")
        fixed = sizes.guard_int_seq(fixed)
    tensor = _stored(tensor)
    tensor = tensor if tensor.get_stride()[2] == 1 else in_memory(tensor)
    storage, layout = ir.as_storage_and_layout(tensor)
    strides = [sizes.simplify(stride) for stride in layout.stride]
    static = ir.FixedLayout(
        layout.device, layout.dtype, [rows, *map(sympy.Integer, fixed)], strides, layout.offset
    )
    return ir.ReinterpretView(data=storage, layout=static)


def _prepare(call: Call, copies: Sequence[int] = ()) -> tuple[GraphLauncher, Problem]:
    tensors: list[Box] = [*call[:3], *call.captured]
    launch = GraphLauncher(tensors[0].get_device())
    if is_empty(call.offsets.shape[0] - 1, *(size for x in tensors for size in x.get_size())):
        raise Decline("a tensor is empty")
    call = Call._make([*map(_readable, call[:3]), *call[3:]])
    choice.require_in_graph(launch.language, call)
    captured = [_stored(x) for x in call.captured]
    sizes = [V.graph.sizevars.simplify(sympy.sympify(size)) for size in call.sizes]
    call = call._replace(captured=captured, sizes=sizes, seed=call.seed and in_memory(call.seed))
    queries = keys = GraphSequences(call.offsets, call.lengths, call.query.shape[0])
    if call.key_offsets is not None:
        keys = GraphSequences(call.key_offsets, call.key_lengths, call.key.shape[0])
    problem = Problem(call, queries, keys, [x.get_stride() for x in captured])
    choice.require_kernels(launch.language, problem, copies)
    # Inductor cannot generate these kernels, and code from its C++ wrapper cannot call back into Python.
    if not V.graph.cpp_wrapper and hopper.suits(problem, typical(queries.total)):
        raise Decline("the operator has faster kernels for so large a call on this GPU")
    return launch, problem


def _forward(*arguments: Any) -> list[Box]:
    launch, problem = _prepare(Call(*arguments))
    sides: dict[str, Any] = {"query_ids": problem.queries, "key_ids": problem.keys}
    # The kernel for the row ids checks the offsets once for all layers. The C++ kernel checks them itself.
    after = {} if launch.language == "cpp" else {name: side.row_ids() for name, side in sides.items()}
    return plan.forward(launch, problem, after)


def _backward(*arguments: Any) -> list[Box]:
    call, given = split(arguments)
    launch, problem = _prepare(call, given.copies)
    grad_lse = given.grad_lse and in_memory(given.grad_lse)
    given = Backward(
        _readable(given.grad_out), grad_lse, _readable(given.out), in_memory(given.lse), given.copies
    )
    partials = {
        number: lowering.full([count, *x.shape], 0, dtype=problem.wide, device=x.get_device())
        for number, (x, count) in enumerate(zip(call.captured, given.copies))
        if count
    }
    for zeros in partials.values():
        zeros.realize()
        zeros.freeze_layout_with_exact_strides(ir.FlexibleLayout.contiguous_strides(zeros.shape))
    return plan.backward(launch, problem, given, partials)


LOWER = {op.attention: _forward, op.attention_backward: _backward}
