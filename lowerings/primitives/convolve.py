"""The convolution and its correlation, whose kernels walk one layout and read another."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import lowering

from inductor_nt import _primitives
from inductor_nt._kernels.launch import Decline
from inductor_nt._layout.dtypes import accumulator
from inductor_nt._primitives.convolve.plan import CONVOLVE, Taps

from ..codegen.launcher import GraphLauncher
from ..ir.builder import Box, Size, full, is_empty
from ..ir.operand import GraphOperand
from ..ir.sequences import GraphSequences


def _run(layouts: Any, total: Size, taps: Taps, **tensors: Box) -> Box:
    offsets, lengths, target_offsets, target_lengths = layouts
    source = GraphSequences(offsets, lengths, tensors["values"].get_size()[0])
    if is_empty(source.total):
        raise Decline("there are no values to read")
    target = GraphSequences(target_offsets, target_lengths, total)
    operands = {name: GraphOperand(tensor) for name, tensor in tensors.items()}
    return CONVOLVE(GraphLauncher(target.device), target, source=source.tensors, taps=taps, **operands)


def convolve(values: Box, weight: Box, *rest: Any) -> Box:
    layouts, total, size = rest[:4], rest[4], [rest[4], values.get_size()[1]]
    if is_empty(layouts[0].get_size()[0] - 1, *size):
        return full(values, size, 0)
    weight.realize()  # Or its producer would be spelled out for each tap.
    taps = Taps(int(weight.get_size()[0]) - 1, *rest[5:])
    return _run(layouts, total, taps, values=values, weight=weight)


def correlate(values: Box, grad: Box, *rest: Any) -> Box:
    layouts, taps, (total, width) = rest[:4], Taps(*rest[4:]), grad.get_size()
    if is_empty(layouts[0].get_size()[0] - 1, total, width):
        return full(values, [taps.count + 1, width], 0, accumulator(values.get_dtype()))
    partial_sums = _run(layouts, total, taps, values=values, grad=grad)
    return lowering.lowerings[torch.ops.aten.sum.dim_IntList](partial_sums, [0])


LOWER = {_primitives.segment_convolve: convolve, _primitives.segment_correlate: correlate}
