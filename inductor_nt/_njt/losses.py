"""Losses on NJTs. A mean is over the real elements of the whole batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from .dispatch import decline, overrides
from .jagged import Jagged, is_njt
from .operands import conform, is_per_row, rows_of

_ELEMENTWISE = [
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
]


def _pop_reduction(options: dict[str, Any]) -> str:
    size_average, reduce = options.pop("size_average", None), options.pop("reduce", None)
    reduction = options.pop("reduction", "mean")
    if size_average is not None or reduce is not None:
        return legacy_get_string(size_average, reduce)
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    return reduction


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else getattr(losses, reduction)()


@overrides(*_ELEMENTWISE, with_func=True)
def _elementwise(
    func: Callable[..., Tensor], input: Tensor, target: Tensor, *rest: Any, **options: Any
) -> Tensor:
    if rest or func is not getattr(F, func.__name__) or not (is_njt(input) or is_njt(target)):
        return NotImplemented
    reduction = _pop_reduction(options)
    like = input if is_njt(input) else target
    x = Jagged.of(like)

    def rows(operand: Any) -> Any:
        if not isinstance(operand, Tensor) or (not is_njt(operand) and is_per_row(operand, like)):
            return operand
        values = conform(operand, like, x)
        return x._replace(values=values.expand(x.total, *values.shape[1:])).filled()

    options = {name: rows(value) for name, value in options.items()}
    weight = options.get("weight")
    losses = x.wrap(func(rows(input), rows(target), reduction="none", **options))
    if weight is not None and func in (F.mse_loss, F.l1_loss) and reduction == "mean":
        return losses.sum() / weight.sum()  # As these two do for dense tensors.
    return _reduced(losses, reduction)


@overrides("cross_entropy", "nll_loss", with_func=True)
def _over_classes(func: Callable[..., Tensor], input: Any, target: Any, **options: Any) -> Tensor:
    """The classes are the first dim that is neither batch nor ragged: (B, j, C) and (B, C, j) both work."""
    if not (is_njt(input) and is_njt(target)) or input.dim() < 3:
        return decline(func.__name__, "it needs NJTs of scores, with a dim for the classes, and of targets")
    reduction = _pop_reduction(options)
    x = Jagged.of(input)
    scores, targets = x.filled(), x._replace(values=rows_of(target, input, x))
    ragged_dim = max(x.ragged_dim - 1, 1)
    if target.is_floating_point():
        return _reduced(
            x.wrap(func(scores, targets.filled(), reduction="none", **options), ragged_dim), reduction
        )
    classes = targets._replace(values=targets.values.long()).filled(options.get("ignore_index", -100))
    losses = func(scores, classes, reduction=reduction, **options)
    return x.wrap(losses, ragged_dim) if reduction == "none" else losses
