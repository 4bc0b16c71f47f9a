"""The compiled forms of one unpadded function, and what surrounds each call of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo

from ..emit.compiler import Compiler, own_frame
from ..guard import releases, tensor
from ..nodes import Note
from .call import Call, Memory
from .hooks import empty_hooks, without_repeats
from .masks import Masks, Reader
from .outputs import READ_AFTER_BREAK, READ_OUTSIDE
from .recurrences import RNN_IS_READ, settle_states
from .region import Backend
from .telling import warn_of_padding

_UNREACHED = "no compiled op shows which tensor and dims the mask describes"
_EAGER = "code that Dynamo did not compile works on padded tensors"
_NO_MASK = "no argument is a (B, S) mask, and no attention hides keys by the inputs"


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


# After a break Dynamo would compile it as a frame, and count that against one limit for all models.
torch._dynamo.eval_frame.skip_code(_call.__code__)


class Runner:
    """Each call names its function, which for a module is the `forward` of whichever copy was called."""

    def __init__(
        self, function: Callable[..., Any], masks: tuple[Any, ...], padding: str, options: dict[str, Any]
    ) -> None:
        self._reader, self._padding = Reader(function, masks), padding
        self._as_it_is = torch.compile(own_frame(_call), **options)
        own = {name: options[name] for name in ("backend", "mode", "options") if options.get(name)}
        capturing: Any = {"dynamic": True} | {
            name: option for name, option in options.items() if name not in ("backend", "mode", "options")
        }
        self._anew = lambda: torch.compile(own_frame(_call), backend=Backend(Compiler.of(**own)), **capturing)
        self._unpadded, self._empty_hooks = self._anew(), list[Any]()
        owner = getattr(function, "__self__", None)
        parts = list(owner.modules()) if isinstance(owner, torch.nn.Module) else []
        self._leaves = [part for part in parts if not part._modules]
        # Only Dynamo finds the modules that a function calls, so it must guard their hooks from the start.
        self._memory, self._has_used_a_mask = Memory(guards_hooks=not parts), False
        tables = (part for part in self._leaves if isinstance(part, torch.nn.Embedding))
        self._memory.padding_id = next((table.padding_idx for table in tables), None)
        self._warned = {READ_AFTER_BREAK, READ_OUTSIDE, RNN_IS_READ}  # The read itself tells of these.

    @torch.compiler.disable
    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_part: bool
    ) -> Any:
        """A part of the model is compiled only if it is the first to be called, and with a mask."""
        result, call = self.observe(function, args, kwargs, is_part)
        if call.notes and (new := [note for note in call.notes if note.reason not in self._warned]):
            self._warned.update(note.reason for note in new)
            warn_of_padding(new[0], self._memory.breaks)
        return result

    def observe(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_part: bool = False,
    ) -> tuple[Any, Call]:
        masks = self._reader.read(args, kwargs)
        if not (masks.masks or masks.is_sought):
            return function(*args, **kwargs) if is_part else self._as_it_is(function, *args, **kwargs), Call()
        if torch.autograd.forward_ad._current_level >= 0:  # Rows carry no tangents.
            call = Call()
            call.notes.append(Note("tangent", None, "forward-mode AD is on"))
            return self._as_it_is(function, *args, **kwargs), call
        if any(self._empty_hooks):
            self._memory.guards_hooks, self._unpadded, self._empty_hooks = True, self._anew(), []
        owner: Any = getattr(function, "__self__", None)
        call = Call(masks, getattr(owner, "training", None), self._memory)
        with (
            call.entered(),
            tensor.collected(self._padding != "exact") as guarded,
            without_repeats(self._leaves),
        ):
            result = self._unpadded(function, *args, **kwargs)
        if call.has_compiled and not self._memory.guards_hooks:
            self._empty_hooks = empty_hooks(owner)
        settle_states(call, guarded, self._padding)
        if self._padding != "exact":
            call.token.is_quiet = True
            releases.release_all(guarded, are_computed=self._padding == "computed")
        if not call.notes and (reason := self._why_nothing_is_packed(call, masks)):
            call.notes.append(Note("mask", None, reason))
        if not (call.notes or call.recurrences) and call.hints and call.hints.has_met_eager_work:
            call.notes.append(Note("graph", None, _EAGER))
        return result, call

    def _why_nothing_is_packed(self, call: Call, masks: Masks) -> str | None:
        """A step of decoding packs nothing, and has nothing to pack."""
        if any(plan.unreached for plan in call.plans):
            return _UNREACHED
        is_used = bool(call.recurrences) or any(
            plan.reaches_work or plan.setting.entries for plan in call.plans
        )
        self._has_used_a_mask |= is_used
        if (call.plans or self._memory.breaks) and not is_used and masks.fits():
            return _UNREACHED
        return None if masks.masks or self._has_used_a_mask else _NO_MASK
