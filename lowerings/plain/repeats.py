"""``repeat_interleave`` with a tensor of repeats.

ATen numbers the rows of the result and indexes with those numbers, so its gradient is an indexed add. The
numbers are row ids, indexing with them is a broadcast, and the add is a sum over each sequence, with no atomics.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from inductor_nt import _primitives
from inductor_nt._kernels.launch import Decline
from inductor_nt._layout.dtypes import accumulator

from ..passes.fx_nodes import fake, named_arguments
from .rewriting import FLOATS, INDICES, check_operands, inline, offsets_filling, replace

aten = torch.ops.aten

_BAD_REPEATS = "repeat_interleave(): repeats must not be negative, and must add up to output_size"


def rewrite(node: Node) -> None:
    repeats, total = (named_arguments(node)[name] for name in ("repeats", "output_size"))
    if total is None:
        raise Decline("without output_size, the size of its result is read from the device")
    check_operands(repeats=(repeats, INDICES), output=(node, INDICES))
    if fake(repeats).dim() != 1:
        raise Decline("repeats is not 1-D")
    for twin in list(repeats.users):  # Inference graphs get no CSE, and a softmax has two.
        if (
            twin.target is node.target
            and (twin.args, twin.kwargs) == (node.args, node.kwargs)
            and twin > node
        ):
            twin.replace_all_uses_with(node)
    offsets = inline(node, offsets_filling, lengths=repeats, total=total, message=_BAD_REPEATS)
    for user in list(node.users):
        _rewrite_user(user, node, offsets)
    replace(node, _row_ids, offsets=offsets, total=total, dtype=fake(node).dtype)


def _rewrite_user(user: Node, ids: Node, offsets: Node) -> None:
    if user.target not in (aten.index.Tensor, aten.index_put.default, aten.index_add.default):
        return
    given, total = named_arguments(user), named_arguments(ids)["output_size"]
    dense = given["self"]
    indices = given.get("indices") or [None] * (given["dim"] % max(fake(dense).dim(), 1)) + [given["index"]]
    dim = len(indices) - 1
    if (
        list(indices) != [None] * dim + [ids]
        or fake(dense).dim() <= dim
        or fake(dense).device != fake(ids).device
    ):
        return
    if not statically_known_true(sym_eq(fake(dense).shape[dim], fake(offsets).shape[0] - 1)):
        return
    common = {"dense": dense, "offsets": offsets, "total": total, "dim": dim}
    if user.target is aten.index.Tensor:
        if fake(user).is_contiguous():  # Later views rely on its strides.
            replace(user, _broadcast, **common)
    elif fake(dense).dtype in FLOATS and given.get("accumulate", given.get("alpha") == 1):
        replace(user, _add_sums, values=given.get("values") or given["source"], **common)


def _row_ids(offsets: Tensor, total: int, dtype: torch.dtype) -> Tensor:
    return _primitives.row_ids(offsets, None, total).to(dtype)


def _broadcast(dense: Tensor, offsets: Tensor, total: int, dim: int) -> Tensor:
    return _primitives.broadcast(dense.movedim(dim, 0), offsets, None, total).movedim(0, dim).contiguous()


def _add_sums(dense: Tensor, values: Tensor, offsets: Tensor, total: int, dim: int) -> Tensor:
    rows = values.to(dense.device).expand(*dense.shape[:dim], total, *dense.shape[dim + 1 :]).movedim(dim, 0)
    sums = _primitives.segment_reduce(rows, offsets, None, "sum", accumulator(dense.dtype))
    return (dense + sums.movedim(0, dim)).to(dense.dtype)
