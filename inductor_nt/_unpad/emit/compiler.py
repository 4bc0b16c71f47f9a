"""How the graphs that we build reach the user's back end, with no second Dynamo."""

from __future__ import annotations

import importlib
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._dynamo.utils import chromium_event_timed, get_metrics_context
from torch._guards import CompileContext, CompileId, TracingContext, compile_context, tracing
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from ..._ops.layouts import bucket_size
from ..capture.shapes import remembering
from . import progress, recording
from .chunks import Chunked
from .layers import Layers
from .pieces import Piece
from .repeats import is_free, segments, with_own_part

Given = Mapping[Hashable, Any]
Graph = Callable[[Given], Any]
Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]
# Around the layers, a part of up to so many nodes takes seconds to compile and is then no faster, unless it has a
# large product. A pooler's or a classifier's is not.
_FEW_NODES = 48
# With more nodes, a model takes so long to train a step, and to start, that a few ms are not worth more seconds.
_SHALLOW = 1500


class CompileError(Exception):
    """The back end failed, so none of the graph has run."""


def own_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its cache, and counts recompilations, on a code object. This gives `function` its own."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    return call


@dataclass(frozen=True, eq=False)
class Compiler:
    """`backend` is called as Dynamo would call it."""

    backend: Any

    @staticmethod
    def of(backend: Any = "inductor", mode: str | None = None, options: Any = None) -> Compiler:
        if backend == "inductor":
            wrapper = torch._TorchCompileInductorWrapper(mode, options, True)
            without_graphs = {"triton.cudagraphs": False} if "no-cudagraphs" in (mode or "") else {}
            wrapper.config = without_graphs | wrapper.config
            return Compiler(wrapper)
        return Compiler(torch._TorchCompileWrapper(backend, mode, options, True))

    @property
    def name(self) -> str:
        return getattr(self.backend, "compiler_name", "")

    @property
    def rounds_rows(self) -> bool:
        if self.name != "inductor":
            return self.name == "cudagraphs"
        return self.backend.config.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)

    @property
    def may_replay(self) -> bool:
        return self.name == "inductor" and self.backend.config.get("triton.cudagraphs") is not False

    def can_replay(self, traced: GraphModule) -> bool:
        """Dropout follows the cuts, and a cached loss needs the same with gradients as without."""
        is_there = self.may_replay and traced.meta["device"].type in recording.DEVICES
        return is_there and (self.rounds_rows or not traced.meta["draws"])

    def replays(self, traced: GraphModule) -> bool:
        """Whether that makes a call so short that all of it is worth compiling."""
        is_short = not traced.meta["modes"].grad or len(traced.graph.nodes) <= _SHALLOW
        return self.can_replay(traced) and (self.rounds_rows or is_short)

    def rows_for(self, kept: int, positions: int) -> int:
        """N. A CUDA graph is recorded for each, so then there are few."""
        return min(bucket_size(kept) if self.rounds_rows else kept, positions)

    def model(self, piece: Piece) -> Graph:
        """A CUDA graph is recorded for the addresses of its weights, so there each layer needs its own."""
        backend = None if self.name == "eager" else self.backend
        may_replay = self.can_replay(piece.traced) and not self.rounds_rows
        is_whole = backend is None or self.rounds_rows
        parts = (
            [[node for node in piece.body if not is_free(node)]] if is_whole else segments(piece, may_replay)
        )
        for head in filter(None, (node.meta.get("chunks") for node in piece.body)):
            parts = with_own_part(parts, head.nodes)

        def compiled(part: Piece, uses: int) -> Any:
            head: Any = part.body[-1].meta.get("chunks")
            if head and part.body[-len(head.nodes) :] == head.nodes and part.results == (head.nodes[-1],):
                return Chunked(Compiled(part, backend), head)
            nodes = [node for node in part.body if not is_free(node)]
            is_small = len(nodes) <= _FEW_NODES and not any(node.meta.get("is_large") for node in nodes)
            return Compiled(
                part, None if is_small and uses == 1 and not self.replays(piece.traced) else backend
            )

        return Compiled(piece, backend) if len(parts) < 2 else Layers(piece, parts, compiled, may_replay)

    def compiles_checks(self, traced: GraphModule) -> bool:
        """That takes seconds and saves half a millisecond, which counts only beside a replay."""
        return self.replays(traced) and traced.meta["device"].type != "cpu"

    def check(self, piece: Piece) -> Compiled:
        return Compiled(
            piece, Compiler.of().backend if self.compiles_checks(piece.traced) else None, checkpoints=False
        )


class Compiled:
    """A piece, compiled when it is first called, and again for integers that the back end's guards exclude.

    Dynamo's own guards have fixed all else: dtypes, devices, modes, and how sizes and strides follow from the integers.
    """

    def __init__(self, piece: Piece, backend: Backend | None, checkpoints: bool = True) -> None:
        self.piece, self.backend, self._checkpoints = piece, backend, checkpoints
        self.integers = [node for node in piece.inputs if node.meta["is_size"]]
        # Nothing says how the sizes of these inputs follow from the integers, so each size is one more integer.
        self._unknown = [at for at, node in enumerate(piece.inputs) if "form" not in node.meta and backend]
        self._entries: list[tuple[Callable[..., bool], Callable[..., Any]]] = []

    def __call__(self, given: Given) -> Any:
        return self.run([given[key] for key in self.piece.keys])

    def run(self, args: list[Any]) -> Any:
        sizes = [size for at in self._unknown for size in args[at].shape]
        if function := self.entry_for(sizes + args[: len(self.integers)]):
            return function(*sizes, *args)
        try:
            # As Dynamo does, since tracing needs version counters.
            has_grad = torch.is_grad_enabled()
            with (
                compile_lock,
                _disable_current_modes(),
                remembering(),
                torch.inference_mode(False),
                torch.set_grad_enabled(has_grad),
            ):
                entry = self._compile(sizes, args)
        except Exception as error:
            raise CompileError(repr(error)) from error
        self._entries.append(entry)
        return entry[1](*sizes, *args)

    def entry_for(self, integers: list[int]) -> Callable[..., Any] | None:
        for holds, function in self._entries:
            if holds(*integers):
                return function
        return None

    def fits(self, given: Given) -> bool:
        """Whether the tensors have the sizes that the integers say. For a caller whom Dynamo has not guarded."""
        found: dict[Node, Any] = {node: given[node.meta["key"]] for node in self.piece.inputs}
        tensors = [node for node in self.piece.inputs if not node.meta["is_size"]]
        return all(list(found[node].shape) == list(_form(node, found)[0]) for node in tensors)

    def _compile(self, sizes: list[int], args: list[Any]) -> tuple[Callable[..., bool], Callable[..., Any]]:
        module = self.piece.module(self._checkpoints)
        if self.backend is None:
            return lambda *integers: True, module.forward
        progress.compiling()
        is_inductor = isinstance(self.backend, torch._TorchCompileInductorWrapper)
        if is_inductor and self.piece.traced.meta["device"].type == "cpu":
            toolchain = importlib.import_module("inductor_nt.lowerings.toolchain")
            toolchain.probe_side_by_side(self.backend.config)  # type: ignore[attr-defined]
        shapes = ShapeEnv(duck_shape=False)
        shapes.serves_any_rows = True  # type: ignore[attr-defined]
        mode = FakeTensorMode(shape_env=shapes)
        examples = _examples(self.piece, sizes, args, mode)
        with module.graph.inserting_before(next(iter(module.graph.nodes))):
            for number in range(len(sizes)):
                module.graph.placeholder(f"size_{number}")
        module.recompile()
        compile_id = self.piece.traced.meta.get("compile_id") or CompileId(frame_id=0, frame_compile_id=0)
        _as_from_dynamo(module, self.piece, examples, compile_id)
        context: Any = TracingContext(mode)
        # A chunk's backward pass runs at once and once only, so it may write over its logits.
        context.keeps_saved = not (self.piece.is_part and self.piece.body[-1].meta.get("chunks"))
        with (
            compile_context(CompileContext(compile_id)),
            tracing(context),
            get_metrics_context(),
            chromium_event_timed("dynamo"),
        ):
            function = self.backend(module, examples)
        names = [f"t{number}" for number in range(len(sizes) + len(self.integers))]
        guards = shapes.produce_guards(
            examples[: len(names)],
            list(map(LocalSource, names)),
            source_ref=lambda source: source.local_name,
        )
        return eval(
            f"lambda {', '.join(names)}: {' and '.join(guards) or True}", dict(SYMPY_INTERP)
        ), function


def _form(tensor: Node, found: dict[Node, Any]) -> Any:
    """An input's sizes and strides, given the integers in `found`."""

    def size(node: Node) -> Any:
        if node not in found:
            found[node] = node.target(*map_arg(node.args, size))  # type: ignore[operator]
        return found[node]

    return map_arg(tensor.meta["form"], size)


def _examples(piece: Piece, sizes: list[int], args: list[Any], mode: Any) -> list[Any]:
    """Fake inputs, with a symbol for each integer."""
    numbers = itertools.count()

    def symbol(real: int) -> Any:
        source = LocalSource(f"t{next(numbers)}")
        made = mode.shape_env.create_symbol(real, source, DimDynamic.DYNAMIC, positive=real >= 0 or None)
        return mode.shape_env.create_symintnode(made, hint=real, source=source)

    symbols = list(map(symbol, sizes))
    unknown, found = iter(symbols), {}
    for node, real in zip(piece.inputs, args):
        if not isinstance(real, Tensor):
            found[node] = symbol(real)
            continue
        own, strides = (
            _form(node, found) if "form" in node.meta else ([next(unknown) for _ in real.shape], None)
        )
        options: Any = {"dtype": real.dtype, "device": real.device}
        with mode, torch.enable_grad():
            if strides:
                fake = torch.empty_strided(own, strides, **options)
            else:
                fake = torch.empty_permuted(own, node.meta.get("order") or list(range(len(own))), **options)
            fake.requires_grad_(real.requires_grad)
            # A leaf cannot be written to.
            is_written = node.meta.get("key") in piece.traced.meta["written"]
            found[node] = fake.clone() if is_written and not real.is_leaf else fake
    return [*symbols, *(found[node] for node in piece.inputs)]


def _as_from_dynamo(module: Any, piece: Piece, examples: list[Any], compile_id: CompileId) -> None:
    """The notes that back ends expect: which inputs keep their address, and that the graph may be cached on disk."""
    module.meta["dynamo_compile_id"] = compile_id
    module._param_name_to_source = {
        name: LocalSource(name) for name, _ in module.named_buffers(remove_duplicate=False)
    }
    keys = [None] * (len(examples) - len(piece.keys)) + piece.keys
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    for node, key, example in zip(inputs, keys, examples):
        node._dynamo_source = LocalSource(node.name)
        node.meta["example_value"] = example
        if key in piece.traced.meta["static"]:
            node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}
    for node in (node for part in module.modules() for node in part.graph.nodes):
        if node.op == "call_method":
            node.args[0].meta.setdefault("example_value", None)
        elif inspect.isfunction(node.target) and node.target.__module__.startswith("inductor_nt."):
            # The name is enough, since the hash of our sources is part of every key.
            node.meta |= {"is_wrapped": True, "user_cache_hash": node.target.__name__}
