"""The back end for CUDA and XPU: launches the Triton kernels in eager mode."""

from __future__ import annotations

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from ..._kernels import triton_device
from . import dropout
from . import triton_kernels as kernels
from .problem import Gradients, Problem, empty_gradients, empty_results
from .tilings import SMALLEST, Tiling, choose, precision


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
    with triton_device.launching_on(query.device):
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
            PRECISION=precision(query.device, query.dtype),
            **tiling._asdict(),
        )

    with triton_device.launching_on(query.device):
        try:
            means = owned.shape[0] // problem.batch, other.shape[0] // problem.batch
            start(choose(name, max(query.shape[2], value.shape[2]), query.element_size(), *means))
        except OutOfResources:  # A card with less shared memory than the table assumes.
            start(SMALLEST)
