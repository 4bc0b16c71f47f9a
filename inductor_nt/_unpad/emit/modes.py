"""Grad mode and autocast, which a model may switch for some of its ops, and where autograd stands."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule
from torch.utils.checkpoint import _CheckpointFrame


class Modes(NamedTuple):
    """Grad mode, and autocast's dtype on the device, if it is on."""

    grad: bool
    device: str
    autocast: torch.dtype | None

    @staticmethod
    def now(device: str) -> Modes:
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return Modes(torch.is_grad_enabled(), device, torch.get_autocast_dtype(device) if is_on else None)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with (
            torch.set_grad_enabled(self.grad),
            torch.autocast(self.device, self.autocast, bool(self.autocast)),
        ):
            yield


def in_checkpoint() -> bool:
    """Whether hooks take the saved tensors, as those of a checkpoint do, which then runs this code again."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def saving_unseen() -> AbstractContextManager[None]:
    """For a backward pass of our own, whose saved tensors a checkpoint around the call must not count."""
    return saved_tensors_hooks(torch.Tensor.detach, lambda x: x) if in_checkpoint() else nullcontext()


def must_repeat(traced: GraphModule) -> bool:
    """Whether the same inputs must get the same rows later: in a checkpoint, or to draw the same from the same seed."""
    return traced.meta["draws"] or in_checkpoint()


def checkpoints() -> list[_CheckpointFrame]:
    """Those that this code runs in, or runs again for, from the inside out. Only their hooks know them."""
    autograd, stack = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    packers = filter(inspect.isfunction, (inspect.unwrap(pack) for pack, _ in stack))
    own = (pack for pack in packers if pack.__module__ == _CheckpointFrame.__module__)
    held = (cell.cell_contents for pack in own for cell in pack.__closure__ or ())
    found = (x() if isinstance(x, weakref.ref) else x for x in held)
    return [x for x in found if isinstance(x, _CheckpointFrame)]


def backward_pass() -> int:
    """Its number, or -1 outside any."""
    return torch._C._current_graph_task_id()


def keeps_graph() -> bool:
    """Whether this backward pass may be followed by another over the same graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
