"""The two commonest poolings, answered with no rewrite. The rules would give the same results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..nodes import aten
from . import tensor
from .tensor import Wrapper

# Where it costs nothing to look at a value. Elsewhere the host would wait for the whole model.
NO_WAIT = {"cpu"}
_WRITTEN = (
    "inductor_nt.unpad: the mask has gained positions since the call, through .data. Write to a clone of it."
)


def shortcut(func: Any, args: Sequence[Any]) -> Tensor | None:
    if func is aten.mul.Tensor:
        x, other = args if isinstance(args[0], Wrapper) else args[::-1]
        return _times_mask(x, other) if type(other) is Tensor and not tensor.is_settled(x) else None
    if func is aten.select.int and args[2] == 0 and not tensor.is_settled(x := args[0]):
        form = x.state.form
        if form.layout and form.layout.has_first_column and form.whole_dims()[1:] == [args[1] % x.dim()]:
            x.state.memory.has_escaped = True
            return func(tensor.live(x), *args[1:])
    return None


def _times_mask(x: Wrapper, mask: Tensor) -> Tensor | None:
    form = x.state.form
    if mask.dim() != x.dim() or mask.device != x.device or mask.requires_grad:
        return None
    if form.layout is None:  # Each token's loss, say. To sum them would wait for the device in any case.
        is_whole = (
            form.doubt is not None
            and form.doubt.shape == mask.shape == x.shape
            and not mask.is_floating_point()
        )
        is_hidden = is_whole and not (form.doubt & (mask != 0)).any()  # type: ignore[operator]
        return tensor.unwrap(x, as_dense=True).data * mask if is_hidden else None
    if len(dims := form.whole_dims()) != 2:
        return None
    if any(mask.shape[dim] != x.shape[dim] for dim in dims):
        return None
    is_clear = ~(form.skipped() & (mask != 0)).any()  # type: ignore[operator]
    if mask.device.type not in NO_WAIT and form.layout.mask.is_shown_by(mask, dims):  # type: ignore[union-attr]
        torch._assert_async(is_clear, _WRITTEN)
    elif not is_clear:
        return None
    return tensor.unwrap(x, as_dense=True).data * mask
