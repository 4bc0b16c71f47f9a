"""Operation counts for ``FlopCounterMode``, which would otherwise count attention as free.

They follow PyTorch's convention for dense attention: a mask saves nothing.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from ..._layout.sequences import lengths_of
from . import op
from .call import Call, split


def _forward(*arguments: Any, out_val: Any) -> int:
    call = Call(*arguments)
    return 2 * _scores(call) * (call.query.shape[2] + call.value.shape[2])


def _backward(*arguments: Any, out_val: Any) -> int:
    call, _ = split(arguments)
    return 2 * _scores(call) * (3 * call.query.shape[2] + 2 * call.value.shape[2])


def _scores(call: Call) -> int:
    rows, heads, _ = call.query.shape
    if call.offsets.is_meta or is_fake(call.offsets):  # With no lengths to read, take them to be equal.
        return heads * rows * call.key.shape[0] // torch.sym_max(call.offsets.shape[0] - 1, 1)
    queries = lengths_of(call.offsets, call.lengths)
    keys = queries if call.key_offsets is None else lengths_of(call.key_offsets, call.key_lengths)
    return heads * int((queries * keys).sum())


FLOPS = {op.attention.overloadpacket: _forward, op.attention_backward.overloadpacket: _backward}
