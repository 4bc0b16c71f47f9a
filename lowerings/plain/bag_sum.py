"""The lowering of ``bag_sum``. A GPU hides a gather's latency by itself, so there it is a fold of a gather."""

from __future__ import annotations

import sympy
import torch
from torch._inductor import lowering
from torch._inductor.virtualized import ops

from inductor_nt._kernels.launch import Kernel, Output
from inductor_nt._layout.dtypes import accumulator
from inductor_nt._primitives.bags.op import BAD_INDEX

from ..codegen.launcher import GraphLauncher
from ..ir.builder import Box, Index, Size, Value, cast, in_memory, pointwise, scalar
from ..ir.sequences import GraphSequences
from ..primitives import gathers, reduce


def _is_allowed(rows: Box, height: Size, sequences: GraphSequences, strict: bool) -> Box:
    load = cast(rows, torch.int64).make_loader()

    def body(index: Index) -> Value:
        holds = ops.lt(load(index), scalar(height))
        if not strict:
            return holds
        place = scalar(index[0])
        ends = sequences.start(sympy.S.Zero), sequences.start(sequences.batch)
        is_outside = ops.logical_or(ops.lt(place, ends[0]), ops.ge(place, ends[1]))
        return ops.logical_or(is_outside, ops.logical_and(holds, ops.ge(load(index), scalar(0))))

    return pointwise(rows, rows.get_size(), body, torch.bool)


def lower(table: Box, rows: Box, weights: Box | None, offsets: Box, strict: bool) -> Box:
    launch, wide = GraphLauncher(table.get_device()), accumulator(table.get_dtype())
    height, width = table.get_size()
    sequences = GraphSequences(offsets, None, rows.get_size()[0])
    if launch.language != "cpp":
        rows = gathers.require(
            rows, _is_allowed(rows, height, sequences, strict), None, "RuntimeError", BAD_INDEX
        )
        terms = cast(gathers.gather_rows(table, rows, False), wide)
        if weights is not None:
            weights.realize()
            terms = lowering.mul(terms, lowering.unsqueeze(cast(weights, wide), 1))
        return reduce.segment_reduce(terms, offsets, None, "sum", wide)
    given = {"table": table, "rows": rows, "weights": weights}
    kernel = Kernel(
        "bags/bag_sum",
        sequences,
        {"out": Output([sequences.batch, width], wide)},
        buffers={name: None if x is None else in_memory(x) for name, x in given.items()},
        scalars={"height": height, "width": width},
        context={"summed": wide, "bad_index": BAD_INDEX, "strict": strict},
        fuse_consumers=True,
    )
    return launch(kernel)[0]
