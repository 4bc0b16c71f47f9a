"""Attention on plain ``(values, offsets)``: autocast and randomness around the primitive."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._layout.dtypes import autocast_operand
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
    query, key, value = autocast_operand(query), autocast_operand(key), autocast_operand(value)
    if not _wants_flash(query.device):  # No other kernel uses the hints.
        max_seqlen = key_max_seqlen = None
    seed = dropout.new_seed(query.device) if dropout_p > 0 else None
    layout = offsets, lengths, key_offsets, key_lengths
    return primitive.attention(
        query, key, value, *layout, seed, max_seqlen, key_max_seqlen, is_causal, scale, dropout_p
    )[0]


def _wants_flash(device: torch.device) -> bool:
    """Decided above the primitive, because a compiled graph keeps no trace of ``sdpa_kernel``."""
    switches = torch.backends.cuda
    if device.type != "cuda" or not switches.flash_sdp_enabled():
        return False
    is_only_choice = not (switches.math_sdp_enabled() or switches.mem_efficient_sdp_enabled())
    # The flash kernel does not use Hopper's matrix instructions, so there ours is faster.
    return is_only_choice or not torch.cuda.is_available() or torch.cuda.get_device_capability(device)[0] != 9


# What ``torch.compiler.assume_constant_result`` does, without its slow import of Dynamo.
_wants_flash._dynamo_marked_constant = True  # type: ignore[attr-defined]
