"""The gradients of a variance and of an extreme in one pass over the rows, for eager mode, where nothing fuses."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._kernels.choice import launcher_for
from ..._kernels.launch import Kernel, Launcher, Output
from ..._kernels.spelling import triton_type
from ..._layout.dtypes import accumulator
from ..._layout.sequences import Sequences
from ..._layout.tiles import block, ceil_div
from ..library import is_traced
from ..row_ids.plan import eager_row_ids


def is_watched(*tensors: Tensor) -> bool:
    """Whether a tracer, a function transform or a second derivative has to see a gradient's formula."""
    return (
        torch.is_grad_enabled()
        or torch._C._are_functorch_transforms_active()
        or any(is_traced(x) or torch._C._functorch.is_legacy_batchedtensor(x) for x in tensors)
    )


def launcher_unless_watched(sequences: Sequences, *tensors: Tensor) -> Launcher | None:
    return None if is_watched(*tensors) else launcher_for(sequences, *tensors)


def against(
    launch: Launcher, sequences: Sequences, values: Tensor, centre: Tensor, scale: Tensor, compares: bool
) -> Tensor:
    """``scale * (values - centre)`` in each sequence, or if it `compares` ``scale * (values == centre)``.

    The result is like `values`, and zero in unused rows.
    """
    given = {"values": values, "centre": centre, "scale": scale}
    operands = {name: launch.operand(x).as_matrix() for name, x in given.items()}
    width = operands["values"].width
    columns = block(width, 1, 64)
    rows = min(2048 // columns, 512)
    kernel = Kernel(
        "reduce/against",
        sequences,
        {"out": Output(values.shape, values.dtype)},
        {**operands, "ids": launch.operand(eager_row_ids(launch, sequences))},
        ceil_div(sequences.total, rows),
        ceil_div(width, columns),
        {"ROWS": rows, "COLUMNS": columns, "WARPS": 4, "ACC_TYPE": triton_type(accumulator(values.dtype))},
        {"compares": compares},
    )
    return launch(kernel)[0]
