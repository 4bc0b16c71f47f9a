"""``nonzero`` and indexing by a mask, inside a loop of an unpadded model.

A break in a loop would leave its whole frame to eager code. So there Dynamo goes on, with a size that it does not know.
If the graph then turns out to be no loop over experts, Dynamo starts anew and breaks as usual.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.symbolic_convert import tls


def nonzero(mode: Any, is_ours: Callable[[Any], bool], run: Callable[[], Any]) -> Any:
    """`run` gives the fake result, and `is_ours` says whether a graph of Dynamo's goes to `unpad`."""
    root, shapes = getattr(tls, "current_tx", None), mode.shape_env
    if (
        not (root and shapes is root.output.shape_env and is_ours(root.output))
        or shapes.allow_dynamic_output_shape_ops
    ):
        return run()
    if hasattr(root.speculation_log, "needs_breaks") or not _is_in_loop(root.output.current_tx):
        return run()
    root.output.has_selections, settings = True, shapes.settings
    shapes.settings = dataclasses.replace(settings, allow_dynamic_output_shape_ops=True)
    try:
        return run()
    finally:
        shapes.settings = settings


def _is_in_loop(tx: Any) -> bool:
    at = tx.instruction_pointer
    jumps = (one for one in tx.instructions[at:] if one.target is not None) if at else ()
    return any(tx.indexof[jump.target] < at for jump in jumps)


def run_frame(stock: Callable[..., Any], root: Any) -> Any:
    """Whatever goes wrong with such a size, in Dynamo or in the rewrite, would not have with a break."""
    try:
        return stock(root)
    except Exception as error:
        if isinstance(error, RestartAnalysis) or not hasattr(root.output, "has_selections"):
            raise
    root.speculation_log.clear()
    root.speculation_log.needs_breaks = True
    raise RestartAnalysis(restart_reason="a size that depends on the data is read")
