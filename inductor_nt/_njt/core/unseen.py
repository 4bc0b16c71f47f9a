"""Writes that nothing counts: through NumPy, ``.data`` or a raw pointer, or to a dense inference tensor.

After one, a linked copy differs from its source, and nothing says which of the two was written to. So it is an error.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ... import _primitives
from .jagged import is_njt

# On CUDA, an assertion's message must be shorter than 255 characters.
_DIFFERS = (
    "inductor_nt: a slice of an NJT no longer equals its source, after a write that torch does not count: "
    "through NumPy, .data or a pointer, to the values under inference_mode, or to the offsets. "
    "Write through the NJT, slice again, or clone the slice"
)
_NO_ELEMENT = """__get__ __len__ __hash__ size dim ndimension numel nelement stride storage_offset element_size
    is_contiguous is_floating_point is_complex is_inference get_device untyped_storage _is_view values offsets lengths"""
_READ_NO_ELEMENT = frozenset(_NO_ELEMENT.split())
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# While a slice is read again: its number of rows, which would otherwise take a sync.
known_rows: ContextVar[int | None] = ContextVar("known_rows", default=None)


def reads(func: Any) -> bool:
    """False for a question about a tensor's shape or type, and for views whose own uses are checked."""
    return getattr(func, "__name__", "") not in _READ_NO_ELEMENT


def _values(x: Any) -> Tensor:
    return x._values if is_njt(x) else x  # type: ignore[no-any-return]


def is_real(x: Tensor) -> bool:
    values = _values(x)
    return not (is_fake(values) or values.is_meta or active_fake_mode() or get_proxy_mode())


def _bits(x: Any) -> Tensor:
    """Of the elements in use, so that a NaN equals itself."""
    values = _values(x).detach().resolve_conj().resolve_neg()
    values = torch.view_as_real(values) if values.is_complex() else values
    bits = values.view(_BITS[values.element_size()])
    if is_njt(x):
        return _primitives.fill_outside(bits.movedim(x._ragged_idx - 1, 0), x._offsets, x._lengths, 0)  # type: ignore[no-any-return]
    return bits


def assert_equal(copy: Any, current: Any) -> None:
    old, new = _bits(copy), _bits(current)
    if old.numel() != new.numel():
        raise RuntimeError(_DIFFERS)
    same = (old == new.reshape(old.shape)).all()
    torch._assert_async(same & (copy._offsets == current._offsets).all() if is_njt(copy) else same, _DIFFERS)


def overwrite(copy: Tensor, current: Tensor) -> None:
    """Autograd may have saved the copy, so its version stays."""
    with torch.inference_mode(_values(copy).is_inference()):
        _values(copy).data.copy_(_values(current).detach())


def _snapshot(x: Tensor, *, force: bool = False) -> Any:
    array = x.numpy(force=force).copy()
    array.flags.writeable = False
    return array


def _array(x: Tensor, dtype: Any = None) -> Any:
    return _snapshot(x) if dtype is None else _snapshot(x).astype(dtype, copy=False)


def _refuse_dlpack(*args: Any, **kwargs: Any) -> NoReturn:
    raise BufferError(
        "inductor_nt: a slice of an NJT cannot share its memory through DLPack, "
        "because a write there would not reach the NJT. Clone the slice first."
    )


# In place of the methods that would let another library write to a dense copy, and not to its source.
EXPORTS: dict[Any, Callable[..., Any]] = {
    Tensor.numpy: _snapshot,
    Tensor.__array__: _array,
    Tensor.__dlpack__: _refuse_dlpack,
}
