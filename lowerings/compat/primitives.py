"""Generated code for our primitives. Without it they run their eager kernels."""

from __future__ import annotations

from typing import Any

from inductor_nt._plugin.patches import Patch
from inductor_nt._plugin.undo import UndoLog

from ..primitives import attention, gathers, matmul, padding, reductions
from ._shared import LOWERING_TABLE, read_by


def _install(log: UndoLog, owner: Any, name: str) -> None:
    for module in (padding, gathers, reductions, matmul, attention):
        module.install(log)


FEATURES = {
    "jagged kernels": [
        Patch(
            LOWERING_TABLE,
            _install,
            "Each primitive becomes Inductor IR.",
            reads=read_by("ir/*.py", "primitives/**/*.py", "segment/*.py", "codegen/**/*.py"),
        )
    ]
}
