"""Which attention weights are dropped.

The choice is a hash of (seed, head, row of the query, position of the key in its sequence). So the
primitive is a pure function, its backward needs no stored mask, and every back end drops the same weights,
whatever its tiles. The kernels repeat `_mix` and `weights`.
"""

from __future__ import annotations

import torch
from torch import Tensor

# A weight is kept if the top 24 bits of its hash are at least `threshold`.
LEVELS = 1 << 24


def new_seed(device: torch.device) -> Tensor:
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)


def threshold(dropout_p: float) -> int:
    return round(dropout_p * LEVELS)


def gain(dropout_p: float) -> float:
    """The factor on the weights that are kept."""
    return LEVELS / max(LEVELS - threshold(dropout_p), 1)


def weights(
    seed: Tensor,
    dropout_p: float,
    rows: Tensor,
    heads: int,
    keys: int,
    dtype: torch.dtype,
    first_key: int = 0,
) -> Tensor:
    """0 or 1 / (1 - p) for each (sequence, head, query, key), given `rows` for each (sequence, query)."""
    head = torch.arange(heads, dtype=torch.int32, device=seed.device)[:, None]
    position = torch.arange(first_key, keys, dtype=torch.int32, device=seed.device)
    stream = _mix((_mix(rows.int()[:, None] ^ seed[0]) + head) ^ seed[1])
    bits = _mix(stream[..., None] ^ (position * 0x3C6EF35F))
    return (_shift(bits, 8) >= threshold(dropout_p)).to(dtype).mul_(gain(dropout_p))


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit words in which every input bit reaches every high output bit. Overwrites `x`."""
    x ^= _shift(x, 16)
    x *= 0x21F0AAAD
    x ^= _shift(x, 15)
    x *= 0x735A2D97
    return x


def _shift(x: Tensor, bits: int) -> Tensor:
    """The right shift of an unsigned word, on int32."""
    return (x >> bits).bitwise_and_((1 << (32 - bits)) - 1)
