"""The back end for CUDA and XPU: picks tile sizes and launches the Triton kernels."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from .. import _triton
from . import dropout
from . import triton_kernels as kernels
from .problem import Gradients, Problem, empty_gradients, empty_results


class Tiling(NamedTuple):
    TILE: int  # Rows that a program owns.
    STEP: int  # Rows of the other side in one turn of its loop.
    num_warps: int
    num_stages: int


_KERNELS = ("forward", "backward_queries", "backward_keys")
_SHORT = 32
_SMALLEST = Tiling(16, 16, 4, 1)

# Bytes per element -> the widest head -> a tiling for each kernel. Rows up to a width of 128, in 2 and 4
# bytes, are the fastest found on an H100. All fit the 99 KB of shared memory of smaller cards.
_TILINGS = {
    2: {
        64: [Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2)],
        128: [Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2)],
        256: [Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 2)],
        512: [Tiling(16, 16, 4, 2)] * 3,
    },
    4: {
        64: [Tiling(32, 32, 2, 1)] * 3,
        128: [Tiling(32, 32, 4, 2)] * 3,
        256: [_SMALLEST] * 3,
    },
    8: {128: [_SMALLEST] * 3},
}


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
    with _triton.launching_on(query.device):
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
    arguments = (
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
    )

    def start(tiling: Tiling) -> None:
        programs = (owned.shape[0] // tiling.TILE + problem.batch + 2) * owned.shape[1]
        if programs >= 2**31:
            raise ValueError(
                "inductor_nt: attention takes fewer than 2**31 pairs of a head and a tile of rows"
            )
        getattr(kernels, name)[(programs,)](
            *arguments,
            HEADS=query.shape[1],
            GROUP=query.shape[1] // key.shape[1],
            WIDTH=query.shape[2],
            VALUE_WIDTH=value.shape[2],
            CAUSAL=problem.causal,
            PRECISION=_precision(query.device, query.dtype),
            **tiling._asdict(),
        )

    with _triton.launching_on(query.device):
        try:
            start(
                _tiling(name, query, value, owned.shape[0] // problem.batch, other.shape[0] // problem.batch)
            )
        except OutOfResources:  # A card with less shared memory than the table assumes.
            start(_SMALLEST)


def _tiling(name: str, query: Tensor, value: Tensor, mean_owned: int, mean_other: int) -> Tiling:
    width = max(query.shape[2], value.shape[2])
    rows = _TILINGS[query.element_size()]
    tiling = rows[min(widest for widest in rows if widest >= width)][_KERNELS.index(name)]
    # Short sequences would leave most of a large tile empty.
    if max(mean_owned, mean_other) <= _SHORT:
        return Tiling(16, 16, 1 if width * query.element_size() <= 128 else 4, 1)
    if mean_owned <= _SHORT // 2:
        return tiling._replace(TILE=16)
    return tiling._replace(STEP=16) if mean_other <= _SHORT // 2 else tiling


def _precision(device: torch.device, dtype: torch.dtype) -> str:
    """Three TF32 products are as accurate as one in float32, and NVIDIA's matrix units have only TF32."""
    return "tf32x3" if dtype == torch.float32 and _nvidia_capability(device) >= (8, 0) else "ieee"


@functools.cache
def _nvidia_capability(device: torch.device) -> tuple[int, int]:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)
