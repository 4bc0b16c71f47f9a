"""Running totals and positions: our kernels where they beat Inductor's own IR."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch._inductor import lowering
from torch._inductor.virtualized import ops

from inductor_nt import _primitives
from inductor_nt._kernels.launch import Kernel, Output
from inductor_nt._primitives.offsets.plan import totals

from ..codegen.launcher import GraphLauncher
from ..ir.builder import Box, Index, Size, Value, cast, full, is_empty, pointwise, scalar, typical
from ..ir.operand import GraphOperand
from ..ir.sequences import GraphSequences

aten = torch.ops.aten


def running_totals(counts: Box) -> Box:
    (count,), launch = counts.get_size(), GraphLauncher(counts.get_device())
    if is_empty(count):
        return full(counts, [1], 0, torch.int64)
    if launch.language != "metal":
        return totals(launch, GraphOperand(counts), typical(count, unknown=2**30))
    padded = lowering.lowerings[aten.constant_pad_nd.default](cast(counts, torch.int64), [1, 0], 0)
    return lowering.lowerings[aten.cumsum.default](padded, 0)  # Padded first, it is one kernel.


def row_positions(starts: Box, total: Size) -> Box:
    dtype, launch = starts.get_dtype(), GraphLauncher(starts.get_device())
    if is_empty(starts.get_size()[0], total):
        return full(starts, [total], 0)
    if launch.language == "cpp":
        outputs, operands = {"out": Output([total], dtype)}, {"starts": GraphOperand(starts)}
        return launch(Kernel("offsets/positions", None, outputs, operands, scalars={"total": total}))[0]
    offsets = lowering.lowerings[aten.cat.default]([starts, full(starts, [1], total)])
    sequences = GraphSequences(offsets, None, total)
    locate = sequences.locator()

    def body(index: Index) -> Value:
        inside, sequence = locate(index[0])
        return ops.where(inside, ops.sub(scalar(index[0]), sequences.start(sequence)), scalar(0))

    return cast(pointwise(offsets, [total], body, torch.int64), dtype)


LOWER: dict[object, Callable[..., object]] = {
    _primitives.running_totals: running_totals,
    _primitives.row_positions: row_positions,
}
