"""Launches Hopper's kernels. They take and give what the portable ones do, and add nothing up across programs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...._kernels import eager_gluon, limits
from ...._kernels.launch import Output
from ..call import Backward
from ..problem import Problem

_HALF, _WIDTH = 64, 128  # The rows of one matrix instruction, and the columns to which heads are padded.
_MOST_IN_A_BAND = 4  # Heads whose other side the L2 cache holds together.
_REGISTERS = 240  # For each thread of a consumer, which leaves the producer's 24.


class _Tiling(NamedTuple):
    step: int
    stages: int  # All that shared memory has room for.
    owned: tuple[str, ...]  # The tensors that are copied half a tile at a time, in or out.
    streams: tuple[str, ...]  # Those that are copied a step at a time.


_TILINGS = {
    "forward": _Tiling(128, 2, ("query", "out"), ("key", "value_rows")),
    "backward_queries": _Tiling(64, 3, ("query", "grad_out", "out", "grad_query"), ("key", "value_rows")),
    "backward_keys": _Tiling(64, 3, ("key", "value_rows", "grad_key", "grad_value"), ("query", "grad_out")),
}


def forward(problem: Problem) -> list[Tensor]:
    return _run(problem, "forward", problem.results(), {})


def backward(problem: Problem, given: Backward) -> list[Tensor]:
    call = problem.call
    outputs = {
        "grad_query": problem.like(call.query),
        "means": problem.per_query(),
        "log_totals": problem.per_query(),
    }
    buffers = {"grad_out": given.grad_out, "grad_lse": given.grad_lse, "out": given.out, "lse": given.lse}
    grad_query, means, log_totals = _run(problem, "backward_queries", outputs, buffers)
    outputs = {"grad_key": problem.like(call.key), "grad_value": problem.like(call.value)}
    buffers = {"grad_out": given.grad_out, "means": means, "log_totals": log_totals}
    return [grad_query, *_run(problem, "backward_keys", outputs, buffers)]


def _run(
    problem: Problem, name: str, outputs: Mapping[str, Output], buffers: Mapping[str, Tensor | None]
) -> list[Tensor]:
    call, tiling = problem.call, _TILINGS[name]
    kernel = problem.kernel(object, name, outputs, buffers, {})
    kernel.template = f"attention/hopper/{name}"
    kernel.items = limits.processors(call.query.device)
    kernel.updates = {"counter": call.offsets.new_zeros(1, dtype=torch.int32)}
    heads = (call.key if name == "backward_keys" else call.query).shape[1]
    kernel.constants = {
        **kernel.constants,
        "STEP": tiling.step,
        "STAGES": tiling.stages,
        "REGISTERS": _REGISTERS,
        "BAND": math.gcd(_MOST_IN_A_BAND, heads),
        "TILE": 2 * _HALF,
        "HALF": _HALF,
        "WIDTH_BLOCK": _WIDTH,
        "WIDE": "tl.float32",
        "LOG2_E": math.log2(math.e),
        "LN_2": math.log(2),
    }
    heights = dict.fromkeys(tiling.owned, _HALF) | dict.fromkeys(tiling.streams, tiling.step)
    return eager_gluon.launch(kernel, {name: (rows, _WIDTH) for name, rows in heights.items()})[:-1]
