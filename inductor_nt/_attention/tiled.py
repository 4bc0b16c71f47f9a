"""The back end for CUDA and XPU: picks tile sizes and launches the Triton kernels."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from . import dropout
from . import triton_kernels as kernels
from .problem import Gradients, Problem, empty_gradients, empty_results


class Tiling(NamedTuple):
    TILE: int  # Rows that a program owns.
    STEP: int  # Rows of the other side in one turn of its loop.
    num_warps: int
    num_stages: int


def forward(problem: Problem, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    check_bounds(problem, query, key)
    out, lse = empty_results(query, value)
    finish_forward(problem, query, key, value, out, lse, done=(0, 0))
    return out, lse


def backward(
    problem: Problem, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor
) -> Gradients:
    grads = empty_gradients(query, key, value)
    finish_backward(problem, query, key, value, out, lse, grad_out, grads, done=(0, 0))
    return grads


def check_bounds(problem: Problem, query: Tensor, key: Tensor) -> None:
    """Trip a device assertion on bad offsets."""
    block = 1024
    launch = kernels.check[((problem.batch + block - 1) // block,)]
    with _current(query.device):
        launch(*problem.queries[:2], problem.batch, query.shape[0], BLOCK=block)
        if problem.keys is not problem.queries:
            launch(*problem.keys[:2], problem.batch, key.shape[0], BLOCK=block)


def finish_forward(
    problem: Problem,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    done: tuple[int, int],
) -> None:
    """Write every row but those of sequences with 1 to ``done[0]`` queries and 1 to ``done[1]`` keys."""
    _launch("forward", problem, [query, key, value], [out, lse], done)


def finish_backward(
    problem: Problem,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grads: Gradients,
    done: tuple[int, int],
) -> None:
    inputs, delta = [query, key, value, grad_out], torch.empty_like(lse)
    _launch("backward_queries", problem, inputs, [out, lse, delta, grads[0]], done)
    _launch("backward_keys", problem, inputs, [lse, delta, *grads[1:]], done)


def _launch(
    name: str, problem: Problem, strided: list[Tensor], packed: list[Tensor], done: tuple[int, int]
) -> None:
    query, key, value = strided[:3]
    owned, other = (key, query) if name == "backward_keys" else (query, key)
    row_bytes = max(query.shape[2], value.shape[2]) * query.element_size()
    tiling = _tiling(name, row_bytes, owned.shape[0] // problem.batch, other.shape[0] // problem.batch)
    programs = (owned.shape[0] // tiling.TILE + problem.batch + 2) * owned.shape[1]
    if programs >= 2**31:
        raise ValueError("inductor_nt: attention takes fewer than 2**31 pairs of a head and a tile of rows")
    with _current(query.device):
        getattr(kernels, name)[(programs,)](
            *(argument for x in strided for argument in (x, x.stride(0), x.stride(1))),
            *packed,
            *problem.queries[:2],
            *problem.keys[:2],
            problem.batch,
            query.shape[0],
            key.shape[0],
            *done,
            query.new_full((), problem.scale) if query.dtype == torch.float64 else problem.scale,
            problem.seed,
            dropout.threshold(problem.dropout_p),
            HEADS=query.shape[1],
            GROUP=query.shape[1] // key.shape[1],
            WIDTH=query.shape[2],
            VALUE_WIDTH=value.shape[2],
            CAUSAL=problem.causal,
            PRECISION=_precision(query.device, query.dtype),
            **tiling._asdict(),
        )


def _current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.accelerator.device_index(device.index)


def _tiling(name: str, row_bytes: int, mean_owned: int, mean_other: int) -> Tiling:
    most = 64 if row_bytes <= 128 else 32 if row_bytes <= 256 else 16
    tile = 16 if mean_owned <= 16 else most
    step = 16 if mean_other <= 16 else most
    return Tiling(tile, step, 4 if tile > 16 or row_bytes > 256 else 2, 2)


def _precision(device: torch.device, dtype: torch.dtype) -> str:
    """Three TF32 products are as accurate as one in float32, and NVIDIA's matrix units have only TF32."""
    return "tf32x3" if dtype == torch.float32 and _nvidia_capability(device) >= (8, 0) else "ieee"


@functools.cache
def _nvidia_capability(device: torch.device) -> tuple[int, int]:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)
