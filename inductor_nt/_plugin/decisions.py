"""A record of what the plugin took and what it left to stock PyTorch."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from torch.fx import Node

log = logging.getLogger("inductor_nt")


class Decision(NamedTuple):
    op: str
    lowered: bool
    reason: str
    stack_trace: str | None


def lowered(op: object, how: str, node: Node | None = None) -> None:
    _record(op, True, how, node)


def declined(op: object, why: str, node: Node | None = None) -> None:
    _record(op, False, why, node)


def _record(op: object, is_lowered: bool, reason: str, node: Node | None) -> None:
    if log.isEnabledFor(logging.INFO):
        # With no node, Dynamo is at work, and knows which of the user's lines it is tracing.
        tracing = torch._guards.TracingContext
        trace = node.meta.get("stack_trace") if node else "".join(tracing.extract_stack().format())
        decision = Decision(str(op), is_lowered, reason, trace)
        outcome = "lowered" if is_lowered else "declined"
        log.info("%s %s: %s", outcome, op, reason, extra={"decision": decision})
