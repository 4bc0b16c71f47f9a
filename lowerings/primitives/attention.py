"""Attention's Triton kernels as nodes of the graph. A call of the operator costs the host several times more.

The operator remains wherever it has a choice to make when it runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.virtualized import V

from inductor_nt._kernels.launch import Decline, Kernel, Output
from inductor_nt._layout.dtypes import HALF_OR_SINGLE
from inductor_nt._layout.tiles import tiles
from inductor_nt._primitives.attention import dropout, primitive, tilings

from ..codegen.triton import add_node
from ..ir.builder import Node, in_memory, is_empty
from ..ir.sequences import GraphSequences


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


class _Call:
    def __init__(self, query: Node, key: Node, value: Node, *options: Any) -> None:
        offsets, lengths, key_offsets, key_lengths, seed, _, _, self.causal, scale, dropout_p = options
        self.inputs = [_readable(x) for x in (query, key, value)]
        self.queries = GraphSequences(offsets, lengths, query.get_size()[0])
        self.keys = (
            self.queries
            if key_offsets is None
            else GraphSequences(key_offsets, key_lengths, key.get_size()[0])
        )
        self.scale = 1 / math.sqrt(query.get_size()[2]) if scale is None else scale
        self.seed = in_memory(seed) if dropout_p > 0 else None
        self.threshold = dropout.threshold(dropout_p)

    def launch(
        self, name: str, outputs: dict[str, Output], packed: tuple[str, ...], **buffers: Node
    ) -> list[Node]:
        """`packed` names the outputs and buffers that the kernel takes without strides."""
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
        strided = ("query", "key", "value", *(["grad_out"] if "grad_out" in buffers else []))
        buffers |= dict(
            zip(strided, self.inputs),
            key_offsets=self.keys.offsets,
            key_lengths=self.keys.lengths,
            seed=self.seed,
        )
        context = {
            "name": name,
            "strided": strided,
            "packed": packed,
            "given": buffers,
            "scale": repr(float(self.scale)),
        }
        kernel = Kernel(
            "attention/attention",
            self.queries,
            outputs,
            items=tiles(sides[0], tiling.TILE),
            blocks=next(iter(outputs.values())).size[1],
            constants=constants,
            context=context,
            buffers=buffers,
            scalars={"key_rows": self.keys.total, "threshold": self.threshold},
        )
        return add_node(kernel)


def _like(tensor: Node) -> Output:
    return Output(tensor.get_size(), tensor.get_dtype())


def forward(query: Node, key: Node, value: Node, *options: Any) -> list[Node]:
    call, (rows, heads, _) = _Call(query, key, value, *options), query.get_size()
    outputs = {
        "out": Output([rows, heads, value.get_size()[2]], query.get_dtype()),
        "lse": Output([heads, rows], torch.float32),
    }
    # An assertion would slow the matrix products down. The kernel for the row ids checks once for all layers.
    checks = {"query_ids": call.queries.row_ids(), "key_ids": call.keys.row_ids()}
    return call.launch("forward", outputs, ("out", "lse"), **checks)


def backward(
    grad_out: Node, out: Node, lse: Node, query: Node, key: Node, value: Node, *options: Any
) -> tuple[Node, ...]:
    call, given = _Call(query, key, value, *options), {"grad_out": _readable(grad_out), "lse": in_memory(lse)}
    outputs = {"grad_query": _like(query), "delta": _like(lse)}
    packed = "out", "lse", "delta", "grad_query"
    grad_query, delta = call.launch("backward_queries", outputs, packed, out=in_memory(out), **given)
    outputs = {"grad_key": _like(key), "grad_value": _like(value)}
    return grad_query, *call.launch(
        "backward_keys", outputs, ("lse", "delta", *outputs), delta=delta, **given
    )


def _or_decline(lower: Callable[..., Any], first_input: int, *args: Any) -> Any:
    if not _applies(*args[first_input:]):
        raise Decline("the operator chooses its kernel when it runs")
    return lower(*args)


LOWER = {
    primitive.attention: partial(_or_decline, forward, 0),
    primitive.attention_backward: partial(_or_decline, backward, 3),
}
