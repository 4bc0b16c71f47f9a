"""How Triton and C++ spell types and numbers."""

from __future__ import annotations

import math

import torch


def triton_type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def triton_literal(value: float) -> str:
    return f"float('{value}')" if math.isinf(value) else repr(value)


def cpp_literal(value: float) -> str:
    if math.isinf(value):
        return "INFINITY" if value > 0 else "-INFINITY"
    return f"{value + 1}LL - 1" if value == -(2**63) else repr(value)  # The lowest int64 has no literal.
