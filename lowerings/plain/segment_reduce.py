"""``torch.segment_reduce``. Unlike ours, its folds start from `initial`, and an empty extreme is infinite."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from inductor_nt import _primitives
from inductor_nt._kernels.launch import Decline
from inductor_nt._layout.dtypes import accumulator
from inductor_nt._layout.sequences import along_rows, lengths_of
from inductor_nt._primitives.offsets.op import offsets_of

from ..passes.fx_nodes import fake, named_arguments
from .rewriting import FLOATS, INDICES, check_operands, offsets_filling, replace

_FOLDS = {"sum": "sum", "mean": "sum", "prod": "prod"} | {
    name: f"a{end}" for end in ("max", "min") for name in (end, f"a{end}")
}
_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "amax": torch.maximum,
    "amin": torch.minimum,
}
_BAD_LENGTHS = "segment_reduce(): lengths must not be negative, and must add up to the size of the data"


def rewrite(node: Node) -> None:
    given = named_arguments(node)
    replace(node, _forward, unsafe=given["unsafe"], **_common_arguments(given))


def rewrite_backward(node: Node) -> None:
    given = named_arguments(node)
    replace(node, _backward, grad=given["grad"], output=given["output"], **_common_arguments(given))


def _common_arguments(given: dict[str, Any]) -> dict[str, Any]:
    data, offsets, reduce, initial = (given[name] for name in ("data", "offsets", "reduce", "initial"))
    lengths = given["lengths"] if offsets is None else None  # ATen goes by the offsets, if it has both.
    check_operands(data=(data, FLOATS), offsets=(offsets, INDICES), lengths=(lengths, INDICES))
    if fake(offsets or lengths).dim() != 1 or given["axis"] not in (0, -fake(data).dim()):
        raise Decline("its segments are not along axis 0")
    if reduce not in _FOLDS:
        raise Decline(f"there is no reduction {reduce!r}")
    if isinstance(initial, Node):
        raise Decline("`initial` is not a constant")
    if initial is not None:
        with unset_fake_temporarily():  # Rounded here, because generated code keeps constants wide.
            initial = torch.scalar_tensor(initial, dtype=fake(data).dtype, device="cpu").item()
    return {"data": data, "offsets": offsets, "lengths": lengths, "reduce": reduce, "initial": initial}


def _forward(
    data: Tensor, offsets: Tensor | None, lengths: Tensor, reduce: str, initial: float | None, unsafe: bool
) -> Tensor:
    if offsets is None:
        offsets = offsets_of(lengths) if unsafe else offsets_filling(lengths, data.shape[0], _BAD_LENGTHS)
    fold = _FOLDS[reduce]
    result = _primitives.segment_reduce(data, offsets, None, fold, accumulator(data.dtype))
    sizes = along_rows(lengths_of(offsets, None), result)
    if fold in ("amax", "amin"):
        result = result.masked_fill(sizes == 0, -math.inf if fold == "amax" else math.inf)
    if initial is not None:
        result = _COMBINE[fold](result, result.new_full((), initial))
    if reduce == "mean":
        result = result / (sizes if initial is None else sizes.clamp(min=1))
    return result.to(data.dtype)


def _backward(
    grad: Tensor,
    output: Tensor,
    data: Tensor,
    offsets: Tensor | None,
    lengths: Tensor,
    reduce: str,
    initial: float | None,
) -> Tensor:
    offsets = offsets_of(lengths) if offsets is None else offsets
    fold, grad = _FOLDS[reduce], grad.to(accumulator(data.dtype))
    if fold == "sum":
        if reduce == "mean":
            grad = grad / along_rows(lengths_of(offsets, None), grad)
        result = _spread(grad.to(data.dtype), offsets, data)
    elif fold == "prod":
        result = _of_prod(grad, output, data, offsets, initial)
    else:
        result = _of_extreme(grad, data, offsets, initial, largest=fold == "amax")
    return result.to(data.dtype).contiguous()


def _spread(dense: Tensor, offsets: Tensor, data: Tensor) -> Tensor:
    return _primitives.broadcast(dense, offsets, None, data.shape[0])


def _of_extreme(grad: Tensor, data: Tensor, offsets: Tensor, initial: float | None, largest: bool) -> Tensor:
    ties, grad = _primitives.segment_ties(data, offsets, None, largest), _spread(grad, offsets, data)
    wins = ties > 0
    if initial is not None:  # A tie with `initial` takes no share.
        wins = wins & (data.isnan() | (data >= initial if largest else data <= initial))
    share = grad / ties if _ties_share_negative_gradients() else torch.where(grad > 0, grad / ties, grad)
    return torch.where(wins, share, 0)


@functools.cache
def _ties_share_negative_gradients() -> bool:
    """ATen gives each tie the whole of a negative gradient. Compiling must not change how a model trains."""
    with torch.utils._python_dispatch._disable_current_modes(), torch.device("cpu"):
        one, ones, lengths = torch.ones(1), torch.ones(2), torch.tensor([2])
        return torch.ops.aten._segment_reduce_backward(-one, one, ones, "max", lengths=lengths)[0].item() > -1


def _of_prod(grad: Tensor, output: Tensor, data: Tensor, offsets: Tensor, initial: float | None) -> Tensor:
    """The result over the element. For 0 and NaN, which cannot be divided out, the product of the others."""
    is_zero, is_nan = data == 0, data.isnan()

    def among_others(flags: Tensor) -> Tensor:
        counts = _primitives.segment_reduce(flags, offsets, None, "sum", torch.int32)
        return _spread(counts, offsets, data) > flags

    rest = _primitives.segment_reduce(
        data.masked_fill(is_zero | is_nan, 1), offsets, None, "prod", grad.dtype
    )
    others = _spread(grad * (rest if initial is None else rest * initial), offsets, data)
    others = torch.where(among_others(is_nan), math.nan, others * ~among_others(is_zero))
    result = torch.where(is_zero | is_nan, others, _spread(grad * output, offsets, data) / data)
    return _primitives.fill_outside(result, offsets, None, 0)
