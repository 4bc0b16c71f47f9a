"""One call of an unpadded model, and the tensors that it passes from one graph to the next.

A packed graph's outputs are right only at real positions. After a graph break, anything might read them. So until
the call ends they have the class `Partial`. A later graph that takes one checks its own reads. Eager code that
reads one gets the padded model's value, for which the graph that made it is run again, padded.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.utils._pytree import tree_leaves, tree_map_only

from .axes import Place
from .doubts import READ_AFTER_BREAK
from .masks import Masks
from .nodes import Note
from .runtime import Modes

_METADATA = {
    *(
        "shape",
        "dtype",
        "device",
        "layout",
        "ndim",
        "requires_grad",
        "grad_fn",
        "is_leaf",
        "_base",
        "_version",
    ),
    *("size", "dim", "stride", "numel", "storage_offset", "element_size", "__len__", "__hash__"),
    *("requires_grad_", "register_hook", "retain_grad"),
}
# What eager code commonly does between compiled layers. Each keeps positions apart if it keeps their dims.
_ON_LAST_DIM = {F.linear, F.layer_norm, F.rms_norm}
_ON_ELEMENTS = {
    *(F.dropout, F.gelu, F.relu, F.silu, Tensor.add, Tensor.__add__, Tensor.mul, Tensor.__mul__),
    *(Tensor.to, Tensor.float, Tensor.contiguous, Tensor.clone, Tensor.view, Tensor.view_as, Tensor.reshape),
}

_active = threading.local()


class Restart(BaseException):
    """A graph's padded outputs are needed, and its inputs are gone. No handler in the model may catch this."""


class Partial(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return _in_eager_code(func, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


# Dynamo inlines it into graphs. Compiled as a frame of its own, it would let an op that breaks the graph through.
skip_code(Partial.__torch_function__.__code__)


@torch.compiler.disable
def _in_eager_code(func: Any, args: Any, kwargs: Any) -> Any:
    name = (
        func.__self__.__name__
        if getattr(func, "__name__", "") == "__get__"
        else getattr(func, "__name__", "")
    )
    with torch._C.DisableTorchFunctionSubclass():
        if name in _METADATA or name.startswith("is_") or torch._guards.CompileContext.try_get():
            return func(*args, **kwargs)
        return Call.current().apply(func, args, kwargs)


@dataclass
class _Entry:
    tensor: Tensor
    places: tuple[Place, ...]
    # Gives the padded model's value, and has later calls compute it padded from the start.
    remedy: Callable[[], Tensor] | None = None
    exact: Tensor | None = None
    # Whether its padded positions already take no gradient.
    is_sealed: bool = False


class Call:
    def __init__(self, masks: Masks | None = None) -> None:
        self.masks = masks
        self.keeps = masks.keeps if masks else []
        self.notes: list[Note] = []
        self.plans: list[Any] = []
        self._entries = {
            id(x): _Entry(x, places, is_sealed=True) for x, places in (masks.seeds if masks else ())
        }

    @staticmethod
    def current() -> Call:
        return getattr(_active, "call", None) or Call()

    def run(self, function: Callable[[], Any]) -> Any:
        outer, _active.call = getattr(_active, "call", None), self
        try:
            result = function()
        finally:
            _active.call = outer
            for entry in self._entries.values():
                if type(entry.tensor) is Partial:
                    entry.tensor.__class__ = Tensor  # type: ignore[assignment]
        try:
            changes = (
                any(self._finished(x) is not x for x in tree_leaves(result))
                if self._is_unfinished()
                else False
            )
            return tree_map_only(Tensor, self._finished, result) if changes else result
        finally:
            self._entries.clear()  # The remedies refer to this call, and would keep its tensors alive.

    def packed_share(self) -> float:
        """The share of the padded model's matmul work on positions that ran packed."""
        work = [item for plan in self.plans for item in plan.work()]
        total = sum(count for _, count, _ in work)
        return sum(count for _, count, is_packed in work if is_packed) / total if total else 0.0

    def padded_places(self) -> list[Note]:
        """The causes of padding, then each product that ran padded."""
        reason = (
            f"its padded positions are needed: {self.notes[0].reason}" if self.notes else "no rule packs it"
        )
        work = [item for plan in self.plans for item in plan.work()]
        padded = [Note.at(node, reason) for node, _, is_packed in work if not is_packed]
        return self.notes + padded

    def places(self, x: Tensor) -> Sequence[Place]:
        return self._entries[id(x)].places if id(x) in self._entries else ()

    def places_or_guess(self, x: Tensor) -> Sequence[Place]:
        return self.places(x) or (self.masks.guess(x) if self.masks else ())

    def mark(self, x: Tensor, places: tuple[Place, ...]) -> None:
        self._entries.setdefault(id(x), _Entry(x, places))

    def mark_partial(
        self, x: Tensor, places: tuple[Place, ...], remedy: Callable[[], Tensor], is_sealed: bool
    ) -> None:
        if id(x) not in self._entries:
            self._entries[id(x)] = _Entry(x, places, remedy, is_sealed=is_sealed)
            x.__class__ = Partial

    def is_partial(self, x: Any) -> bool:
        return type(x) is Partial and self._entries[id(x)].exact is None

    def latest(self, x: Any) -> Any:
        return self.exact(x) if type(x) is Partial and not self.is_partial(x) else x

    def exact(self, x: Any) -> Any:
        """`x` as the padded model has it."""
        if type(x) is not Partial:
            return x
        entry = self._entries[id(x)]
        if entry.exact is None and entry.remedy:
            # The caller may be inside a checkpoint, or a custom function that has switched gradients off.
            hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
            is_cut_off = x.requires_grad and not torch.is_grad_enabled()
            with self.as_plain([x]), hooks, torch.set_grad_enabled(x.requires_grad):
                exact = entry.remedy()
                if len(entry.places) == 1:  # Keep the dropout that others have already seen.
                    exact = torch.where(keep := self._spread(x, entry.places[0]), x, exact)
                    if is_cut_off:
                        x.register_hook(lambda grad: _refuse_gradient(grad, keep))
                x.data = exact.detach()
            entry.exact = exact
            self.mark(exact, entry.places)
            self.notes.append(Note("graph break", None, READ_AFTER_BREAK))
        return entry.exact

    def apply(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An eager op on a `Partial`."""
        args, kwargs = tree_map_only(Partial, self.latest, (args, kwargs))
        partial = [x for x in tree_leaves((args, kwargs)) if type(x) is Partial]
        places = self.places(partial[0]) if partial else ()
        is_rowwise = (
            len(places) == 1
            and not kwargs.get("inplace")
            and (
                func in _ON_ELEMENTS or (func in _ON_LAST_DIM and len(partial) == 1 and partial[0] is args[0])
            )
        )
        if is_rowwise and all(self.places(x) == places and x.dim() == partial[0].dim() for x in partial):
            x, lead = partial[0], max(places[0].batch or 0, places[0].position) + 1
            read = len(args[1]) if func in (F.layer_norm, F.rms_norm) else int(func is F.linear)
            result, modes = func(*args, **kwargs), Modes.now(x.device.type)
            if result.dim() == x.dim() >= lead + read and result.shape[:lead] == x.shape[:lead]:
                others = [y for y in tree_leaves((args, kwargs)) if isinstance(y, Tensor)]
                versions = self.versions(others)

                def remedy() -> Tensor:
                    again = tree_map_only(Partial, self.exact, (args, kwargs))
                    if self.versions(others) != versions or not all(map(self.has_storage, others)):
                        raise Restart
                    with modes.entered():
                        return func(*again[0], **again[1])

                self.mark_partial(result, tuple(places), remedy, False)
                return result
        args, kwargs = tree_map_only(Partial, self.exact, (args, kwargs))
        return func(*args, **kwargs)

    @staticmethod
    @contextmanager
    def as_plain(tensors: Iterable[Any]) -> Iterator[None]:
        partial = [x for x in tensors if type(x) is Partial]
        for x in partial:
            x.__class__ = Tensor  # type: ignore[assignment]
        try:
            yield
        finally:
            for x in partial:
                x.__class__ = Partial

    @staticmethod
    def versions(tensors: Iterable[Tensor]) -> list[int]:
        return [0 if x.is_inference() else x._version for x in tensors]

    @staticmethod
    def has_storage(x: Tensor) -> bool:
        """FSDP frees a layer's weights when the layer is done."""
        with torch._C.DisableTorchFunctionSubclass():
            return x.numel() == 0 or x.untyped_storage().size() > 0

    def _is_unfinished(self) -> bool:
        return any(
            entry.exact is not None or (entry.tensor.requires_grad and not entry.is_sealed)
            for entry in self._entries.values()
        )

    def _finished(self, x: Any) -> Any:
        """A result whose padded positions take no gradient, however it was computed."""
        entry = self._entries.get(id(x))
        if entry is None or (entry.is_sealed and entry.exact is None):
            return x
        x = x if entry.exact is None else entry.exact
        if not x.requires_grad or len(entry.places) != 1:
            return x
        return torch.where(self._spread(x, entry.places[0]), x, x.detach())

    def _spread(self, x: Tensor, place: Place) -> Tensor:
        keep = self.keeps[place.mask].to(x.device)
        keep = keep.T if (place.batch or 0) > place.position else keep
        return keep.reshape([size if dim in place[1:] else 1 for dim, size in enumerate(x.shape)])


def _refuse_gradient(grad: Tensor, keep: Tensor) -> None:
    if grad.masked_fill(keep, 0).any():
        raise RuntimeError(
            "inductor_nt.unpad: after a graph break, a custom autograd.Function sent a gradient to padded "
            "positions. Call the model again: from now on it runs that part padded."
        )
