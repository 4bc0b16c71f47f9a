"""The table of ops: which dims of each operand an op carries to its result, position by position.

A linear layer carries all dims but the last, so it can run on any subset of their positions. An op with no row
here may read anything. The same rows say where a mask's dims go, what runs packed, and how far padding spreads.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from .nodes import arguments, aten, first, has_tag, is_size, is_tensor, op_of, operands, ops, rank, value
from .normalise import einsum_labels

# For each dim of an operand, its dim in the result, or None if the op reads across it.
Dims = tuple[int | None, ...]

COPIES = ops("alias clone contiguous to _to_copy detach lift_fresh_copy")
RESHAPES = ops("view reshape _unsafe_view flatten unflatten squeeze unsqueeze ravel")
PERMUTES = ops("permute transpose swapaxes swapdims t mT numpy_T movedim moveaxis")
SPLITS = ops("split split_with_sizes chunk unbind")
PICKS = ops("slice select narrow index index_select gather take_along_dim") | SPLITS
# They only move elements about.
MOVES = (
    PICKS
    | RESHAPES
    | PERMUTES
    | ops("expand cat stack flip roll pad constant_pad_nd repeat repeat_interleave")
)
MATMULS = ops("matmul mm bmm")
SOFTMAXES = ops("softmax _softmax _safe_softmax")
LOSSES = ops("cross_entropy_loss nll_loss_nd nll_loss")
SDPA = aten.scaled_dot_product_attention
PRODUCTS = MATMULS | ops("linear addmm baddbmm einsum scaled_dot_product_attention")
# These lack the tag in some release.
_POINTWISE = COPIES | ops(
    "where masked_fill dropout gelu silu relu relu6 leaky_relu elu selu celu mish softplus hardtanh hardswish "
    "hardsigmoid log_sigmoid threshold rsub floor_divide true_divide multiply divide subtract square clip "
    "__and__ __or__ __xor__ rand_like randn_like zeros_like ones_like full_like copy_ type_as polar complex "
    "real imag conj _conj resolve_conj special_erf special_expit isfinite isclose"
)
_ALONG_DIMS = (
    SOFTMAXES
    | SPLITS
    | ops(
        "slice select narrow cat stack flip roll index_select repeat_interleave glu log_softmax _log_softmax "
        "sum nansum mean prod amax amin max min argmax argmin any all var std var_mean std_mean logsumexp norm "
        "linalg_vector_norm linalg_norm cumsum cumprod logcumsumexp cummax cummin sort argsort topk"
    )
)


def is_pointwise(node: Node) -> bool:
    if op_of(node) in (aten.max, aten.min):
        return len(operands(node)) == 2
    return op_of(node) in _POINTWISE or has_tag(node, torch.Tag.pointwise)


def is_random(node: Node) -> bool:
    return has_tag(node, torch.Tag.nondeterministic_seeded)


def is_reshape(node: Node) -> bool:
    return op_of(node) in RESHAPES and node.target is not aten.view.dtype


def carries(node: Node) -> list[Dims] | None:
    """One entry for each of ``operands(node)``. Reshapes, which regroup dims, have none: see `axes`."""
    if node.op != "call_function" or not is_tensor(node) or not all(map(is_tensor, operands(node))):
        return None
    if any(value(x).device != value(node).device and rank(x) > 0 for x in operands(node)):
        return None
    if is_pointwise(node) or op_of(node) is aten.expand:
        return (
            [_broadcast(x, node) for x in operands(node)] if node.target is not aten.where.default else None
        )
    rule = _along_dims if op_of(node) in _ALONG_DIMS else _RULES.get(op_of(node))
    return rule(node) if rule else None


def _broadcast(operand: Node, node: Node) -> Dims:
    return tuple(range(rank(node) - rank(operand), rank(node)))


def _except(operand: Node, dims: Iterable[int]) -> Dims:
    read = {dim % max(rank(operand), 1) for dim in dims}
    return tuple(None if dim in read else dim for dim in range(rank(operand)))


def _whole(operand: Node) -> Dims:
    return (None,) * rank(operand)


def _along_dims(node: Node) -> list[Dims] | None:
    given, x = arguments(node), first(node)
    named = given.get("dim", given.get("dims"))
    if named is None or named == []:
        return [_whole(operand) for operand in operands(node)]
    count = max(rank(x), rank(node), 1)
    dims = {dim % count for dim in (named if isinstance(named, (list, tuple)) else [named])}
    others = [dim for dim in range(count) if dim not in dims]
    if rank(node) > rank(x):
        own: Dims = tuple(others)
    else:
        own = tuple(
            None if d in dims else d if rank(node) == rank(x) else others.index(d) for d in range(rank(x))
        )
    if op_of(node) in (aten.cat, aten.stack):
        return [own] * len(operands(node)) if all(rank(part) == rank(x) for part in operands(node)) else None
    return [own, *map(_whole, operands(node)[1:])]


def _scatter_into(node: Node) -> list[Dims]:
    whole, part = operands(node)
    own = _except(whole, [arguments(node)["dim"]])
    return [own, own if rank(part) == rank(whole) else tuple(dim for dim in own if dim is not None)]


def _last_dims(count: Callable[[Node], int]) -> Callable[[Node], list[Dims]]:
    def rule(node: Node) -> list[Dims]:
        x, *weights = operands(node)
        return [_except(x, range(-count(node), 0)), *map(_whole, weights)]

    return rule


def _permute(node: Node) -> list[Dims]:
    """Learnt by permuting a tensor whose sizes name its dims."""
    named = torch.empty([dim + 2 for dim in range(rank(node))], device="meta")
    sizes = list(node.target(named, *node.args[1:], **node.kwargs).shape)  # type: ignore[operator]
    return [tuple(sizes.index(dim + 2) for dim in range(rank(node)))]


def _matmul(node: Node) -> list[Dims]:
    *added, a, b = operands(node)
    lead = rank(node) - (rank(a) > 1) - (rank(b) > 1)
    left = (*range(lead - rank(a) + 2, lead), lead, None) if rank(a) > 1 else (None,)
    right = (*range(lead - rank(b) + 2, lead), None, rank(node) - 1) if rank(b) > 1 else (None,)
    return [*(_broadcast(x, node) for x in added), left, right]


def _einsum(node: Node) -> list[Dims] | None:
    if (labels := einsum_labels(node)) is None:
        return None
    return [tuple(labels[1].index(x) if x in labels[1] else None for x in own) for own in labels[0]]


def _attention(node: Node) -> list[Dims] | None:
    if any(rank(x) != rank(node) for x in operands(node)[:3]):
        return None
    query, key, _, *mask = operands(node)
    keys = _except(key, [-1, -2, *([-3] if arguments(node).get("enable_gqa") else [])])
    return [_except(query, [-1]), keys, keys, *((*_broadcast(x, node)[:-1], None) for x in mask)]


def _gather(node: Node) -> list[Dims]:
    """Off its dim, the index may be shorter than the tensor."""
    x, index = operands(node)
    dim = arguments(node)["dim"]
    if dim is None:
        return [_whole(x), _whole(index)]
    shorter = [d for d in range(rank(x)) if not is_size(value(x).shape[d], value(index).shape[d])]
    return [_except(x, [dim, *shorter]), _except(index, shorter if op_of(node) is not aten.gather else [])]


def indexed_dims(node: Node) -> tuple[dict[int, Node], int]:
    """For ``x[...]`` with tensors: the index of each dim that has one, and where the result puts their dims."""
    indices = {dim: index for dim, index in enumerate(arguments(node)["indices"]) if index is not None}
    return indices, min(indices) if max(indices) - min(indices) == len(indices) - 1 else 0


def _index(node: Node) -> list[Dims] | None:
    (indices, start), x = indexed_dims(node), first(node)
    if any(value(index).dtype in (torch.bool, torch.uint8) for index in indices.values()):
        return None
    stop = start + max(map(rank, indices.values()))
    free = iter([*range(start), *range(stop, rank(node))])
    own = tuple(None if dim in indices else next(free) for dim in range(rank(x)))
    return [own, *(tuple(range(stop - rank(index), stop)) for index in indices.values())]


def _pad(node: Node) -> list[Dims] | None:
    widths = arguments(node)["pad"]
    dims = [-1 - place // 2 for place, width in enumerate(widths) if not is_size(width, 0)]
    return [_except(first(node), dims)] if arguments(node).get("mode", "constant") == "constant" else None


def _repeat(node: Node) -> list[Dims]:
    counts = arguments(node)["repeats"]
    return [tuple(dim if is_size(counts[dim], 1) else None for dim in _broadcast(first(node), node))]  # type: ignore[index]


def _loss(node: Node) -> list[Dims] | None:
    scores, target, *weight = operands(node)
    if value(target).is_floating_point() or rank(scores) < 2:
        return None
    if rank(node) == 0:
        return [_whole(x) for x in operands(node)]
    return [(0, None, *range(1, rank(node))), _except(target, []), *map(_whole, weight)]


def _getitem(node: Node) -> list[Dims] | None:
    parent = carries(first(node))
    return [tuple(dim if dim in parent[0] else None for dim in range(rank(node)))] if parent else None


def _embedding(node: Node) -> list[Dims] | None:
    table, ids = operands(node)
    # The frequencies would count padded positions.
    return None if arguments(node)["scale_grad_by_freq"] else [_whole(table), _except(ids, [])]


def _normalised(node: Node) -> int:
    return len(arguments(node)["normalized_shape"])


_RULES: dict[Any, Callable[[Node], list[Dims] | None]] = {
    **dict.fromkeys(PERMUTES, _permute),
    **dict.fromkeys(MATMULS | ops("addmm baddbmm"), _matmul),
    **dict.fromkeys(LOSSES, _loss),
    **dict.fromkeys(ops("layer_norm rms_norm"), _last_dims(_normalised)),
    **dict.fromkeys(ops("linear view_as_complex"), _last_dims(lambda node: 1)),
    **dict.fromkeys(ops("one_hot view_as_real"), _last_dims(lambda node: 0)),
    **dict.fromkeys(ops("pad constant_pad_nd"), _pad),
    **dict.fromkeys(ops("gather take_along_dim"), _gather),
    **dict.fromkeys(ops("slice_scatter select_scatter"), _scatter_into),
    aten.embedding: _embedding,
    aten.einsum: _einsum,
    aten.index: _index,
    aten.repeat: _repeat,
    SDPA: _attention,
    operator.getitem: _getitem,
}
