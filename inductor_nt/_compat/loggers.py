"""Calls to a logger inside an unpadded model.

Dynamo breaks the graph at each, and a padded position that is read after a break costs the graph before it its
packing. Models log right before their loss, so we have Dynamo make such a call after the graph instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.misc import DebuggingVariable

from .._plugin.changes import wrap
from .._plugin.patches import Patch
from .._unpad.call import Call

# Prefixes, because libraries add methods such as `warning_once`.
_MESSAGES = ("debug", "info", "warn", "error", "critical")


def _log_later(stock: Callable[..., Any], logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    # Dynamo would lose keywords, and a tensor may be written to before the graph ends.
    is_plain = not kwargs and all(isinstance(arg, ConstantVariable) for arg in args)
    if is_plain and name.startswith(_MESSAGES) and logger.source is not None and Call.current().keeps:
        method = DebuggingVariable(getattr(logger.value, name), source=AttrSource(logger.source, name))
        return method.call_function(tx.output.root_tx, args, kwargs)  # Only the root's calls are made.
    return stock(logger, tx, name, args, kwargs)


FEATURES = {
    "loggers under unpad": [
        Patch(
            "torch._dynamo.variables.misc.LoggingLoggerVariable.call_method",
            wrap(_log_later),
            "A message with no tensor in it is logged after the graph, which it would otherwise break.",
            reads=["torch._dynamo.variables.misc.DebuggingVariable: call_function"],
        )
    ]
}
