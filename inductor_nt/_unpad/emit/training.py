"""The layers of a training step as two CUDA graphs, one for each pass, where the host would be the limit.

What the forward pass stores lies in one pool for all sizes, so only one call at a time can await its backward pass.
The others run as usual. The pool stays reserved between steps, so it is made only where it is small.
"""

from __future__ import annotations

import logging
import os
import re
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import recording
from .edges import Edges, Run, Values
from .modes import Modes, in_checkpoint, keeps_graph

log = logging.getLogger("inductor_nt")

# Among what a graph is given: the layers that this call has replayed so far.
REPLAYED = ("replayed",)
# By default, all pools together take at most so many bytes, and this part of the device's memory.
_MOST_BYTES, _MOST_SHARE = 5 << 30, 1 / 16
_POOLS: weakref.WeakSet[_Pool] = weakref.WeakSet()
# A pool has room for the largest of so many recent calls.
_RECENT = 256
# Calls with some sizes that run as usual. A recording takes about as long as two replays save.
_PATIENCE = 2
_CHANGED = (
    "inductor_nt.unpad: this backward pass must run the layers again, but a weight or buffer has changed since the forward "
    "pass. Change it after the first backward pass, or set INDUCTOR_NT_GRAPH_GB=0."
)


class _Pool(recording.Pool):
    """`versions` is the compiled code that has run both ways, and `needed` has the weights that its backward pass reads."""

    def __init__(
        self, device: torch.device, size: int, rows: int, versions: Hashable, needed: list[bool]
    ) -> None:
        super().__init__(device, size)
        self.rows, self.versions, self.needed = rows, versions, needed
        self.graphs: dict[Hashable, _Graphs] = {}
        self.holder: Callable[[], Any] = _nobody
        _POOLS.add(self)


def _nobody() -> None:
    return None


class _Graphs(NamedTuple):
    forward: recording.Recording
    backward: recording.Recording
    learnt: list[bool]  # Which results have a history.


class _Call:
    """One that holds the pool, until its backward pass or for as long as autograd holds it."""

    def __init__(self, replay: TrainingReplay, pool: _Pool, graphs: _Graphs, values: Values) -> None:
        self.replay, self.learnt = replay, graphs.learnt
        self.held: tuple[_Pool, _Graphs] | None = pool, graphs
        self.integers = {x: value for x, value in values.items() if x.meta["is_size"]}
        self.weights = [values[x] for x in replay.edges.weights]
        self.addresses = replay.addresses[1:]
        self.passes: _Passes | None = None  # For each backward pass that no graph can do.
        pool.holder = weakref.ref(self)

    @torch.inference_mode(False)
    def run_again(self, taken: Sequence[Tensor], learns: Sequence[bool], replayed: Sequence[Tensor]) -> None:
        """As a checkpoint does. Only the results show a write through ``.data``, or by a fused optimizer.

        `learns` says which inputs wanted a gradient at the time. A weight may have been frozen since, for one pass.
        """
        replay, edges = self.replay, self.replay.edges
        given = zip(edges.taken + edges.weights, [*taken, *self.weights], learns)
        values = self.integers | {
            x: own if own.requires_grad and does else own.detach().requires_grad_(does)
            for x, own, does in given
        }
        replay.give_up()
        with replay.modes.entered():
            pairs = zip(replay.with_spare_rows(values).values(), edges.cut_all(replayed, values).values())
            if all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs):
                self.passes = _Passes(replay, values)
                self.passes.forward(taken, torch.ops.aten.alias)


class _Passes:
    """The layers as a function of the tensors that they take, and its gradients with respect to those and the weights."""

    def __init__(self, replay: TrainingReplay, values: Values) -> None:
        self._edges, self._run, self._values = replay.edges, replay.run, values

    def forward(self, tensors: Sequence[Tensor], alias: Callable[[Tensor], Tensor] = Tensor.detach) -> Any:
        """On aliases, at which the backward pass ends, so that it calls no hook of the user's."""
        edges, values = self._edges, self._values
        pairs = zip(edges.taken + edges.weights, [*tensors, *(values[x] for x in edges.weights)])
        self._inputs = {
            x: alias(own).requires_grad_() if values[x].requires_grad else own for x, own in pairs
        }
        results = edges.results(self._run, values | self._inputs)
        self.learnt, self._results = (
            [x.requires_grad for x in results],
            [x for x in results if x.requires_grad],
        )
        return results

    def backward(
        self, grads: Sequence[Any], retain_graph: bool = False, create_graph: bool = False
    ) -> list[Any]:
        """There is one of `grads` for each result that has a history."""
        results, inputs = self._results, self._inputs.values()
        if not retain_graph:
            del self._results, self._inputs
        given = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(results, grads)]
        wanted = [x for x in inputs if x.requires_grad]
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(self._edges.device.type, enabled=False),
        ):
            found = iter(
                torch.autograd.grad(results, wanted, given, retain_graph, create_graph, allow_unused=True)
            )
        return [next(found) if x.requires_grad else None for x in inputs]


class TrainingReplay:
    """As `Replay`. `versions` tells which compiled code some integers get."""

    def __init__(
        self, edges: Edges, run: Run, inputs: Values, versions: Callable[[Values], Hashable]
    ) -> None:
        self.edges, self.run, self.modes = edges, run, Modes.now(edges.device.type)
        self._versions, self._lock = versions, threading.Lock()
        weights = [inputs[x] for x in edges.weights]
        # Autograd doubles the host's time for a product, and the rest of a step takes as long as 30 of them.
        self._most_rows = 2 * recording.most_rows(weights, edges.device, 30)
        self._budget = _budget(edges.device)
        self._gradient_bytes = sum(x.nbytes for x in weights if x.requires_grad)
        # For each row. What the forward pass stores is known once a backward pass has come.
        self._temporaries, self._stored = recording.temporaries(weights), 0.0
        self._has_learnt = self._has_given_up = False
        self._recent, self._seen = deque[int](maxlen=_RECENT), Counter[Hashable]()
        self.addresses: list[int] = []
        self._pool: _Pool | None = None

    def __call__(self, values: Values, replayed: set[Any]) -> None:
        """A call that has been `replayed` must round alike when it runs again, which it does with no gradients."""
        edges = self.edges
        if self in replayed:
            return values.update(self.with_spare_rows(values))
        if self._has_given_up or not _may_replay():
            return self.run(values)
        with self._lock:
            call = self._call(values)
        if call is None:
            return self.run(values) if self._stored else self._observe(values)
        replayed.add(self)
        values.update(
            zip(edges.given, _Replayed.apply(call, *(values[x] for x in edges.taken), *call.weights))
        )

    def with_spare_rows(self, values: Values) -> Values:
        """The results of a replay, to the bit."""
        edges, sizes = self.edges, self.edges.sizes(values)
        return edges.cut_all(edges.results(self.run, values | sizes, edges.padded(values, sizes)), values)

    def give_up(self) -> None:
        self._has_given_up, self._pool = True, None

    def _observe(self, values: Values) -> None:
        """Only layers that are all trained, in one backward pass, are replayed. The first step allocates more."""
        edges, before = self.edges, recording.allocated(self.edges.device)
        self.run(values)
        if self._has_learnt:
            self._stored = max(recording.allocated(edges.device) - before, 1) / values[edges.total]
        elif learnt := [values[x] for x in edges.given if values[x].requires_grad]:
            learnt[-1].register_hook(self._on_gradient)

    def _on_gradient(self, grad: Tensor) -> None:
        self._has_learnt = True
        if keeps_graph():
            self.give_up()

    def _call(self, values: Values) -> _Call | None:
        """If these sizes have their graphs, the forward one is launched."""
        edges, sizes = self.edges, self.edges.sizes(values)
        self._recent.append(sizes[edges.total])
        rows = max(self._recent)
        addresses = [recording.stream_of(edges.device), *(values[x].data_ptr() for x in edges.weights)]
        if addresses != self.addresses or rows > self._most_rows or self._size(rows) > self._budget:
            self.addresses, self._seen, self._pool = addresses, Counter(), None
        if self._pool and rows > self._pool.rows:
            self._pool = None
        if self._pool and self._pool.holder():
            return None
        key = edges.key(values, sizes), *(values[x].requires_grad for x in edges.taken)
        is_new = not (self._pool and key in self._pool.graphs)
        if is_new and self._seen[key] >= _PATIENCE and self._stored and recording.is_safe():
            try:
                self._pool = self._pool or self._new_pool(values, sizes, rows)
                self._record(key, values | sizes)
            except RuntimeError:  # Most likely for lack of memory.
                log.debug("unpad could not record a training step", exc_info=True)
                self.give_up()
        elif key in self._seen or len(self._seen) < recording.MOST_GRAPHS:
            self._seen[key] += 1
        if not (self._pool and (graphs := self._pool.graphs.get(key))):
            return None
        # The device has been idle since the checks, so it starts before autograd takes its notes.
        edges.filled(graphs.forward.inputs, values)
        graphs.forward.replay()
        return _Call(self, self._pool, graphs, values)

    def _size(self, rows: int) -> int:
        """In the backward pass, the weights' gradients take the place of what was stored."""
        return int(max(self._stored * rows, self._gradient_bytes)) + self._temporaries * rows

    def _new_pool(self, values: Values, sizes: Values, rows: int) -> _Pool | None:
        """Both passes run first, to compile and tune what they need."""
        edges, size, stored = self.edges, self._size(rows), set()
        is_over = size + sum(pool.size for pool in _POOLS) > self._budget
        if is_over or recording.memory(edges.device)[0] < 2 * size:
            self._seen.clear()
            return None

        def noted(x: Tensor) -> Tensor:
            stored.add(x.untyped_storage().data_ptr())
            return x.detach()

        passes = _Passes(self, values | sizes)
        with torch.autograd.graph.saved_tensors_hooks(noted, lambda x: x):
            passes.forward(edges.padded(values, sizes))
        passes.backward([None] * sum(passes.learnt))
        torch.cuda.empty_cache()  # The pool takes the place of what the layers have used so far.
        needed = [values[x].untyped_storage().data_ptr() in stored for x in edges.weights]
        return _Pool(edges.device, size, rows, self._versions(values | sizes), needed)

    def _record(self, key: Hashable, values: Values) -> None:
        edges, pool, passes = self.edges, self._pool, _Passes(self, values)
        if pool and pool.versions == self._versions(values):
            forward = pool.record(passes.forward, [edges.empty(x, values[x], values) for x in edges.taken])
            backward = pool.record(passes.backward, list(compress(forward.outputs, passes.learnt)))
            pool.graphs[key] = _Graphs(forward, backward, passes.learnt)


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
        or torch.is_anomaly_enabled()
        or torch.are_deterministic_algorithms_enabled()
        or (is_one_of_many and torch.distributed.get_world_size() > 1)
    )


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        edges, (pool, graphs) = call.replay.edges, call.held
        results = edges.cut_all(graphs.forward.outputs, call.integers).values()
        ctx.call = call
        ctx.set_materialize_grads(False)
        # Autograd then refuses a change to the same weights as it would without a replay.
        ctx.save_for_backward(*tensors[: len(edges.taken)], *compress(call.weights, pool.needed))
        ctx.mark_non_differentiable(*(x for x, is_learnt in zip(results, call.learnt) if not is_learnt))
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        call, edges = ctx.call, ctx.call.replay.edges
        taken, given = (
            ctx.saved_tensors[: len(edges.taken)],
            dict(compress(zip(edges.given, grads), call.learnt)),
        )
        comes_again = keeps_graph()
        held, call.held = call.held, None
        if held:
            pool, graphs = held
            fits = not torch.is_grad_enabled() and call.addresses == [x.data_ptr() for x in call.weights]
            try:
                if comes_again or not fits:  # The backward graph overwrites what was stored.
                    call.run_again(taken, ctx.needs_input_grad[1:], graphs.forward.outputs)
                if fits:
                    return None, *_replayed_gradients(edges, graphs.backward, given, call.integers)
            finally:
                pool.holder = _nobody
        if call.passes is None:
            raise RuntimeError(_CHANGED)
        return None, *call.passes.backward(list(given.values()), comes_again, torch.is_grad_enabled())


def _replayed_gradients(
    edges: Edges, graph: recording.Recording, given: Values, integers: Values
) -> list[Any]:
    for (x, grad), own in zip(given.items(), graph.inputs):
        dim = edges.dims[x][0]
        real, spare = own.tensor_split([0 if grad is None else grad.shape[dim]], dim)
        spare.zero_()
        if grad is not None:
            real.copy_(grad)
    found = graph.replayed()
    of_rows = [None if rows is None else edges.cut(x, rows, integers) for x, rows in zip(edges.taken, found)]
    of_weights = found[len(of_rows) :]
    present = [x for x in of_weights if x is not None]
    copies = iter(present and torch._foreach_mul(present, 1))
    return [*of_rows, *(None if x is None else next(copies) for x in of_weights)]
