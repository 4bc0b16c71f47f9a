"""Which calls Hopper's kernels take."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from ...._layout.sequences import known
from ...._plugin.patches import import_feature
from ..problem import Problem

_TRITONS = ("3.6.", "3.7.")  # Gluon is experimental, and changes with each release.
# Of the keys that a query sees. Below it, tiles of 128 are mostly empty.
LEAST_LENGTH = 256
# Products in the scores. Below it, a launch from the operator takes the host longer than the kernel takes the GPU.
LEAST_WORK = 2**35


def suits(problem: Problem, rows: int) -> bool:
    """By shapes alone, for `rows` queries. A compiled graph then calls the operator."""
    call, width, seen = problem.call, problem.widths[0], problem.keys.mean_length
    if call.left is not None and call.right is not None:
        seen = min(seen, known(call.left + call.right + 1, 0))
    return (
        rows * int(call.query.shape[1]) * width * seen >= LEAST_WORK
        and min(seen, problem.queries.mean_length) >= LEAST_LENGTH
        and call.query.dtype.itemsize == 2
        and call.is_plain
        and not call.program
        and width in range(72, 129, 8)  # On narrower heads they are no faster than the portable kernels.
        and kernels(problem.queries.device) is not None
    )


def takes(problem: Problem, *others: Tensor) -> bool:
    """In eager mode. `others` are read like the queries."""
    return suits(problem, problem.queries.total) and all(map(_can_copy, (*problem.call[:3], *others)))


def _can_copy(x: Tensor) -> bool:
    """The copy engine wants addresses and strides in multiples of 16 bytes."""
    return x.data_ptr() % 16 == 0 and all(stride > 0 and stride % 8 == 0 for stride in x.stride()[:2])


@functools.cache
def kernels(device: torch.device) -> Any:
    """The module that launches them, or None if they cannot run on `device`."""
    if device.type != "cuda" or torch.version.hip is not None or not torch.cuda.is_available():
        return None
    if torch.cuda.get_device_capability(device) != (9, 0):
        return None
    is_known = importlib.import_module("triton").__version__.startswith(_TRITONS)
    return import_feature(f"{__package__}.plan") if is_known else None
