"""FBGEMM's jagged ops in terms of our primitives, while a graph is being traced. Eager calls stay FBGEMM's.

FBGEMM looks only at the first ``max_L`` rows of a sequence. The others are zero in jagged results.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _primitives
from ._aten import jagged_to_padded, padded_to_jagged
from ._layout.sequences import lengths_of
from ._ops import selection
from ._ops.moves import lay_out, require
from ._primitives.offsets.op import offsets_of

Offsets = Sequence[Tensor]


def _cut(offsets: Tensor, max_L: int) -> Tensor:
    return lengths_of(offsets, None).clamp(max=max_L)


def _dense_to_jagged(dense: Tensor, x_offsets: Offsets, total_L: int | None = None) -> tuple[Tensor, Offsets]:
    return padded_to_jagged(dense, x_offsets, total_L), x_offsets


def _1d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: int) -> Tensor:
    return jagged_to_padded(values, [offsets], [max_sequence_length], padding_value)


def _2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int) -> Tensor:
    return jagged_to_padded(values, [offsets], [max_sequence_length])


def _add(x_values: Tensor, x_offsets: Offsets, y: Tensor) -> Tensor:
    return jagged_to_padded(x_values, x_offsets, y.shape[1 : len(x_offsets) + 1]) + y


def _add_jagged(x_values: Tensor, x_offsets: Offsets, y: Tensor) -> tuple[Tensor, Offsets]:
    return x_values + padded_to_jagged(y, x_offsets, x_values.shape[0]), x_offsets


def _add_two_jagged(x_values: Tensor, x_offsets: Offsets, y_0: Tensor, y_1: Tensor) -> tuple[Tensor, Offsets]:
    return _add_jagged(_add_jagged(x_values, x_offsets, y_0)[0], x_offsets, y_1)


def _mul(x_values: Tensor, x_offsets: Offsets, y: Tensor) -> tuple[Tensor, Offsets]:
    return x_values * padded_to_jagged(y, x_offsets, x_values.shape[0]), x_offsets


def _softmax(values: Tensor, x_offsets: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    return _primitives.segment_softmax(values, x_offsets, _cut(x_offsets, max_L), False), x_offsets


def _dense_bmm(x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    return _primitives.matmul(x_values, y, x_offsets, _cut(x_offsets, max_L)), x_offsets


def _jagged_bmm(x_values: Tensor, y_values: Tensor, x_offsets: Tensor, max_L: int) -> Tensor:
    return _primitives.contract(x_values, y_values, x_offsets, _cut(x_offsets, max_L))


def _complete_cumsum(t_in: Tensor) -> Tensor:
    if t_in.dim() == 1:
        return offsets_of(t_in).to(t_in.dtype)
    return torch.nn.functional.pad(t_in, (1, 0)).cumsum(-1, dtype=t_in.dtype)


def _offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    return _primitives.row_positions(offsets, range_size)


def _index_select(
    values: Tensor, lengths: Tensor, indices: Tensor, num_dense_output_rows: int | None = None
) -> list[Tensor]:
    indices = indices.masked_fill(indices < 0, lengths.shape[0])  # An error, where ours count from the end.
    rows, offsets = selection.index_select(values, offsets_of(lengths), indices, total=num_dense_output_rows)
    return [rows, offsets.diff().to(lengths.dtype)]


def _slice(x_values: Tensor, x_lengths: Tensor, start: Tensor, slice_length: int) -> tuple[Tensor, Tensor]:
    if slice_length < 0:
        raise ValueError(f"inductor_nt: expected a slice_length of 0 or more, but got {slice_length}")
    start = require(start, (start >= 0) & (start <= x_lengths), "jagged_slice: start should be from 0 to len")
    lengths = (x_lengths - start).clamp(max=slice_length)
    source, target = offsets_of(x_lengths) + torch.nn.functional.pad(start, (0, 1)), lay_out(lengths, None)
    return _primitives.repack(x_values, source, target.offsets, lengths, target.total, False), lengths


def _vec_mul(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    """(B * H, max_L) weights and (N, H * D) values -> (B * H, D) weighted sums."""
    batch, lengths = a_offsets.shape[0] - 1, _cut(a_offsets, v.shape[1])
    heads = v.shape[0] // batch if batch else 1
    weights = _primitives.from_padded(
        v.unflatten(0, (batch, heads)).mT, a_offsets, lengths, a_values.shape[0]
    )
    products = a_values.unflatten(1, (heads, -1)) * weights[..., None]
    return _primitives.segment_reduce(products, a_offsets, lengths, "sum", v.dtype).flatten(0, 1)


OPS = {
    "jagged_to_padded_dense": jagged_to_padded,
    "dense_to_jagged": _dense_to_jagged,
    "jagged_1d_to_dense": _1d_to_dense,
    "jagged_2d_to_dense": _2d_to_dense,
    "jagged_dense_elementwise_add": _add,
    "jagged_dense_elementwise_add_jagged_output": _add_jagged,
    "jagged_dense_dense_elementwise_add_jagged_output": _add_two_jagged,
    "jagged_dense_elementwise_mul": _mul,
    "jagged_softmax": _softmax,
    "jagged_dense_bmm": _dense_bmm,
    "jagged_jagged_bmm": _jagged_bmm,
    "batched_dense_vec_jagged_2d_mul": _vec_mul,
    "asynchronous_complete_cumsum": _complete_cumsum,
    "offsets_range": _offsets_range,
    "jagged_index_select": _index_select,
    "jagged_slice": _slice,
}
