"""The layers of a training step as two CUDA graphs, one for each pass, where the host would be the limit.

What the forward pass stores lies in one pool for all sizes, so only one call at a time can await its backward pass.
The others run as usual. The pool stays reserved between steps, so it is made only where it is small.
"""

from __future__ import annotations

import os
import re
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import recording
from .edges import Edges, Run, Values
from .modes import Modes, in_checkpoint

# Among what a graph is given: the layers that this call has replayed so far.
REPLAYED = ("replayed",)
# By default, all pools together take at most so many bytes, and this part of the device's memory.
_MOST_BYTES, _MOST_SHARE = 5 << 30, 1 / 16
_POOLS: weakref.WeakSet[_Pool] = weakref.WeakSet()
# A pool has room for the largest of so many recent calls.
_RECENT = 256
# Calls with some sizes that run as usual. A recording takes about as long as two replays save.
_PATIENCE = 2
# How often it may fail to fit, or to foresee which results get a gradient.
_TRIES = 4


class _Pool(recording.Pool):
    def __init__(self, device: torch.device, size: int, rows: int, versions: Hashable) -> None:
        super().__init__(device, size)
        self.rows, self.versions = rows, versions
        self.holder: Callable[[], Any] = _nobody
        _POOLS.add(self)


def _nobody() -> None:
    return None


class _Graphs(NamedTuple):
    pool: _Pool
    forward: recording.Recording
    backward: recording.Recording
    # Which results have a history, and for which of them the backward pass takes a gradient.
    learnt: tuple[bool, ...]
    graded: tuple[bool, ...]


class _Call:
    """One that holds the pool, for as long as autograd holds it."""

    def __init__(self, replay: TrainingReplay, graphs: _Graphs, values: Values) -> None:
        self.replay = replay
        self.graphs: _Graphs | None = graphs  # Until its first backward pass.
        self.integers = {x: value for x, value in values.items() if x.meta["is_size"]}
        graphs.pool.holder = weakref.ref(self)


class _Passes:
    """The layers as a function of the tensors that they take, and its gradients with respect to those and the weights."""

    def __init__(self, replay: TrainingReplay, values: Values) -> None:
        self._edges, self._run, self._values = replay.edges, replay.run, values

    def forward(self, tensors: Sequence[Tensor], alias: Callable[[Tensor], Tensor] = Tensor.detach) -> Any:
        """On aliases, at which the backward pass ends, so that it calls no hook of the user's."""
        edges, values = self._edges, self._values
        pairs = zip([*edges.taken, *edges.weights], [*tensors, *(values[x] for x in edges.weights)])
        self._inputs = {x: alias(own).requires_grad_(values[x].requires_grad) for x, own in pairs}
        self._results = edges.results(self._run, values | self._inputs)
        self.learnt = tuple(x.requires_grad for x in self._results)
        return self._results

    def backward(self, graded: Sequence[bool], grads: Sequence[Tensor], create_graph: bool = False) -> Any:
        results, inputs = [x for x, has_one in zip(self._results, graded) if has_one], self._inputs.values()
        del self._results, self._inputs
        wanted = [x for x in inputs if x.requires_grad and results]
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(self._edges.device.type, enabled=False),
        ):
            options: Any = {"create_graph": create_graph, "allow_unused": True}
            found = iter(wanted and torch.autograd.grad(results, wanted, grads, **options))
        return [next(found, None) if x.requires_grad else None for x in inputs]


class TrainingReplay:
    """As `Replay`. `versions` tells which compiled code some integers get."""

    def __init__(
        self,
        edges: Edges,
        run: Run,
        inputs: Values,
        versions: Callable[[Values], Hashable],
    ) -> None:
        self.edges, self.run, self.modes = edges, run, Modes.now(edges.device.type)
        self._versions, self._lock = versions, threading.Lock()
        weights = [inputs[x] for x in edges.weights]
        # Autograd doubles the host's time for a product, and the rest of a step takes as long as 30 of them.
        self._most_rows = 2 * recording.most_rows(weights, edges.device, 30)
        self._budget = _budget(edges.device)
        self._gradient_bytes = sum(x.nbytes for x in weights if x.requires_grad)
        self._temporaries, self._stored = recording.temporaries(weights), 0.0
        self._recent, self._tries = deque[int](maxlen=_RECENT), _TRIES
        self._graded = (True,) * len(edges.given)
        self._addresses: list[int] = []
        self._seen = Counter[Hashable]()
        self._graphs: dict[Hashable, _Graphs] = {}
        self._pool: _Pool | None = None

    def __call__(self, values: Values, replayed: set[Any]) -> None:
        """A call that has been `replayed` must round alike when it runs again, which it does with no gradients."""
        edges = self.edges
        if self in replayed:
            sizes = edges.sizes(values, spare=1)
            return values.update(
                edges.cut_all(edges.results(self.run, values | sizes, edges.padded(values, sizes)), values)
            )
        with self._lock:
            graphs = self._ready(values) if self._tries > 0 and _may_replay() else None
            call = graphs and _Call(self, graphs, values)
        if call:
            replayed.add(self)
            values.update(
                zip(edges.given, _Replayed.apply(call, *(values[x] for x in edges.taken + edges.weights)))
            )
        elif self._stored or len(self._recent) < 2:  # The first call also allocates what lasts.
            self.run(values)
        else:
            before = recording.allocated(edges.device)
            self.run(values)
            self._stored = max(recording.allocated(edges.device) - before, 1) / values[edges.total]

    def expect(self, graded: tuple[bool, ...]) -> None:
        """From now on, gradients come for these results."""
        with self._lock:
            self._graded, self._tries = graded, self._tries - 1
            self._pool, self._graphs = None, {}

    def _ready(self, values: Values) -> _Graphs | None:
        edges = self.edges
        sizes = edges.sizes(values, spare=1)
        self._recent.append(sizes[edges.total])
        rows = max(self._recent)
        addresses = [recording.stream_of(edges.device), *(values[x].data_ptr() for x in edges.weights)]
        if addresses != self._addresses or rows > self._most_rows or self._size(rows) > self._budget:
            self._addresses, self._seen, self._pool, self._graphs = addresses, Counter(), None, {}
        if self._pool and rows > self._pool.rows:
            self._pool, self._graphs = None, {}
        if self._pool and self._pool.holder():
            return None
        key = edges.key(values, sizes), *(values[x].requires_grad for x in edges.taken)
        if key not in self._graphs and self._seen[key] >= _PATIENCE and self._stored and recording.is_safe():
            try:
                fits = bool(self._pool) or self._new_pool(values, sizes, rows)
                self._record(key, values | sizes)
            except torch.OutOfMemoryError:
                fits = False
            if not fits:
                self._tries, self._seen, self._pool, self._graphs = self._tries - 1, Counter(), None, {}
        elif key in self._seen or len(self._seen) < recording.MOST_GRAPHS:
            self._seen[key] += 1
        return self._graphs.get(key)

    def _size(self, rows: int) -> int:
        """In the backward pass, the weights' gradients take the place of what was stored."""
        return int(max(self._stored * rows, self._gradient_bytes)) + self._temporaries * rows

    def _new_pool(self, values: Values, sizes: Values, rows: int) -> bool:
        """Both passes run first, to compile and tune what they need. They must get no NaN out of the spare rows."""
        edges, size = self.edges, self._size(rows)
        is_over = size + sum(pool.size for pool in _POOLS) > self._budget
        if is_over or recording.memory(edges.device)[0] < 2 * size:
            return False
        passes = _Passes(self, values | sizes)
        results = passes.forward(edges.padded(values, sizes))
        zeros = [torch.zeros_like(x) for x in results if x.requires_grad]
        del results
        if any(x is not None and x.any() for x in passes.backward(passes.learnt, zeros)):
            return False
        torch.cuda.empty_cache()  # The pool takes the place of what the layers have used so far.
        self._pool = _Pool(edges.device, size, rows, self._versions(values | sizes))
        return True

    def _record(self, key: Hashable, values: Values) -> None:
        edges, pool, passes = self.edges, self._pool, _Passes(self, values)
        if pool and pool.versions == self._versions(values):
            forward = pool.record(passes.forward, [edges.empty(x, values[x], values) for x in edges.taken])
            graded = tuple(map(bool.__and__, passes.learnt, self._graded))
            like = [x for x, has_one in zip(forward.outputs, graded) if has_one]
            backward = pool.record(lambda grads: passes.backward(graded, grads), like)
            self._graphs[key] = _Graphs(pool, forward, backward, passes.learnt, graded)


def _budget(device: torch.device) -> float:
    if not (given := os.environ.get("INDUCTOR_NT_GRAPH_GB")):
        return min(_MOST_BYTES, recording.memory(device)[1] * _MOST_SHARE)
    if not re.fullmatch(r"\d*\.?\d+", given):
        raise ValueError(f"inductor_nt: INDUCTOR_NT_GRAPH_GB must be a number of gigabytes, but is {given!r}")
    return float(given) * 1e9


def _may_replay() -> bool:
    """Spare rows change the rounding. And among several processes, each layer's gradients travel during the next."""
    is_one_of_many = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.is_grad_enabled() and not (
        in_checkpoint()
        or recording.is_watched()
        or torch.are_deterministic_algorithms_enabled()
        or (is_one_of_many and torch.distributed.get_world_size() > 1)
    )


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        edges, graphs = call.replay.edges, call.graphs
        ctx.call = call
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        edges.filled(graphs.forward.inputs, dict(zip(edges.taken, tensors)))
        results = edges.cut_all(graphs.forward.replayed(), call.integers).values()
        ctx.mark_non_differentiable(*(x for x, is_learnt in zip(results, graphs.learnt) if not is_learnt))
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        call, tensors = ctx.call, ctx.saved_tensors
        replay, edges, graphs = call.replay, call.replay.edges, call.graphs
        graded = tuple(x is not None for x in grads)
        given = {x: grad for x, grad in zip(edges.given, grads) if grad is not None}
        try:
            if graphs and graded == graphs.graded and not torch.is_grad_enabled():
                return None, *_replayed_gradients(edges, graphs.backward, given, call.integers)
        finally:
            if graphs:
                call.graphs, graphs.pool.holder = None, _nobody
        if graphs and graded != graphs.graded:
            replay.expect(graded)
        # As in a checkpoint: for other results, for a second backward pass, or for one that has a history itself.
        passes = _Passes(replay, call.integers | dict(zip(edges.taken + edges.weights, tensors)))
        with replay.modes.entered():
            passes.forward(tensors[: len(edges.taken)], torch.ops.aten.alias)
        return None, *passes.backward(graded, list(given.values()), torch.is_grad_enabled())


def _replayed_gradients(
    edges: Edges, graph: recording.Recording, given: Values, integers: Values
) -> list[Any]:
    for (x, grad), own in zip(given.items(), graph.inputs):
        dim = edges.dims[x][0]
        real, spare = own.tensor_split([grad.shape[dim]], dim)
        real.copy_(grad)
        spare.zero_()
    found = graph.replayed()
    of_rows = [None if rows is None else edges.cut(x, rows, integers) for x, rows in zip(edges.taken, found)]
    of_weights = found[len(of_rows) :]
    present = [x for x in of_weights if x is not None]
    copies = iter(present and torch._foreach_mul(present, 1))
    return [*of_rows, *(None if x is None else next(copies) for x in of_weights)]
