"""How a guarded tensor was made, so that its padded positions can still be computed when somebody reads them."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..emit import runtime
from ..emit.modes import Modes, in_checkpoint, saving_unseen
from .form import Form

_local = threading.local()


class StaleError(RuntimeError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"inductor_nt.unpad: this reads padded positions that the model skipped, and {what} since the call, so "
            "their values can no longer be computed. Read them before that change, or read only real positions, as "
            'in h[mask]. Or pass padding="computed" to unpad, which computes them in every call.'
        )


class Cell:
    """One result of a step. It does not keep the data alive."""

    def __init__(self, step: Step, index: int, form: Form) -> None:
        self.step, self.index = step, index
        self.form: Callable[[], Form | None] = weakref.ref(form)
        # The padded model's value, once it is known.
        self.exact: Tensor | None = None


class Watched:
    """Tensors that are too large to copy, and their versions when they were used."""

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self.tensors, self._versions = tensors, self._now(tensors)

    def check(self) -> None:
        if any(x.numel() and not x.untyped_storage().size() for x in self.tensors):
            raise StaleError("a weight has been freed")
        if self._now(self.tensors) != self._versions:
            raise StaleError("a weight or an input has changed")

    @staticmethod
    def _now(tensors: Sequence[Tensor]) -> list[int | None]:
        try:
            return [x._version for x in tensors]
        except RuntimeError:
            return list(map(version_of, tensors))


def version_of(x: Tensor) -> int | None:
    return None if x.is_inference() else x._version


class Step:
    """One run of a graph, or one eager op. A subclass says how to do it again.

    Each input is a `Cell`, or anything else as it is to be passed. No version counter shows a fused optimizer's
    step or a write through ``.data``. So before a step runs padded, it runs as it did, and must give what it gave.
    """

    def __init__(
        self, inputs: Sequence[Any], watched: Watched, device: torch.device, is_random: bool
    ) -> None:
        self.inputs, self.watched, self.device = inputs, watched, device
        self.modes = Modes.now(device.type)
        self.cells: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()
        self.witnesses: Sequence[Tensor] = ()
        self._random = _random_state(device) if is_random else None

    def again(self, inputs: list[Any]) -> tuple[Sequence[Form | None], Sequence[Tensor]]:
        """The forms of its results, and its witnesses. `inputs` has a form for each cell."""
        raise NotImplementedError

    def padded(self, inputs: list[Any]) -> Sequence[Any]:
        """Its results in the padded model."""
        raise NotImplementedError

    def was_read(self, index: int) -> Callable[[], None] | None:
        """Told when a result's padded positions are needed. It may return a warning to give."""
        return None

    def cell(self, index: int, form: Form) -> Cell:
        self.cells[index] = cell = Cell(self, index, form)
        return cell

    def parents(self) -> list[Cell]:
        return [x for x in self.inputs if isinstance(x, Cell)]

    def recompute(self, found: dict[Cell, tuple[Form, Tensor]]) -> None:
        """Add the form and the exact value of each result to `found`, which has those of the inputs."""
        self.watched.check()
        with self._as_it_was(grad=False):
            forms = self._replayed([found[x][0] if isinstance(x, Cell) else x for x in self.inputs])
        with self._as_it_was(grad=False):
            padded = self.padded([found[x][1] if isinstance(x, Cell) else _detached(x) for x in self.inputs])
            for index, cell in self.cells.items():
                # Real positions keep the dropout that others have seen.
                form: Any = forms[index]
                skipped = form.skipped()
                found[cell] = (
                    form,
                    form.dense() if skipped is None else padded[index].where(skipped, form.dense()),
                )

    def gradients(self, grads: dict[int, Tensor], wanted: Sequence[int]) -> Sequence[Tensor | None]:
        """Those of the inputs with these numbers in the padded model, given those of some results."""
        self.watched.check()
        inputs = [exact(x) if isinstance(x, Cell) else x for x in self.inputs]
        inputs = list(map(_detached, inputs))
        leaves = [inputs[number].requires_grad_() for number in wanted]
        with self._as_it_was(grad=True), saving_unseen():
            results = self.padded(inputs)
        used = [index for index in grads if results[index].requires_grad]
        if not used:
            return [None] * len(leaves)
        return torch.autograd.grad(
            [results[i] for i in used], leaves, [grads[i] for i in used], allow_unused=True
        )

    def _replayed(self, inputs: list[Any]) -> Sequence[Form | None]:
        alive = {index: form for index, cell in self.cells.items() if (form := cell.form())}

        def run() -> tuple[Sequence[Form | None], list[Tensor]]:
            with self._as_it_was(grad=False):
                forms, witnesses = self.again(list(map(_detached, inputs)))
            return forms, [*(forms[index].data for index in alive), *witnesses]  # type: ignore[union-attr]

        before, (forms, now) = [*(form.data for form in alive.values()), *self.witnesses], run()
        if any(map(_distance, before, now)):
            # Kernels that add atomically differ from run to run, and a second run tells by how much.
            for old, new, other in zip(before, now, run()[1]):
                rounding = max(torch.finfo(old.dtype).eps, 1e-6) if old.is_floating_point() else 0
                if _distance(old, new) > 4 * _distance(new, other) + rounding * _distance(
                    old, old.new_zeros(())
                ):
                    raise StaleError("a weight or an input has changed")
        return forms

    @contextmanager
    def _as_it_was(self, grad: bool) -> Iterator[None]:
        now = _random_state(self.device)
        try:
            _set_random_state(self.device, self._random or now)
            with torch.inference_mode(False), self.modes._replace(grad=grad).entered():
                yield
        finally:
            _set_random_state(self.device, now)


def history(cell: Cell, is_done: Callable[[Cell], bool] = lambda cell: False) -> list[Cell]:
    """The cell and all that it was made from, each after its own parents."""
    order: dict[Cell, None] = {}
    seen, pending = set(), [(cell, False)]
    while pending:
        own, has_parents = pending.pop()
        if has_parents:
            order[own] = None
        elif own not in seen:
            seen.add(own)
            pending += [(own, True), *((x, False) for x in ([] if is_done(own) else own.step.parents()))]
    return list(order)


def exact(cell: Cell) -> Tensor:
    """The padded model's value, with no history."""

    def is_done(own: Cell) -> bool:
        return own.exact is not None and (own is cell or own.form() is not None)

    cells = history(cell, is_done)
    found: dict[Cell, Any] = {own: (own.form(), own.exact) for own in cells if is_done(own)}
    steps = list(dict.fromkeys(own.step for own in cells if own not in found))
    uses = Counter(parent for step in steps for parent in step.parents())
    for step in steps:
        with _replaying():
            step.recompute(found)
        for own in list(step.cells.values()):
            if own.exact is None and (own is cell or step.modes.grad or own.form() is not None):
                own.exact = found[own][1]
        for parent in step.parents():
            uses[parent] -= 1
            if not uses[parent]:
                del found[parent]
    return cell.exact  # type: ignore[return-value]


@contextmanager
def _replaying() -> Iterator[None]:
    """A selective checkpoint must not keep these results, since its second run does not ask for them."""
    before, _local.is_replaying = is_replaying(), True
    try:
        with _disable_current_modes() if in_checkpoint() else nullcontext():
            yield
    finally:
        _local.is_replaying = before


def is_replaying() -> bool:
    """What is computed meanwhile has not been asked for: printing gets here too."""
    return getattr(_local, "is_replaying", False)


def read(cell: Cell) -> Tensor:
    """As `exact`. Later calls then compute this value from the start, and the user is told so once."""
    warnings = [warn for own in history(cell) if (warn := own.step.was_read(own.index))]
    if warnings:
        warnings[-1]()
    return exact(cell)


def copied(x: Tensor) -> Tensor:
    """A copy that is no larger than `x` is in memory."""
    small = runtime.compacted(x.detach())
    return small.clone() if small.shape == x.shape else small.clone().expand(x.shape)


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) else x


def _distance(a: Tensor, b: Tensor) -> float:
    a, b = (x.to(torch.promote_types(x.dtype, torch.float32)).nan_to_num(0, 0, 0) for x in (a, b))
    return float(torch.linalg.vector_norm(a - b))


def _random_state(device: torch.device) -> list[Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def _set_random_state(device: torch.device, state: list[Tensor]) -> None:
    torch.set_rng_state(state[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)
