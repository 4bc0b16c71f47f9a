"""What the user is told."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

from ..._explain import is_users, source_line
from ..nodes import Note


def warn(message: str) -> None:
    """From the user's innermost line, which also takes the place of ``{line}``."""
    frame, level = sys._getframe(), 1
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    warnings.warn(f"inductor_nt.unpad: {message.replace('{line}', line)}", stacklevel=level)


# By the op of a note. Any other names an op of the model, which padding has reached.
_REMEDIES = {
    "graph": "Write that step in plain torch ops. Or put torch._dynamo.graph_break() after it, so that what follows can pack.",
    "fault": "That is a fault of inductor_nt. With its logger at level DEBUG you get the traceback, for a report.",
    "rnn": "If padding is not meant to count there, give the RNN a PackedSequence, from pack_padded_sequence.",
    "tangent": "Call the model outside dual_level where no tangent is wanted.",
    "limit": "Keep that from changing between calls, or raise the limit.",
    "mask": "Pass mask= with the name of a (B, S) argument, or with a function of the arguments that gives one.",
}
_MASK_IT = (
    "If padding is not meant to count there, mask it first: with 0 ahead of a sum or convolution, -inf ahead of a "
    "softmax or max, and the label -100 in a loss. If it is, only what follows can be packed."
)


def warn_of_padding(note: Note, breaks: Sequence[str]) -> None:
    where = source_line(note.stack_trace) or "{line}"
    remedy = _REMEDIES.get(note.op, _MASK_IT)
    lines = [f"all or part of this call ran padded, because {note.reason}, at {where}", remedy]
    warn("\n".join([*lines, *of_breaks(breaks), "inductor_nt.explain(model, ...) lists what stays padded."]))


def of_breaks(breaks: Sequence[str]) -> list[str]:
    return [
        f"Dynamo broke the graph: {reason}. TORCH_LOGS=graph_breaks shows where." for reason in breaks[:1]
    ]
