"""Softmax and the norms, over the ragged dim or any other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from .._layout.dtypes import accumulator, result_dtype
from .._primitives.softmax import softmax_gradient
from .dispatch import decline, overrides, overrides_aten
from .jagged import Jagged, is_njt, wrap_dim, wrap_dims
from .operands import conform
from .reducers import Reducer
from .reductions import centred, vector_norm, widened

aten = torch.ops.aten


def _softmax(log: bool, input: Tensor, dim: int | None, dtype: torch.dtype | None) -> Tensor:
    if dim is None or wrap_dim(input, dim) == 0:
        return decline("softmax", "it needs a dim other than the batch dim")
    x = Jagged.of(input)
    if (dim := x.values_dim(wrap_dim(input, dim))) != 0:
        return x.wrap((torch.log_softmax if log else torch.softmax)(x.values, dim, dtype=dtype))
    return x.wrap(
        (ops.log_softmax if log else ops.softmax)(x.values, x.offsets, lengths=x.lengths, dtype=dtype)
    )


@overrides("softmax", "log_softmax", with_func=True)
def _public_softmax(
    func: Callable[..., Tensor],
    input: Tensor,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    _stacklevel: int = 3,
) -> Tensor:
    return _softmax("log" in func.__name__, input, dim, dtype)


def _aten_softmax(log: bool, input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax(log, input, dim, torch.float32 if half_to_float else input.dtype)


def _aten_softmax_backward(log: bool, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    x = Jagged.of(output)
    grad = Jagged.of(grad).values
    if (dim := x.values_dim(wrap_dim(output, dim))) == 0:
        return x.wrap(softmax_gradient(grad, x.values, x.offsets, x.lengths, log).to(dtype))
    dense = aten._log_softmax_backward_data if log else aten._softmax_backward_data
    return x.wrap(dense(grad, x.values, dim, dtype))


overrides_aten(aten._softmax.default)(partial(_aten_softmax, False))
overrides_aten(aten._log_softmax.default)(partial(_aten_softmax, True))
overrides_aten(aten._softmax_backward_data.default)(partial(_aten_softmax_backward, False))
overrides_aten(aten._log_softmax_backward_data.default)(partial(_aten_softmax_backward, True))


def _standardise(
    dense: Callable[..., Tensor], input: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float | None
) -> Tensor:
    """`dense` is ``F.layer_norm`` or ``F.rms_norm``."""
    first = input.dim() - len(shape)
    if not is_njt(input) or first < 1 or is_njt(weight) or is_njt(bias):
        return decline(
            dense.__name__, "it needs an NJT input, dense weights, and must leave out the batch dim"
        )
    x, centre = Jagged.of(input), dense is F.layer_norm
    if first > x.ragged_dim:
        return x.map_with_weights(
            lambda values: dense(values, shape, weight, *([bias] if centre else []), eps)
        )
    if tuple(shape) != tuple(input.shape[first:]):
        raise RuntimeError(
            f"{dense.__name__}(): normalized_shape {shape} does not end the shape {input.shape}"
        )
    reducer = Reducer.over(x, list(range(first, input.dim())))
    dtype = dense(x.values.new_empty(0, 1), (1,)).dtype
    values = widened(reducer, x.values)
    values = centred(reducer, values) if centre else values
    eps = torch.finfo(values.dtype).eps if eps is None else eps
    # The count is clamped so that an empty sequence puts no NaN into the backward pass.
    variance = reducer.sum(values * values) / reducer.count().clamp(min=1)
    values = values * reducer.spread((variance + eps).rsqrt())
    if weight is not None:
        values = values * conform(weight, input, x)
    if bias is not None:
        values = values + conform(bias, input, x)
    return x.wrap(values.to(dtype))


@overrides("layer_norm")
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _standardise(F.layer_norm, input, normalized_shape, weight, bias, eps)


@overrides("rms_norm")
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return _standardise(F.rms_norm, input, normalized_shape, weight, None, eps)


@overrides("normalize")
def normalize(input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    if 0 in (dims := wrap_dims(input, dim)) or input._ragged_idx not in dims:  # type: ignore[attr-defined]
        norm = vector_norm(input, p, dim, keepdim=True)
        return norm if norm is NotImplemented else input / norm.clamp_min(eps)
    wide = input.to(accumulator(input.dtype))
    dtype = result_dtype(torch.linalg.vector_norm, Jagged.of(input).values)
    return (wide / vector_norm(wide, p, dim, keepdim=True).clamp_min(eps)).to(
        torch.promote_types(input.dtype, dtype)
    )
