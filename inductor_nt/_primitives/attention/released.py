"""The operators that earlier exported programs hold, in terms of today's. Their schemas never change."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..library import LIBRARY
from . import op
from .call import Backward, Call

_OPTIONS = (
    "Tensor offsets, Tensor? lengths, Tensor? key_offsets, Tensor? key_lengths, Tensor? seed, "
    "SymInt? max_seqlen, SymInt? key_max_seqlen, bool is_causal, float? scale, float dropout_p"
)


def _call(*arguments: Any) -> Call:
    *tensors, max_seqlen, key_max_seqlen, is_causal, scale, dropout_p = arguments
    window = None, 0 if is_causal else None
    return Call._make(
        [*tensors, [], [], "", max_seqlen, key_max_seqlen, *window, False, True, scale, dropout_p]
    )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Its lse has no gradient, and is 0 for a query that sees nothing."""
    out, lse = op.attention(*_call(*arguments))
    return out, lse.detach().masked_fill(lse == -torch.inf, 0)


def _backward(grad_out: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(op.attention_backward(*Backward(grad_out, None, out, lse, []), *_call(*arguments)))


for _schema, _kernel in {
    f"attention(Tensor query, Tensor key, Tensor value, {_OPTIONS}) -> (Tensor out, Tensor lse)": _forward,
    "attention_backward(Tensor grad_out, Tensor out, Tensor lse, Tensor query, Tensor key, Tensor value, "
    f"{_OPTIONS}) -> (Tensor, Tensor, Tensor)": _backward,
}.items():
    LIBRARY.impl(
        LIBRARY.define(_schema, tags=(torch.Tag.pt2_compliant_tag,)), _kernel, "CompositeImplicitAutograd"
    )
