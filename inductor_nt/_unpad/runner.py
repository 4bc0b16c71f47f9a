"""The compiled forms of one unpadded function, and what surrounds each call of it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
from torch.fx.experimental import _config as shape_config
from torch.utils._pytree import tree_map_only

from .._explain import source_line
from .call import Call, Partial, Restart
from .compiler import Compiler, own_frame
from .masks import Reader
from .nodes import Note
from .region import Backend

_DYNAMO = {
    # A graph is rewritten whole. Under DistributedDataParallel it would first be cut into buckets.
    "optimize_ddp": False,
    # The rules need scales and dropout rates as numbers.
    "specialize_float": True,
    # A break inside `Partial.__torch_function__` must go back to its caller.
    "nested_graph_breaks": False,
}


@contextmanager
def _tracing_settings() -> Iterator[None]:
    # The fast path of nn.TransformerEncoder is one opaque op. Duck sizes would recompile after a batch with B = S.
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch._dynamo.config.patch(_DYNAMO), shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)


class Runner:
    def __init__(self, function: Callable[..., Any], masks: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._reader = Reader(function, masks)
        self._as_it_is = torch.compile(own_frame(function), **options)
        compiler = Compiler(
            **{name: options[name] for name in ("backend", "mode", "options") if options.get(name)}
        )
        capturing = {name: option for name, option in options.items() if name not in vars(compiler)}
        capturing.setdefault("dynamic", True)
        self._unpadded = torch.compile(own_frame(function), backend=Backend(compiler), **capturing)
        self._warned: set[str] = set()

    @torch.compiler.disable
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, call = self.observe(args, kwargs)
        if new := [note for note in call.notes if note.reason not in self._warned]:
            self._warned.update(note.reason for note in new)
            where = f" at {source}" if (source := source_line(new[0].stack_trace)) else ""
            warnings.warn(
                f"inductor_nt.unpad: all or part of this call ran padded, because {new[0].reason}{where}\n"
                "The results are right. inductor_nt.explain(model, ...) lists what stays padded.",
                stacklevel=4,
            )
        return result

    def observe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Call]:
        if (outer := Call.current()).keeps:  # One unpadded model inside another.
            args, kwargs = tree_map_only(Partial, outer.exact, (args, kwargs))
        masks = self._reader.read(args, kwargs)
        if not masks.keeps:
            return self._as_it_is(*args, **kwargs), Call()
        call = Call(masks)
        try:
            with _tracing_settings():
                result = call.run(functools.partial(self._unpadded, *args, **kwargs))
        except Restart:
            call = Call()
            reason = "padded positions are read after a graph break, so the call was started again, side effects included"
            call.notes.append(Note("graph break", None, reason))
            with _tracing_settings():
                return call.run(functools.partial(self._unpadded, *args, **kwargs)), call
        if not call.notes and (
            any(plan.unreached for plan in call.plans)
            or (call.plans and not any(plan.reaches_work for plan in call.plans) and masks.fits())
        ):
            call.notes.append(
                Note("mask", None, "no compiled op shows which tensor and dims the mask describes")
            )
        return result, call
