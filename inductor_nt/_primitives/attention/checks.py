"""Errors for bad arguments of attention, from shapes and dtypes alone."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._layout.checks import check_offsets
from .call import Call

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_inputs(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not query.dtype == key.dtype == value.dtype or query.dtype not in _DTYPES:
        raise TypeError(
            "inductor_nt: attention expects query, key and value of one dtype, float16, bfloat16, float32 or "
            f"float64, but got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if not query.dim() == key.dim() == value.dim() == 3:
        raise ValueError(_expected("tensors of shape (rows, heads, width)", query, key, value))


def _expected(what: str, query: Tensor, key: Tensor, value: Tensor) -> str:
    given = f"query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
    return f"inductor_nt: attention expects {what}, but got {given}"


def check(call: Call) -> None:
    query, key, value, device = call.query, call.key, call.value, call.query.device

    def expect(condition: Any, what: str) -> None:
        if condition is not True:
            torch._check_value(condition, lambda: _expected(what, query, key, value))

    check_inputs(query, key, value)
    if not device == key.device == value.device:
        raise ValueError(
            "inductor_nt: attention expects query, key and value on one device, "
            f"but got {device}, {key.device} and {value.device}"
        )
    for x in call.captured:
        if x.device != device:
            raise ValueError(
                f"inductor_nt: attention on {device} got an attn_mask or a captured tensor on {x.device}"
            )
    expect(query.shape[2] == key.shape[2], "query and key of the same width")
    expect(query.shape[2] > 0, "a width of 1 or more")
    expect(key.shape[0] == value.shape[0], "as many keys as values")
    expect(key.shape[1] == value.shape[1], "as many key heads as value heads")
    expect(key.shape[1] > 0, "1 or more key heads")
    expect(query.shape[1] % key.shape[1] == 0, "a number of key heads that divides the number of query heads")
    check_offsets(call.offsets, call.lengths, device)
    if call.key_offsets is None:
        expect(call.key_lengths is None, "key_offsets along with key_lengths")
        expect(query.shape[0] == key.shape[0], "as many keys as queries unless key_offsets is given")
    else:
        check_offsets(call.key_offsets, call.key_lengths, device)
        batch, key_batch = call.offsets.shape[0] - 1, call.key_offsets.shape[0] - 1
        torch._check_value(
            batch == key_batch,
            lambda: (
                f"inductor_nt: attention got {batch} sequences of queries but {key_batch} sequences of keys"
            ),
        )
    for side in (call.left, call.right):
        torch._check_value(
            side is None or side >= 0,
            lambda: (
                "inductor_nt: expected each side of the window to be 0 or more, or None to leave it open, "
                f"but got {(call.left, call.right)}"
            ),
        )
    if not 0 <= call.dropout_p <= 1:
        raise ValueError(f"inductor_nt: expected dropout_p between 0 and 1, but got {call.dropout_p}")
    seed = call.seed
    if call.dropout_p > 0 and (
        seed is None or (seed.shape, seed.dtype, seed.device) != ((2,), torch.int32, device)
    ):
        raise ValueError(f"inductor_nt: attention with dropout expects a seed of two int32 on {device}")


def four_dims(attn_mask: Tensor, batch: int, heads: int) -> Tensor:
    """`attn_mask` as (B or 1, heads or 1, queries or 1, keys or 1). Its last two sizes are checked as it is read."""
    if attn_mask.layout != torch.strided or not (
        attn_mask.dtype == torch.bool or attn_mask.is_floating_point()
    ):
        raise TypeError(
            "inductor_nt: expected a dense attn_mask of bool or float, "
            f"but got one of {attn_mask.dtype} with layout {attn_mask.layout}"
        )
    mask = attn_mask[(None,) * (4 - attn_mask.dim())] if attn_mask.dim() < 4 else attn_mask
    if mask.dim() > 4 or not all(size == 1 or size == full for size, full in zip(mask.shape, (batch, heads))):
        raise ValueError(
            f"inductor_nt: expected an attn_mask that broadcasts to ({batch}, {heads}, queries, keys), "
            f"but got shape {tuple(attn_mask.shape)}"
        )
    return mask
