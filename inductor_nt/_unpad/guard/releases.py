"""A guarded tensor becomes its live one, for good: after a write to its memory, or where plain outputs are wanted."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass as Plainly

from .gradients import is_rebased, is_unwrapped, rebase
from .tensor import Wrapper, live, settle


def release(tensors: Sequence[Wrapper]) -> None:
    """Turn these very objects, and all their views, into their live tensors."""
    _release(_sharing(tensors))


def _sharing(tensors: Sequence[Wrapper]) -> list[Wrapper]:
    return [x for memory in {x.state.memory: None for x in tensors} for x in memory.alive()]


def _release(every: Sequence[Wrapper]) -> None:
    with Plainly():
        pairs = [(x, live(x)) for x in every if not (x.requires_grad and x.is_leaf)]
    for x, own in pairs:
        try:
            torch._C._swap_tensor_impl(x, own)
        except RuntimeError:  # The profiler knows one of them, or it retains its gradient.
            _forward(x, own)
            continue
        for name in ("state", "parent", "live", "history", "has_moved", "sources"):
            if name in vars(x):
                vars(own)[name] = vars(x).pop(name)
        own.live, own.__class__, x.__class__ = None, type(x), Tensor  # type: ignore[attr-defined, assignment]
        x._backward_hooks = None  # Those so far stay with the old history.


def _forward(x: Wrapper, own: Tensor) -> None:
    """It keeps its class, and takes the values and the history of its live tensor."""
    x.state.memory.settle()
    with Plainly(), torch.enable_grad():
        if x.retains_grad and not x.has_moved:
            own.grad = x.grad
        if x.retains_grad and own.requires_grad:
            own.retain_grad()
        if own.requires_grad and not is_rebased(x, own):
            rebase(x, own)
        x.live, x.history, x.has_moved = own, (x.requires_grad, x.grad_fn), True


def detach(x: Wrapper) -> Tensor:
    """In place, for one that is no view. Its views keep the history that they have."""
    with Plainly():
        for view in x.state.memory.alive():
            if view.parent is not None:
                live(view)
        if x.live is not None:
            x.live.detach_()
        x.history, x.sources = (False, None), ()
        return x.detach_()


def in_history(x: Any) -> Any:
    """The tensor that takes the hooks of `x`, and its gradient."""
    after_write([x])
    return live(x) if isinstance(x, Wrapper) and x.has_moved else x


def after_write(tensors: Sequence[Any]) -> None:
    """A write to real memory has changed the history of the live tensors, which ours cannot follow."""
    written = [x for x in tensors if isinstance(x, Wrapper) and x.state.is_written()]
    for x in written:
        settle(x)
    _release([x for x in _sharing(written) if x.state.is_written() and not _keeps_history(x)])


def _keeps_history(x: Wrapper) -> bool:
    """A write without gradients renews only that of views."""
    with Plainly():
        return x.state.base is None and x.requires_grad and is_unwrapped(live(x))


def release_all(made: Sequence[weakref.ref[Wrapper]], are_computed: bool) -> None:
    """Skipped positions stay zeros that take no gradient, unless they are to be computed."""
    alive = [x for one in made if isinstance(x := one(), Wrapper)]
    for x in alive if are_computed else ():
        settle(x)
    release(alive)
