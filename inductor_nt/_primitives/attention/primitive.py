"""The two attention primitives: schemas, checks, gradient, and the choice of a back end."""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

import torch
from torch import Tensor

from ..._kernels import triton_device
from ..._layout.checks import check_offsets
from ..library import define
from .problem import Gradients, Problem, Sequences, check_bounds, empty_gradients, empty_results

# Without `key_offsets`, the keys are laid out like the queries. `seed` is two int32 words.
_OPTIONS = (
    "Tensor offsets, Tensor? lengths, Tensor? key_offsets, Tensor? key_lengths, Tensor? seed, "
    "SymInt? max_seqlen, SymInt? key_max_seqlen, bool is_causal, float? scale, float dropout_p"
)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Kernels count rows, and elements within a tile, in 32 bits.
_MOST_ROWS = 2**31 - 2**10
MOST_ROW_STRIDE = 2**23
# A wider head does not fit a GPU's shared memory, even in the smallest tiles.
MOST_HEAD_BYTES = 1024


def _forward(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    _check(query, key, value, *options)
    problem = _problem(query, key, *options)
    if _is_trivial(problem, query, key, value):
        check_bounds(problem, query, key)
        out, lse = empty_results(query, value)
        return out.zero_(), lse.zero_()
    query, key, value = map(_readable, (query, key, value))
    return _backend(problem, query, key, value).forward(problem, query, key, value)


def _backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any
) -> Gradients:
    problem = _problem(query, key, *options)
    if _is_trivial(problem, query, key, value):
        grads = empty_gradients(query, key, value)
        return grads[0].zero_(), grads[1].zero_(), grads[2].zero_()
    query, key, value, grad_out = map(_readable, (query, key, value, grad_out))
    backend = _backend(problem, query, key, value)
    return backend.backward(problem, query, key, value, out.contiguous(), lse.contiguous(), grad_out)


def _problem(query: Tensor, key: Tensor, *options: Any) -> Problem:
    offsets, lengths, key_offsets, key_lengths, seed, max_seqlen, key_max_seqlen, causal, scale, p = options
    if max(query.shape[0], key.shape[0]) > _MOST_ROWS:
        raise ValueError(f"inductor_nt: attention takes at most {_MOST_ROWS} rows")
    queries = _sequences(offsets, lengths, max_seqlen)
    keys = queries if key_offsets is None else _sequences(key_offsets, key_lengths, key_max_seqlen)
    scale = 1 / math.sqrt(query.shape[2]) if scale is None else scale
    return Problem(queries, keys, causal, scale, p, seed.contiguous() if p > 0 else None)


def _sequences(offsets: Tensor, lengths: Tensor | None, max_seqlen: int | None) -> Sequences:
    return Sequences(offsets.contiguous(), None if lengths is None else lengths.contiguous(), max_seqlen)


def _is_trivial(problem: Problem, query: Tensor, key: Tensor, value: Tensor) -> bool:
    return 0 in (problem.batch, query.numel(), key.numel(), value.numel())


def _readable(x: Tensor) -> Tensor:
    if x.stride(2) == 1 and x.stride(0) <= MOST_ROW_STRIDE:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _backend(problem: Problem, query: Tensor, key: Tensor, value: Tensor) -> Any:
    device = query.device.type
    if device == "cpu" or max(query.shape[2], value.shape[2]) * query.element_size() > MOST_HEAD_BYTES:
        return _load("grouped")
    if device == "mps":
        return _load("metal")
    if not triton_device.works_on(query.device):
        return _load("grouped")
    return _load("flash" if _load("flash").applies(problem, query, key, value) else "tiled")


@functools.cache
def _load(backend: str) -> Any:
    return importlib.import_module(f".{backend}", __package__)


def _check(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> None:
    offsets, lengths, key_offsets, key_lengths, seed, *_, dropout_p = options

    def shapes() -> str:
        return f"but got query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"

    def expect(condition: Any, what: str) -> None:
        if condition is not True:
            torch._check_value(condition, lambda: f"inductor_nt: attention expects {what}, {shapes()}")

    if not query.dtype == key.dtype == value.dtype or query.dtype not in _DTYPES:
        raise TypeError(
            "inductor_nt: attention expects query, key and value of one dtype, float16, bfloat16, float32 or "
            f"float64, but got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if not query.device == key.device == value.device:
        raise ValueError(
            "inductor_nt: attention expects query, key and value on one device, "
            f"but got {query.device}, {key.device} and {value.device}"
        )
    expect(query.dim() == key.dim() == value.dim() == 3, "tensors of shape (rows, heads, width)")
    expect(query.shape[2] == key.shape[2], "query and key of the same width")
    expect(query.shape[2] > 0, "a width of 1 or more")
    expect(key.shape[0] == value.shape[0], "as many keys as values")
    expect(key.shape[1] == value.shape[1], "as many key heads as value heads")
    expect(key.shape[1] > 0, "1 or more key heads")
    expect(query.shape[1] % key.shape[1] == 0, "a number of key heads that divides the number of query heads")
    check_offsets(offsets, lengths, query.device)
    if key_offsets is None:
        expect(key_lengths is None, "key_offsets along with key_lengths")
        expect(query.shape[0] == key.shape[0], "as many keys as queries unless key_offsets is given")
    else:
        check_offsets(key_offsets, key_lengths, query.device)
        torch._check_value(
            offsets.shape[0] == key_offsets.shape[0],
            lambda: (
                f"inductor_nt: attention got {offsets.shape[0] - 1} sequences of queries "
                f"but {key_offsets.shape[0] - 1} sequences of keys"
            ),
        )
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"inductor_nt: expected dropout_p between 0 and 1, but got {dropout_p}")
    if dropout_p > 0 and (
        seed is None or (seed.shape, seed.dtype, seed.device) != ((2,), torch.int32, query.device)
    ):
        raise ValueError(f"inductor_nt: attention with dropout expects a seed of two int32 on {query.device}")


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    _check(query, key, value, *options)
    return empty_results(query, value)


def _fake_backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any
) -> Gradients:
    return empty_gradients(query, key, value)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:8])
    ctx.scalars = inputs[8:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, grad_out: Tensor | None, grad_lse: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 13
    return *attention_backward(grad_out, *ctx.saved_tensors, *ctx.scalars), *(None,) * 10


def _no_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError("inductor_nt: attention on jagged tensors has no second derivative")


attention = define(
    f"attention(Tensor query, Tensor key, Tensor value, {_OPTIONS}) -> (Tensor out, Tensor lse)",
    eager=_forward,
    fake=_fake_forward,
    backward=_gradient,
    save=_save,
)
attention_backward = define(
    "attention_backward(Tensor grad_out, Tensor out, Tensor lse, Tensor query, Tensor key, Tensor value, "
    f"{_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    eager=_backward,
    fake=_fake_backward,
    backward=_no_second_derivative,
)
