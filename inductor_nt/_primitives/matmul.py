"""Matrix products with a jagged operand. Their gradients are written in one another."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layout import packed
from .._layout.checks import check_dense, check_jagged, checked_bounds
from .._layout.dtypes import accumulator
from .._layout.rows import take_rows
from .._layout.sequences import locate
from . import reduce_eager
from .kernels import HALF_OR_SINGLE, kernels_for
from .library import define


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
    def cut(offsets: Tensor, lengths: Tensor | None, total: int) -> _Tiles:
        starts, ends = checked_bounds(offsets, lengths, total)
        batch, device = starts.shape[0], starts.device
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


def _check_operands(left: Tensor, right: Tensor, shapes: list[tuple[int, int]], ranks_match: bool) -> None:
    def message() -> str:
        return f"inductor_nt: cannot multiply operands of shapes {tuple(left.shape)} and {tuple(right.shape)}"

    torch._check_value(ranks_match, message)
    for expected, given in shapes:
        torch._check_value(expected == given, message)
    if left.dtype != right.dtype:
        raise TypeError(
            f"inductor_nt: expected operands of one dtype, but got {left.dtype} and {right.dtype}"
        )


def _matmul_fake(values: Tensor, dense: Tensor, offsets: Tensor, lengths: Tensor | None) -> Tensor:
    check_jagged(values, offsets, lengths, min_dim=2)
    check_dense("the dense operand", dense, offsets, lengths, min_dim=3)
    shapes = list(zip(values.shape[1:], dense.shape[1:]))
    _check_operands(values, dense, shapes, dense.dim() == values.dim() + 1)
    return values.new_empty(*values.shape[:-1], dense.shape[-1])


def _matmul(values: Tensor, dense: Tensor, offsets: Tensor, lengths: Tensor | None) -> Tensor:
    shape = _matmul_fake(values, dense, offsets, lengths).shape
    if kernels := kernels_for(offsets, values, dense, dtypes=HALF_OR_SINGLE):
        return kernels.matmul(values, dense, offsets, lengths)
    if values.numel() == 0 or dense.numel() == 0:
        checked_bounds(offsets, lengths, values.shape[0])
        return values.new_zeros(shape)
    if (sizes := packed.sizes_of(offsets, lengths, values.shape[0])) is not None:
        with torch.autocast("cpu", enabled=False):
            if (result := packed.matmul(values, dense, sizes)) is not None:
                return result
    ids, position, inside = locate(offsets, lengths, values.shape[0])
    tiles = _Tiles.cut(offsets, lengths, values.shape[0])
    product = _product(tiles.take(values), dense.index_select(0, tiles.owner))
    return take_rows(product.movedim(-2, 1).flatten(0, 1), tiles.first[ids] * tiles.height + position, inside)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    left, right, offsets, lengths = inputs
    ctx.save_for_backward(
        left if right.requires_grad else None, right if left.requires_grad else None, offsets, lengths
    )


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, dense, *layout = ctx.saved_tensors
    return (
        None if dense is None else matmul(grad, dense.mH, *layout),
        None if values is None else contract(values.conj(), grad, *layout),
        None,
        None,
    )


# (N, *heads, K) @ (B, *heads, K, E) -> (N, *heads, E): each row times its sequence's matrix.
matmul = define(
    "matmul(Tensor values, Tensor dense, Tensor offsets, Tensor? lengths) -> Tensor",
    eager=_matmul,
    fake=_matmul_fake,
    save=_save,
    backward=_matmul_backward,
)


def _contract_fake(left: Tensor, right: Tensor, offsets: Tensor, lengths: Tensor | None) -> Tensor:
    check_jagged(left, offsets, lengths, min_dim=2)
    check_jagged(right, offsets, lengths, min_dim=2)
    _check_operands(left, right, list(zip(left.shape[:-1], right.shape[:-1])), left.dim() == right.dim())
    return left.new_empty(offsets.shape[0] - 1, *left.shape[1:], right.shape[-1])


def _contract(left: Tensor, right: Tensor, offsets: Tensor, lengths: Tensor | None) -> Tensor:
    shape = _contract_fake(left, right, offsets, lengths).shape
    if kernels := kernels_for(offsets, left, right, dtypes=HALF_OR_SINGLE):
        return kernels.contract(left, right, offsets, lengths)
    if left.numel() == 0 or math.prod(shape) == 0:
        checked_bounds(offsets, lengths, left.shape[0])
        return left.new_zeros(shape)
    tiles, wide = _Tiles.cut(offsets, lengths, left.shape[0]), accumulator(left.dtype)
    partial = _product(tiles.take(left).to(wide).mT, tiles.take(right).to(wide))
    return reduce_eager.sum_(partial, tiles.first, None).to(left.dtype).contiguous()


def _contract_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, *layout = ctx.saved_tensors
    return (
        None if right is None else matmul(right.conj(), grad.mT, *layout),
        None if left is None else matmul(left.conj(), grad, *layout),
        None,
        None,
    )


# (N, *heads, K), (N, *heads, E) -> (B, *heads, K, E): for each sequence, left transposed times right.
contract = define(
    "contract(Tensor left, Tensor right, Tensor offsets, Tensor? lengths) -> Tensor",
    eager=_contract,
    fake=_contract_fake,
    save=_save,
    backward=_contract_backward,
)
