"""A tensor of the padded shape with no storage of its own, so that nothing can read it unseen.

It is an ordinary tensor to autograd: hooks, custom functions and ``autograd.grad`` find what they expect.

Views need memory to share. So a guarded tensor can also have a *live* one: a plain dense tensor, of which its
views' are real views. To *settle* it is to fill in the skipped positions there. After that it only forwards.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass as Plainly

from ..emit.modes import backward_pass, checkpoints
from . import steps
from .form import Form, empty_like
from .gradients import Unwrap, Wrap, rebase, through
from .steps import Cell, Step

_collecting = threading.local()
T = TypeVar("T", bound=Tensor)


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    is_settled: bool = False
    # Whether a plain view has been handed out, through which anybody may write.
    has_escaped: bool = False
    # Each checkpoint that found it unsettled, as all its runs then must, and the last run that settled it.
    runs: weakref.WeakKeyDictionary[Any, int | None] | None = None
    members: list[weakref.ref[Wrapper]] = field(default_factory=list)

    def looks_settled(self) -> bool:
        if not (around := checkpoints()):
            return self.is_settled
        self.runs = runs = self.runs or weakref.WeakKeyDictionary()
        if not self.is_settled:
            runs.update(dict.fromkeys(around))
        return all(runs[one] == backward_pass() for one in around if one in runs)

    def settle(self) -> None:
        self.is_settled = True
        if self.runs:
            self.runs.update({one: backward_pass() for one in checkpoints() if one in self.runs})

    def alive(self) -> list[Wrapper]:
        found = [
            x for member in self.members if isinstance(x := member(), Wrapper) and x.state.memory is self
        ]
        self.members = list(map(weakref.ref, found))
        return found


@dataclass(eq=False)
class State:
    """It holds no history, so a detached view keeps none alive."""

    cell: Cell
    form: Form
    memory: Memory = field(default_factory=Memory)
    # Of a view: its base, and the function that gives it from that.
    base: State | None = None
    view: Callable[[Tensor], Tensor] | None = None
    dense: Tensor | None = None
    version: int = 0

    def root(self) -> State:
        return self if self.base is None else self.base.root()

    def is_written(self) -> bool:
        """``.data`` has a version of its own, so each state up to the root is asked."""
        is_own = self.dense is not None and self.dense._version != self.version
        return is_own or (self.base is not None and self.base.is_written())

    def buffer(self) -> Tensor:
        """The live tensor's data. It is never the form's own, which must go on showing what the step gave."""
        if self.dense is None:
            with torch.inference_mode(False), torch.no_grad():
                if self.base is not None:
                    self.dense = self.view(self.base.buffer()).detach()  # type: ignore[misc]
                else:
                    self.dense = self.form.dense() if self.form.layout else self.form.data.clone()
            self.version = self.dense._version
        return self.dense


class Wrapper(Tensor):
    state: State
    # The base, if gradients pass to it.
    parent: Wrapper | None = None
    live: Tensor | None = None
    # Its place in autograd's graph when it was made, or when `live` was.
    history: Any = (False, None)
    # Whether `live` has taken its place in autograd's graph.
    has_moved = False
    # Of deferred logits: what their head takes, with its history.
    sources: Sequence[Tensor] = ()

    @classmethod
    def of(cls: type[T], state: State, sizes_and_strides: Any = None) -> T:
        new = empty_like(cls, state.form, sizes_and_strides)
        new.adopt(state)
        return new

    def adopt(self, state: State) -> None:
        self.state = state
        state.memory.members.append(weakref.ref(self))
        if (made := getattr(_collecting, "made", None)) is not None:
            made.append(weakref.ref(self))


@contextmanager
def collected(to_release: bool) -> Iterator[list[weakref.ref[Wrapper]]]:
    """The guarded tensors that this thread makes meanwhile."""
    outer, before = getattr(_collecting, "made", None), is_collecting()
    made: list[weakref.ref[Wrapper]] = []
    _collecting.made, _collecting.to_release = made, to_release or before
    try:
        yield made
    finally:
        _collecting.made, _collecting.to_release = outer, before
        if outer is not None and not to_release:
            outer += made


def is_collecting() -> bool:
    """Whether they will be released."""
    return getattr(_collecting, "to_release", False)


def wrap(
    cls: type[Wrapper], step: Step, forms: dict[int, Form], inputs: Sequence[Any], shapes: Any = None
) -> dict[int, Any]:
    """Guard these results of a step. `inputs` are the step's, as autograd knows them."""
    made, data = {}, {}
    for index, form in forms.items():
        if form.like.requires_grad:
            data[index], form = form.parted()
        made[index] = cls.of(State(step.cell(index, form), form), shapes and shapes[index])
    if data:
        with Plainly(), torch.enable_grad():
            wanted = [number for number, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad]
            tensors = (*data.values(), *(inputs[number] for number in wanted))
            for x in Wrap.apply([made[index] for index in data], wanted, *tensors):
                x.history = (True, x.grad_fn)
    return made


def unwrap(x: Wrapper, as_dense: bool = False) -> Form:
    """Its form, with data that passes gradients on to it. The dense form has the strides of `x`."""
    state, form = x.state, x.state.form
    if state.memory.has_escaped:  # No version counter shows a write through NumPy or ``.data``.
        form = form.holding(form.like_data(state.buffer()) if form.layout else state.buffer().clone())
    with Plainly():
        if as_dense:
            form = form.as_dense()
            if form.data.stride() != x.stride():
                form = form.holding(state.buffer() if state.base else _with_strides(form.data, x.stride()))
        if state.memory.is_settled and form.layout is None:  # A checkpoint's second run wants it as it was.
            data, strides = form.like_data(form.data), form.data.stride()
            form = form.holding(data if 0 in strides else _with_strides(data, strides))
        if not (torch.is_grad_enabled() and x.requires_grad):
            return form
        return form.holding(Unwrap.apply(x, form, None))


def _with_strides(x: Tensor, strides: Sequence[int]) -> Tensor:
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


def live(x: Wrapper) -> Tensor:
    state = x.state
    with Plainly(), torch.inference_mode(False), torch.enable_grad():
        history = x.requires_grad, x.grad_fn
        if history == x.history and x.live is None and x.parent is not None:
            x.live = _view(x) if state.is_written() else through(x, _view(x), state.memory)
        if history == x.history and x.live is not None:
            return x.live
        found = (
            Unwrap.apply(x, Form(state.buffer()), state.memory)
            if x.requires_grad
            else state.buffer().detach()
        )
        if not (
            x.requires_grad and x.is_leaf
        ):  # A leaf is held by its own history, so that would never be freed.
            x.live, x.history = found, history
        return found


def _view(x: Any) -> Tensor:
    """After a write, a view's gradient goes straight to its base, past the views between them."""
    parent = x.parent
    if type(parent) is not Tensor:
        parent = _view(parent) if parent.parent is not None and x.state.is_written() else live(parent)
    return x.state.view(parent)


def is_settled(x: Wrapper) -> bool:
    memory = x.state.memory
    if not memory.is_settled and x.state.is_written():
        settle(x)
    return memory.looks_settled()


def settle(x: Wrapper) -> None:
    state = x.state.root()
    if not state.memory.is_settled and not state.form.is_exact():
        exact, target = steps.read(state.cell), state.buffer().data
        with torch.inference_mode(False):
            target.copy_(exact.where(state.form.skipped(), target))  # type: ignore[arg-type]
    state.memory.settle()


def plain(x: Any) -> Any:
    """Anything as it is, but a guarded tensor as the padded model has it."""
    if not isinstance(x, Wrapper):
        return x
    settle(x)
    return live(x)


def lent(x: Any) -> Any:
    """As `plain`, for a graph, which may return it. So it is a view, since `release` takes the live tensor over."""
    if not isinstance(x, Wrapper):
        return x
    own = plain(x)
    with torch.inference_mode(False), torch.enable_grad():
        return own.view_as(own)


def current(x: Any) -> Any:
    """A guarded tensor that has been settled is as good as a plain one."""
    return live(x) if isinstance(x, Wrapper) and is_settled(x) else x


def for_backward(x: Wrapper) -> Tensor:
    """A plain tensor that passes its whole gradient to `x`. Its values mean nothing."""
    if is_settled(x):
        return live(x)
    blank = torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)
    with torch.enable_grad():
        return Unwrap.apply(x, Form(blank), Memory(is_settled=True))


def is_alone(x: Wrapper) -> bool:
    """Whether nothing else can see its memory."""
    return not x.state.memory.has_escaped and len(x.state.memory.alive()) == 1


def as_view(
    x: Wrapper, base: Wrapper, view: Callable[[Tensor], Tensor], own_live: Tensor | None = None
) -> None:
    state = x.state
    state.memory, state.base, state.view = base.state.memory, base.state, view
    state.memory.members.append(weakref.ref(x))
    x.parent, x.live = (base, None) if x.history[0] else (None, own_live)
    if own_live is not None:  # Its data changes when that is written to.
        state.cell.form = lambda: None


def overwrite(x: Wrapper, new: Tensor) -> None:
    """For an `x` that is alone: give it the value and the history of `new`."""
    with Plainly():
        rebase(x, new)
    if isinstance(new, Wrapper):
        x.state = State(new.state.cell, new.state.form)
    else:
        x.state = State(x.state.cell, Form(new.detach()), Memory(is_settled=True))
    x.state.memory.members.append(weakref.ref(x))
    x.parent, x.live, x.history = None, None, None
