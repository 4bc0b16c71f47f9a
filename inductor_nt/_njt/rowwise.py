"""Ops that treat each row alone. Stock lacks their gradient, or refuses holes or a transposed ragged dim."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nested._internal import ops as stock

from .dispatch import decline, overrides, overrides_aten
from .jagged import Jagged, is_njt, is_plain, wrap_dim
from .operands import conform


def _within_rows(input: Any, dim: Any, dense: Callable[[Tensor, int], Any]) -> Any:
    """Apply `dense`, which keeps the rank or drops `dim`, to the values."""
    if (
        not is_njt(input)
        or not hasattr(dim, "__index__")
        or (dim := wrap_dim(input, dim)) in (0, input._ragged_idx)
    ):
        return NotImplemented
    x = Jagged.of(input)

    def wrap(values: Tensor) -> Tensor:
        return x.wrap(values, x.ragged_dim - (dim < x.ragged_dim and values.dim() < x.values.dim()))

    result = dense(x.values, x.values_dim(dim))
    return wrap(result) if isinstance(result, Tensor) else type(result)([wrap(part) for part in result])


@overrides("narrow")
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    return _within_rows(input, dim, lambda values, d: values.narrow(d, start, length))


@overrides("split", "split_with_sizes")
def split(input: Tensor, *args: Any, dim: int = 0, **sizes: Any) -> Sequence[Tensor]:
    # The sizes go by three names.
    size, dim = [*args, *sizes.values(), dim][:2]
    return _within_rows(input, dim, lambda values, d: values.split(size, d))


@overrides("chunk")
def chunk(input: Tensor, chunks: int, dim: int = 0) -> Sequence[Tensor]:
    return _within_rows(input, dim, lambda values, d: values.chunk(chunks, d))


@overrides("unbind")
def unbind(input: Tensor, dim: int = 0) -> Sequence[Tensor]:
    return _within_rows(input, dim, torch.unbind)


@overrides("squeeze")
def squeeze(input: Tensor, *dims: Any, dim: Any = None) -> Tensor:
    return _within_rows(input, dims[0] if len(dims) == 1 else dim, torch.squeeze)


@overrides("unsqueeze")
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    if (dim := wrap_dim(input, dim, added=1)) == 0:
        return NotImplemented
    x = Jagged.of(input)
    x = x._replace(ragged_dim=x.ragged_dim + (dim <= x.ragged_dim))
    return x.wrap(x.values.unsqueeze(x.values_dim(dim)))


@overrides("view", "reshape", with_func=True)
def reshape(func: Callable[..., Tensor], input: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Stock's gradient packs an NJT with holes, and then no longer matches it."""
    given = (*args, *kwargs.values())
    shape = given[0] if len(given) == 1 else given
    kept = input._ragged_idx + 1
    if not isinstance(shape, Sequence) or len(shape) < kept or (is_plain(input) and len(shape) > 2):
        return NotImplemented
    if any(size != have and size != -1 for size, have in zip(shape, input.shape[:kept])):
        return NotImplemented
    x = Jagged.of(input)
    width = math.prod(input.shape[kept:]) // max(1, -math.prod(shape[kept:]))
    trailing = [width if size == -1 else size for size in shape[kept:]]  # -1 would be ambiguous for N = 0.
    return x.wrap(func(x.values, [*x.values.shape[: kept - 1], *trailing]))


@overrides("unflatten")
def unflatten(input: Any, dim: int, sizes: Sequence[int]) -> Tensor:
    if is_plain(input) or wrap_dim(input, dim) <= input._ragged_idx:
        return NotImplemented
    return _within_rows(input, dim, lambda values, d: values.unflatten(d, sizes))


@overrides("flatten")
def flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    if is_plain(input) or wrap_dim(input, start_dim) <= input._ragged_idx:
        return NotImplemented
    return _within_rows(input, start_dim, lambda values, d: values.flatten(d, wrap_dim(input, end_dim) - 1))


@overrides("topk")
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _within_rows(input, dim, lambda values, d: values.topk(k, d, largest, sorted))


@overrides("gather")
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not is_njt(input) or not is_njt(index):
        return decline("gather", "it needs an NJT index")
    x = Jagged.of(input)
    safe = x._replace(values=conform(index, input, x)).filled()
    return _within_rows(input, dim, lambda values, d: values.gather(d, safe, sparse_grad=sparse_grad))


@overrides("stack")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not all(map(is_njt, tensors)) or wrap_dim(tensors[0], dim, added=1) == 0:
        return NotImplemented
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@overrides("linear")
def linear(input: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not is_njt(input) or is_plain(input) or input._ragged_idx == input.dim() - 1:
        return NotImplemented
    return Jagged.of(input).map_with_weights(lambda values: F.linear(values, weight, bias))


@overrides("dropout", with_func=True)
def dropout(func: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if is_plain(input) or kwargs.get("inplace"):
        return NotImplemented
    x = Jagged.of(input)
    return x.wrap(func(x.values, *args, **kwargs))


@overrides("embedding", with_func=True)
def embedding(func: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if func is not F.embedding or not is_njt(input) or is_plain(input):
        return NotImplemented
    return Jagged.of(input).map_with_weights(lambda values: func(values, *args, **kwargs))


@overrides_aten(torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
def _view_of_2d(input: Any, size: Sequence[int]) -> Tensor:
    """Stock refuses any view to (B, j), which gradient formulas and compiled outputs ask for."""
    if len(size) != 2 or input._ragged_idx != 1 or not stock.raggedness_matches(input, size):
        return NotImplemented
    return type(input)(input._values.view(input._values.shape[0]), **stock.extract_kwargs(input))
