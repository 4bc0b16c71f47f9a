"""Jagged to padded and back. Each is the other's gradient."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..._kernels.choice import launcher_for
from ..._layout.checks import check_dense, check_jagged, check_size
from ..._layout.dtypes import extreme
from ..._layout.rows import as_bits, take_rows, zero_rows_
from ..._layout.sequences import Sequences
from ..library import define
from . import packed, plan

Scalar = bool | int | float | complex


def padding_as(padding: Any, dtype: torch.dtype) -> Scalar:
    """The value that `padding` has in a tensor of `dtype`. As in ATen, integers wrap and infinities clamp."""
    if dtype == torch.bool:
        return bool(padding)
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return torch.tensor(padding, dtype=wide, device="cpu").to(dtype).item()
    if math.isnan(padding):
        raise ValueError(f"inductor_nt: cannot pad a tensor of dtype {dtype} with NaN")
    if math.isinf(padding):
        return extreme(dtype, highest=padding > 0)
    info = torch.iinfo(dtype)
    return (int(padding) - info.min) % 2**info.bits + info.min


def padding_bits(padding: Scalar, dtype: torch.dtype) -> Any:
    """That value as an element of `as_bits` of such a tensor."""
    return _padding_bits(padding, repr(padding), dtype)


@functools.lru_cache(maxsize=64)
def _padding_bits(padding: Scalar, spelling: str, dtype: torch.dtype) -> Any:
    """`spelling` tells 0.0 from -0.0 in the cache's key."""
    return as_bits(torch.tensor(padding_as(padding, dtype), dtype=dtype, device="cpu")).item()


def _to_padded_fake(
    values: Tensor, offsets: Tensor, lengths: Tensor | None, width: int, padding: Scalar
) -> Tensor:
    check_jagged(values, offsets, lengths)
    check_size("width", width)
    return values.new_empty(offsets.shape[0] - 1, width, *values.shape[1:])


def _to_padded(
    values: Tensor, offsets: Tensor, lengths: Tensor | None, width: int, padding: Scalar
) -> Tensor:
    check_jagged(values, offsets, lengths)
    check_size("width", width)
    sequences = Sequences(offsets, lengths, values.shape[0])
    batch, trailing = sequences.batch, values.shape[1:]
    bits, fill = as_bits(values), padding_bits(padding, values.dtype)
    if width > 0 and (launch := launcher_for(sequences, bits)):
        padded = plan.eager_to_padded(launch, sequences, bits.reshape(values.shape[0], -1), width, fill)
        return padded.view(values.dtype).view(batch, width, *trailing)
    sizes = sequences.packed_sizes()
    if sizes is not None and values.numel() > 0 and sizes.max().item() <= width:
        return packed.to_padded(bits, sizes, width, fill).view(values.dtype)
    ids, position, inside = sequences.locate()
    # Rows that are cut off go to one spare row, because filtering them out would sync.
    spare = batch * width
    slots = torch.where(inside & (position < width), ids * width + position, spare)
    padded = bits.new_full((spare + 1, *trailing), fill).index_copy_(0, slots, bits)
    return padded[:spare].view(values.dtype).view(batch, width, *trailing)


def _to_padded_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.total = inputs[0].shape[0]


def _to_padded_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return from_padded(grad, *ctx.saved_tensors, ctx.total), None, None, None, None


# (N, ...) -> (B, width, ...). Sequences longer than `width` are cut.
to_padded = define(
    "to_padded(Tensor values, Tensor offsets, Tensor? lengths, SymInt width, Scalar padding) -> Tensor",
    eager=_to_padded,
    fake=_to_padded_fake,
    save=_to_padded_save,
    backward=_to_padded_backward,
)


def _check_from_padded(padded: Tensor, offsets: Tensor, lengths: Tensor | None, total: int) -> None:
    check_dense("padded", padded, offsets, lengths, min_dim=2)
    check_size("total", total)


def _from_padded_fake(padded: Tensor, offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    _check_from_padded(padded, offsets, lengths, total)
    return padded.new_empty(total, *padded.shape[2:])


def _from_padded(padded: Tensor, offsets: Tensor, lengths: Tensor | None, total: int) -> Tensor:
    _check_from_padded(padded, offsets, lengths, total)
    sequences, width, bits = Sequences(offsets, lengths, total), padded.shape[1], as_bits(padded)
    # Merging strided dims would copy all B x S rows.
    is_flat = padded.dim() <= 3 or (padded.numel() > 0 and padded[0, 0].is_contiguous())
    if total > 0 and is_flat and (launch := launcher_for(sequences, bits)):
        rows = plan.eager_from_padded(launch, sequences, bits.view(*padded.shape[:2], -1))
        return rows.view(padded.dtype).view(total, *padded.shape[2:])
    sizes = sequences.packed_sizes()
    if sizes is not None and padded.numel() > 0 and padded.is_contiguous() and sizes.max().item() <= width:
        return packed.from_padded(bits, sizes, total).view(padded.dtype)
    ids, position, inside = sequences.locate()
    keep = inside & (position < width)
    if padded.numel() == 0 or padded.stride(0) == width * padded.stride(1):
        return take_rows(padded.flatten(0, 1), ids * width + position, keep)
    taken = bits[ids, position.clamp(0, width - 1)]
    return zero_rows_(taken, keep).view(padded.dtype).contiguous()


def _from_padded_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.width = inputs[0].shape[1]


def _from_padded_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return to_padded(grad, *ctx.saved_tensors, ctx.width, 0), None, None, None


# (B, S, ...) -> (total, ...). Positions past S are zero.
from_padded = define(
    "from_padded(Tensor padded, Tensor offsets, Tensor? lengths, SymInt total) -> Tensor",
    eager=_from_padded,
    fake=_from_padded_fake,
    save=_from_padded_save,
    backward=_from_padded_backward,
)
