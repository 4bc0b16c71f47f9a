"""Which dtypes each device has, and which ones sums are kept in."""

from __future__ import annotations

from collections.abc import Callable

import torch

FLOAT8 = frozenset(
    {
        torch.float8_e4m3fn,
        torch.float8_e5m2,
        torch.float8_e4m3fnuz,
        torch.float8_e5m2fnuz,
        torch.float8_e8m0fnu,
    }
)
# Triton has no matrix product of other dtypes on every device.
HALF_OR_SINGLE = frozenset({torch.float16, torch.bfloat16, torch.float32})
_DOUBLES = frozenset({torch.float64, torch.complex128})

# Device type -> the dtypes that it lacks.
_MISSING = {
    "mps": lambda device: _DOUBLES | FLOAT8,
    "xpu": lambda device: frozenset() if torch.xpu.get_device_properties(device).has_fp64 else _DOUBLES,
}


def has_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type not in _MISSING or dtype not in _DOUBLES | FLOAT8:
        return True
    return dtype not in _MISSING[device.type](device)


def require_dtype(device: torch.device, dtype: torch.dtype) -> None:
    if not has_dtype(device, dtype):
        raise TypeError(f"inductor_nt: device {device} has no {dtype}; convert the tensor to another dtype")


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are added up."""
    if dtype.is_complex:
        return torch.promote_types(dtype, torch.complex64)
    if dtype.is_floating_point:
        return torch.float64 if dtype == torch.float64 else torch.float32
    return torch.int64


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a kernel computes values of `dtype`."""
    return accumulator(dtype) if dtype.is_floating_point else dtype


def extreme(dtype: torch.dtype, highest: bool, finite: bool = False) -> bool | int | float:
    """The highest or lowest value of `dtype`."""
    if dtype == torch.bool:
        return highest
    if dtype.is_floating_point:
        size = torch.finfo(dtype).max if finite else float("inf")
        return size if highest else -size
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min


def result_dtype(op: Callable[..., torch.Tensor], values: torch.Tensor, **kwargs: object) -> torch.dtype:
    """The dtype that the dense `op` gives along a dim of `values`, under autocast too, or its error."""
    return op(values.new_empty(0, 2), dim=1, **kwargs).dtype


def autocast_operand(tensor: torch.Tensor) -> torch.Tensor:
    """Cast as autocast does for a matrix product."""
    device = tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if eligible else tensor
