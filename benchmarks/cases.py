"""The ops that are timed, each as NJT code, as padded code, and as the peers write it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .workloads import Batch

aten, fbgemm = torch.ops.aten, torch.ops.fbgemm


class Case(NamedTuple):
    operands: tuple[str, ...]  # As `Batch.shape` names them. Jagged ones arrive as NJTs.
    njt: Callable[..., Tensor]  # (batch, *operands)
    sequence: Callable[..., Tensor]  # (batch, *operands), on one sequence: the oracle, and the loop.
    moved: tuple[str, ...]  # What must be read or written once.
    moved_backward: tuple[str, ...] = ()
    jagged_result: bool = False
    padded: Callable[..., Tensor] | None = None  # (mask, *operands), with padded operands and result.
    peers: dict[str, Callable[..., Tensor]] = {}  # noqa: RUF012  (batch, *operands), on plain tensors.
    dense: Callable[..., Tensor] | None = None  # The same work with no sequences. Its result differs.
    hinted: bool = True
    on_njts: bool = True  # Or `njt` takes the plain values.
    dtype: torch.dtype | None = None  # Of the operands, if not the batch's.


def _pad(batch: Batch, rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 0, 0, batch.longest - len(rows)))


def _attend(x: Tensor, query: Tensor, dim: int) -> Tensor:
    return (x * (x * query).sum(-1, keepdim=True).softmax(dim)).sum(dim)


def _attend_padded(mask: Tensor, x: Tensor, query: Tensor) -> Tensor:
    return (x * (x * query).sum(-1, keepdim=True).masked_fill(~mask, -1e30).softmax(1)).sum(1)


def _segment_reduce(reduction: str) -> dict[str, Callable[..., Tensor]]:
    return {"segment_reduce": lambda b, v: torch.segment_reduce(v, reduction, offsets=b.offsets, unsafe=True)}


V, P = "values", "padded"

TO_PADDED = Case(
    (V,),
    lambda b, x: x.to_padded_tensor(0.0),
    _pad,
    (V, P),
    (V, V),
    peers={"fbgemm": lambda b, v: fbgemm.jagged_to_padded_dense(v, [b.offsets], [b.longest], 0.0)},
)
FROM_PADDED = Case(
    (P,),
    lambda b, p: aten._padded_dense_to_jagged_forward(p, [b.offsets], b.total),
    lambda b, p: p,
    (V, V),
    (V, P),
    jagged_result=True,
    peers={"fbgemm": lambda b, p: fbgemm.dense_to_jagged(p, [b.offsets], b.total)[0]},
)
SUM = Case(
    (V,),
    lambda b, x: x.sum(1),
    lambda b, s: s.sum(0),
    (V,),
    (V,),
    padded=lambda mask, x: (x * mask).sum(1),
    peers=_segment_reduce("sum"),
    dense=lambda v: v.sum(),
)

CASES = {
    "to_padded": TO_PADDED,
    "to_padded_mask": Case(
        (V,), lambda b, x: (x > 0).to_padded_tensor(0.0), lambda b, s: _pad(b, s > 0), (V, "bool padded")
    ),
    "from_padded": FROM_PADDED,
    "broadcast_add": Case(
        (V, "query"),
        lambda b, x, q: x + q,
        lambda b, s, q: s + q,
        (V, V),
        (V,),
        True,
        lambda mask, x, q: x + q,
    ),
    "sum": SUM,
    "sum_no_hint": SUM._replace(hinted=False, padded=None, peers={}),
    "mean": SUM._replace(
        njt=lambda b, x: x.mean(1),
        sequence=lambda b, s: s.mean(0),
        padded=lambda mask, x: (x * mask).sum(1) / mask.sum(1),
        peers=_segment_reduce("mean"),
    ),
    "sum_of_product": Case(
        (V, "others"), lambda b, x, y: (x * y).sum(1), lambda b, s, t: (s * t).sum(0), (V, V), (V, V, V, V)
    ),
    "amax": Case(
        (V,),
        lambda b, x: x.amax(1),
        lambda b, s: s.amax(0),
        (V,),
        (V, V),
        padded=lambda mask, x: x.masked_fill(~mask, -torch.inf).amax(1),
        peers=_segment_reduce("max"),
    ),
    "softmax": Case(
        (V,),
        lambda b, x: x.softmax(1),
        lambda b, s: s.softmax(0),
        (V, V),
        (V, V, V),
        True,
        lambda mask, x: x.masked_fill(~mask, -1e30).softmax(1),
        {"fbgemm": lambda b, v: fbgemm.jagged_softmax(v, b.offsets, b.longest)[0]},
        lambda v: v.softmax(1),
    ),
    "cumsum": Case(
        (V,),
        lambda b, x: x.cumsum(1),
        lambda b, s: s.cumsum(0),
        (V, V),
        (V, V),
        True,
        lambda mask, x: x.cumsum(1),
    ),
    "matmul": Case(
        (V, "matrix"),
        lambda b, x, w: x @ w,
        lambda b, s, w: s @ w,
        (V, "matrix", "product"),
        (V, V, "matrix", "matrix", "product"),
        True,
        lambda mask, x, w: x @ w,
        {
            "grouped_mm": lambda b, v, w: torch._grouped_mm(v, w, b.offsets[1:].int()),
            "fbgemm": lambda b, v, w: fbgemm.jagged_dense_bmm(v, b.offsets, w, b.longest)[0],
        },
        lambda v, w: v @ w[0],
    ),
    "target_attention": Case(
        (V, "query"),
        lambda b, x, q: _attend(x, q, 1),
        lambda b, s, q: _attend(s, q, 0),
        (V,),
        (V, V),
        padded=_attend_padded,
    ),
}
# The conversions in other dtypes, forward only.
for _name, _case in (("to_padded", TO_PADDED), ("from_padded", FROM_PADDED)):
    for _dtype in (torch.bool, torch.uint8, torch.bfloat16, torch.int64):
        CASES[f"{_name}_{str(_dtype).removeprefix('torch.')}"] = _case._replace(
            dtype=_dtype, moved_backward=(), peers={}
        )


def _fbgemm(like: Case, call: Callable[..., Tensor], **changes: Any) -> Case:
    return like._replace(njt=call, on_njts=False, padded=None, peers={}, dense=None, **changes)


def _weighted(batch: Batch, rows: Tensor, weights: Tensor) -> Tensor:
    return weights[: len(rows)] @ rows


_ROWS_AND_PADDED = Case((V, P), _pad, _pad, (V, V, V), (V, V, P), jagged_result=True)
# Code written for FBGEMM. "Stock" is that code compiled without the plugin.
FBGEMM_CASES = {
    **{
        f"fbgemm_{name}": _fbgemm(CASES[name], CASES[name].peers["fbgemm"])
        for name in ("to_padded", "from_padded", "softmax", "matmul")
    },
    "fbgemm_add": _fbgemm(
        _ROWS_AND_PADDED,
        lambda b, v, p: fbgemm.jagged_dense_elementwise_add_jagged_output(v, [b.offsets], p)[0],
        sequence=lambda b, s, p: s + p,
    ),
    "fbgemm_mul": _fbgemm(
        _ROWS_AND_PADDED,
        lambda b, v, p: fbgemm.jagged_dense_elementwise_mul(v, [b.offsets], p)[0],
        sequence=lambda b, s, p: s * p,
    ),
    "fbgemm_contract": _fbgemm(
        Case((V, "others"), _pad, lambda b, s, t: s.T @ t, (V, V), (V, V, V, V)),
        lambda b, v, u: fbgemm.jagged_jagged_bmm(v, u, b.offsets, b.longest),
    ),
    "fbgemm_vec_mul": _fbgemm(
        Case((V, "weights"), _pad, _weighted, (V,), (V, V)),
        lambda b, v, w: fbgemm.batched_dense_vec_jagged_2d_mul(w, v, b.offsets),
    ),
}
CASES |= FBGEMM_CASES


def bytes_moved(case: Case, batch: Batch, names: tuple[str, ...]) -> float:
    def size(name: str) -> Any:
        itemsize = 1 if name.startswith("bool ") else (case.dtype or batch.dtype).itemsize
        return batch.bytes(name.removeprefix("bool ")) * itemsize / batch.dtype.itemsize

    return sum(map(size, names))
