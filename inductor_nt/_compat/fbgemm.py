"""FBGEMM's jagged ops, while a graph is being traced."""

from __future__ import annotations

from typing import Any

from torch._C import DispatchKey

from .._fbgemm import OPS
from .._plugin.patches import Patch
from .._plugin.undo import UndoLog

# Only the Python dispatcher reads these, and only tracing uses it. The last key serves inference mode.
_KEYS = (DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA, DispatchKey.CompositeImplicitAutograd)


def _decompose(log: UndoLog, ops: Any, namespace: str) -> None:
    for name, composite in OPS.items():
        if packet := getattr(getattr(ops, namespace), name, None):  # A build need not have them all.
            op = packet.default
            log.on_undo(op._dispatch_cache.clear)
            for key in _KEYS:
                log.set_item(op.py_kernels, key, composite)
            op._dispatch_cache.clear()


FEATURES = {
    "FBGEMM's jagged ops": [
        Patch(
            "torch.ops.fbgemm", _decompose, "Traced as our primitives, they fuse. Eager calls stay FBGEMM's."
        )
    ]
}
