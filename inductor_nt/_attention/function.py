"""Attention on plain ``(values, offsets)``: autocast and randomness around the primitive."""

from __future__ import annotations

import torch
from torch import Tensor

from . import dropout, primitive


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    *,
    lengths: Tensor | None = None,
    max_seqlen: int | None = None,
    key_offsets: Tensor | None = None,
    key_lengths: Tensor | None = None,
    key_max_seqlen: int | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """``F.scaled_dot_product_attention`` within each sequence.

    Args:
        query: (N, heads, D).
        key: (M, key_heads, D), where `key_heads` divides `heads`.
        value: (M, key_heads, E).
        offsets, lengths: the sequences of `query`.
        key_offsets, key_lengths: the sequences of `key` and `value`, if they are not those of `query`.
        max_seqlen, key_max_seqlen: hints that can select a faster kernel. They never change the meaning.
        dropout_p: the probability of dropping each attention weight.
        is_causal: whether query i of a sequence sees only its keys 0 to i.
        scale: the factor on the scores, ``D ** -0.5`` by default.

    Returns:
        (N, heads, E). Rows outside every sequence, and rows whose sequence has no keys, are 0.
    """
    device = query.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        query, key, value = (
            x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x
            for x in (query, key, value)
        )
    # Only PyTorch's flash kernel uses the hints. Its switch is read here because a compiled graph
    # keeps no trace of `sdpa_kernel`.
    if device != "cuda" or not torch.backends.cuda.flash_sdp_enabled():
        max_seqlen = key_max_seqlen = None
    seed = dropout.new_seed(query.device) if dropout_p > 0 else None
    layout = offsets, lengths, key_offsets, key_lengths
    return primitive.attention(
        query, key, value, *layout, seed, max_seqlen, key_max_seqlen, is_causal, scale, dropout_p
    )[0]
