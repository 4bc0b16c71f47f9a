"""Operation counts for ``FlopCounterMode``, which would otherwise count attention as free.

They follow PyTorch's convention for dense attention: a causal mask saves nothing.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import flop_registry

from ..._layout.sequences import lengths_of
from ..._plugin.patches import Patches
from . import primitive


def install(patches: Patches) -> None:
    patches.set_item(flop_registry, primitive.attention.overloadpacket, _forward)
    patches.set_item(flop_registry, primitive.attention_backward.overloadpacket, _backward)


def _forward(query: Tensor, key: Tensor, value: Tensor, *options: Any, out_val: Any) -> int:
    return 2 * _scores(query, key, *options) * (query.shape[2] + value.shape[2])


def _backward(*args: Any, out_val: Any) -> int:
    query, key, value, *options = args[3:]
    return 2 * _scores(query, key, *options) * (3 * query.shape[2] + 2 * value.shape[2])


def _scores(query: Tensor, key: Tensor, *options: Any) -> int:
    offsets, lengths, key_offsets, key_lengths, *_ = options
    if offsets.is_meta or is_fake(offsets):  # With no lengths to read, take them to be equal.
        return query.shape[1] * query.shape[0] * key.shape[0] // torch.sym_max(offsets.shape[0] - 1, 1)
    queries = lengths_of(offsets, lengths).long()
    keys = queries if key_offsets is None else lengths_of(key_offsets, key_lengths)
    return query.shape[1] * int((queries * keys).sum())
