"""The lowering of ``bag_sum``. A GPU hides a gather's latency by itself, so there it is a fold of a gather."""

from __future__ import annotations

import torch
from torch._inductor import lowering

from inductor_nt._kernels.launch import Kernel, Output
from inductor_nt._layout.dtypes import accumulator
from inductor_nt._primitives.bags.op import BAD_INDEX

from ..codegen.launcher import GraphLauncher
from ..ir.builder import Box, cast, in_memory
from ..ir.sequences import GraphSequences
from ..primitives import gathers, reduce


def lower(table: Box, rows: Box, weights: Box | None, offsets: Box) -> Box:
    launch, wide = GraphLauncher(table.get_device()), accumulator(table.get_dtype())
    height, width = table.get_size()
    if launch.language != "cpp":
        holds = lowering.lowerings[torch.ops.aten.lt.Scalar](rows, height)
        rows = gathers.require(rows, holds, None, "RuntimeError", BAD_INDEX)
        terms = cast(gathers.gather_rows(table, rows, False), wide)
        if weights is not None:
            weights.realize()
            terms = lowering.mul(terms, lowering.unsqueeze(cast(weights, wide), 1))
        return reduce.segment_reduce(terms, offsets, None, "sum", wide)
    sequences = GraphSequences(offsets, None, rows.get_size()[0])
    given = {"table": table, "rows": rows, "weights": weights}
    kernel = Kernel(
        "bags/bag_sum",
        sequences,
        {"out": Output([sequences.batch, width], wide)},
        buffers={name: None if x is None else in_memory(x) for name, x in given.items()},
        scalars={"height": height, "width": width},
        context={"summed": wide, "bad_index": BAD_INDEX},
        fuse_consumers=True,
    )
    return launch(kernel)[0]
