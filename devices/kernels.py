"""A kernel as plain data. Intel's Triton cannot share a process with the usual one, so it gets them as JSON."""

from __future__ import annotations

import hashlib
import json
from typing import Any, NamedTuple


class Spec(NamedTuple):
    kind: str  # Its template, or "inductor" for one that Inductor wrote around our Pointwise IR.
    module: str  # Python source, whose last function is the kernel.
    name: str
    signature: dict[str, str]
    constants: dict[str, Any]
    aligned: list[int]  # The arguments that are multiples of 16.
    options: dict[str, Any]

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()


class Built(NamedTuple):
    shared: int = 0  # Bytes of local memory for one program.
    spilled: int = 0  # Bytes for one hardware thread, which on Intel's GPUs is a whole sub-group.
    error: str | None = None
