"""Attention's Triton kernels as nodes of the graph. A call of the operator costs the host several times more.

The operator remains wherever it has a choice to make when it runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.virtualized import V

from inductor_nt._layout.tiles import tiles
from inductor_nt._plugin import decisions
from inductor_nt._plugin.patches import Patches
from inductor_nt._primitives.attention import dropout, primitive, tilings
from inductor_nt._primitives.kernels import HALF_OR_SINGLE

from ..ir.builder import Node, in_memory, is_empty
from ..ir.sequences import Sequences
from ..segment.triton_kernel import triton_kernel


def _applies(query: Node, key: Node, value: Node, offsets: Node, *options: Any) -> bool:
    *_, max_seqlen, _, _, scale, _ = options
    device, dtype, batch = query.get_device(), query.get_dtype(), offsets.get_size()[0] - 1
    fixed = [sympy.sympify(size) for x in (query, key, value) for size in x.get_size()[1:]]
    rows = query.get_size()[0], key.get_size()[0]
    return (
        config.cuda_backend == "triton"
        # Every tiling fits the shared memory of these cards.
        and tilings.nvidia_capability(device) >= (8, 0)
        and dtype in HALF_OR_SINGLE
        and max_seqlen is None  # A hint asks for the flash kernel.
        and (scale is None or math.isfinite(scale))
        and all(size.is_number for size in fixed)
        and max(fixed[1::2]) * dtype.itemsize <= primitive.MOST_HEAD_BYTES
        and not is_empty(batch, *rows, *fixed)
        # Rows and programs are counted in 32 bits.
        and TritonScheduling.can_use_32bit_indexing((sum(rows) + batch + 1024) * fixed[0], [])
    )


def _readable(tensor: Node) -> Node:
    """In memory, and with its own strides if the kernels take them."""
    tensor = ir.ExternKernel.realize_input(tensor)
    if isinstance(tensor.get_layout(), ir.FixedLayout):
        (row, _, column), sizes = tensor.get_stride(), V.graph.sizevars
        if column == 1 and sizes.statically_known_leq(row, primitive.MOST_ROW_STRIDE):
            return tensor
    return in_memory(tensor)


def _empty(like: Node, size: Sequence[Any], dtype: torch.dtype) -> Node:
    return lowering.empty_strided(
        size, ir.FlexibleLayout.contiguous_strides(size), dtype=dtype, device=like.get_device()
    )


class _Call:
    def __init__(self, query: Node, key: Node, value: Node, *options: Any) -> None:
        offsets, lengths, key_offsets, key_lengths, seed, _, _, self.causal, scale, dropout_p = options
        self.inputs = [_readable(x) for x in (query, key, value)]
        self.queries = Sequences(offsets, lengths, query.get_size()[0])
        self.keys = (
            self.queries if key_offsets is None else Sequences(key_offsets, key_lengths, key.get_size()[0])
        )
        self.scale = 1 / math.sqrt(query.get_size()[2]) if scale is None else scale
        self.seed = in_memory(seed) if dropout_p > 0 else None
        self.threshold = dropout.threshold(dropout_p)

    def launch(
        self,
        name: str,
        size: Sequence[Any],
        packed: list[Node | None],
        writes: Sequence[Node] = (),
        grad_out: Sequence[Node] = (),
        after: Sequence[Node] = (),
    ) -> Node:
        """None among the `packed` arguments stands for the result, which has `size`."""
        query, key, value = self.inputs
        (heads, width), value_width = map(int, query.get_size()[1:]), int(value.get_size()[2])
        sides = (self.keys, self.queries) if name == "backward_keys" else (self.queries, self.keys)
        dtype = query.get_dtype()
        tiling = tilings.choose(
            name, max(width, value_width), dtype.itemsize, *(side.mean_length for side in sides)
        )
        constants = {
            "HEADS": heads,
            "GROUP": heads // int(key.get_size()[1]),
            "WIDTH": width,
            "VALUE_WIDTH": value_width,
            "CAUSAL": self.causal,
            "PRECISION": repr(tilings.precision(query.get_device(), dtype)),
            **dict(zip(("TILE", "STEP", "WARPS", "STAGES"), tiling)),
        }
        strided = [*self.inputs, *grad_out]
        return triton_kernel(
            "attention.triton.jinja",
            tiles(sides[0], tiling.TILE) * size[1],
            size,
            dtype,
            self.queries,
            {},
            constants,
            reads=[x for x in (*strided, *packed, *self.keys.tensors, self.seed, *after) if x is not None],
            writes=writes,
            name=name,
            strided=strided,
            packed=packed,
            keys=self.keys,
            scale=repr(float(self.scale)),
            seed=self.seed,
            threshold=self.threshold,
        )


def forward(query: Node, key: Node, value: Node, *options: Any) -> tuple[Node, Node]:
    call, (rows, heads, _) = _Call(query, key, value, *options), query.get_size()
    lse = _empty(query, [heads, rows], torch.float32)
    # An assertion would slow the matrix products down. The kernel for the row ids checks once for all layers.
    checks = [call.queries.row_ids(), call.keys.row_ids()]
    return call.launch("forward", [rows, heads, value.get_size()[2]], [None, lse], [lse], after=checks), lse


def backward(
    grad_out: Node, out: Node, lse: Node, query: Node, key: Node, value: Node, *options: Any
) -> tuple[Node, ...]:
    call, grad = _Call(query, key, value, *options), [_readable(grad_out)]
    out, lse = in_memory(out), in_memory(lse)
    delta, grad_value = (
        _empty(lse, lse.get_size(), torch.float32),
        _empty(value, value.get_size(), value.get_dtype()),
    )
    grad_query = call.launch("backward_queries", query.get_size(), [out, lse, delta, None], [delta], grad)
    grad_key = call.launch(
        "backward_keys", key.get_size(), [lse, delta, None, grad_value], [grad_value], grad
    )
    return grad_query, grad_key, grad_value


def _or_operator(op: Any, lower: Callable[..., Any], first_input: int) -> Callable[..., Any]:
    def lower_or_call(*args: Any) -> Any:
        if not _applies(*args[first_input:]):
            return lowering.fallback_handler(op, add_to_fallback_set=False)(*args)
        decisions.lowered(op, "generated code", V.graph.current_node)
        return lower(*args)

    return lower_or_call


def install(patches: Patches) -> None:
    for op, lower, first_input in (
        (primitive.attention, forward, 0),
        (primitive.attention_backward, backward, 3),
    ):
        patches.set_item(lowering.lowerings, op, _or_operator(op, lower, first_input))
