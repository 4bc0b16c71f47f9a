"""Both products in plain ATen ops: O(N), with no host sync."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._layout.dtypes import accumulator
from ..._layout.rows import take_rows
from ..._layout.sequences import Sequences
from ..padding import packed
from ..reduce.aten import sum_


class _Tiles(NamedTuple):
    """Sequences cut into tiles of one height, so that ``bmm`` takes them all at once, with no sync.

    Sequence b starts at tile ``starts[b] // height + b``. With the mean length as the height there are at
    most 2B tiles, and they hold at most 2N + B rows.
    """

    height: int
    first: Tensor  # B + 1 offsets: each sequence's tiles.
    owner: Tensor  # Each tile's sequence.
    rows: Tensor
    filled: Tensor

    @staticmethod
    def cut(sequences: Sequences) -> _Tiles:
        starts, ends = sequences.bounds()
        batch, total, device = sequences.batch, sequences.total, sequences.device
        height = -(-total // batch)
        tiles = torch.arange(total // height + batch, device=device)
        first = starts // height + tiles[:batch]
        owner = torch.searchsorted(first, tiles, right=True).sub_(1).clamp_(min=0)
        position = ((tiles - first[owner]) * height)[:, None] + torch.arange(height, device=device)
        rows = starts[owner, None] + position
        filled = (position >= 0) & (rows < ends[owner, None])
        return _Tiles(height, torch.cat([first, tiles[-1:] + 1]), owner, rows.flatten(), filled.flatten())

    def take(self, values: Tensor) -> Tensor:
        """(N, *heads, K) -> (tiles, *heads, height, K)"""
        return take_rows(values, self.rows, self.filled).unflatten(0, (-1, self.height)).movedim(1, -2)


def _product(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left @ right


def _packed_matmul(values: Tensor, dense: Tensor, sizes: Tensor) -> Tensor | None:
    """None for many short sequences among a few long ones."""
    total, batch, longest = values.shape[0], sizes.shape[0], int(sizes.max())
    if values.dim() == 2 and total * max(dense.shape[1:]) >= packed.WORTH_A_TURN * batch:
        result, split = values.new_empty(total, dense.shape[-1]), sizes.tolist()
        for rows, matrix, into in zip(values.split(split), dense, result.split(split)):
            torch.mm(rows, matrix, out=into)
        return result
    if batch * longest <= 3 * total:  # Padding is cheap, and copies no matrix.
        product = packed.to_padded(values, sizes, longest, 0).movedim(1, -2) @ dense
        return packed.from_padded(product.movedim(-2, 1), sizes, total).contiguous()
    return None


def matmul(sequences: Sequences, values: Tensor, dense: Tensor) -> Tensor:
    if values.numel() == 0 or dense.numel() == 0:
        sequences.bounds()
        return values.new_zeros(*values.shape[:-1], dense.shape[-1])
    if (sizes := sequences.packed_sizes()) is not None:
        with torch.autocast("cpu", enabled=False):
            if (result := _packed_matmul(values, dense, sizes)) is not None:
                return result
    (ids, position, inside), tiles = (
        sequences.locate(),
        sequences.once("tiles", lambda: _Tiles.cut(sequences)),
    )
    product = _product(tiles.take(values), dense.index_select(0, tiles.owner))
    return take_rows(product.movedim(-2, 1).flatten(0, 1), tiles.first[ids] * tiles.height + position, inside)


def contract(sequences: Sequences, left: Tensor, right: Tensor) -> Tensor:
    if 0 in (left.numel(), right.numel(), sequences.batch):
        sequences.bounds()
        return left.new_zeros(sequences.batch, *left.shape[1:], right.shape[-1])
    tiles, wide = sequences.once("tiles", lambda: _Tiles.cut(sequences)), accumulator(left.dtype)
    partial = _product(tiles.take(left).to(wide).mT, tiles.take(right).to(wide))
    return sum_(Sequences(tiles.first, None, partial.shape[0]), partial).to(left.dtype).contiguous()
