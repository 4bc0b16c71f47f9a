"""Layers that take the host longer to launch than the GPU to run, as one CUDA graph. Only without gradients.

Every call gets its spare rows, recorded or not, so that it always rounds alike.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Sequence

from torch import Tensor

from . import recording
from .edges import Edges, Run, Values

_MOST_ROWS = 1 << 14


class Replay:
    """Stands for `run`."""

    def __init__(self, edges: Edges, run: Run, inputs: Values) -> None:
        self._edges, self._run, self._lock = edges, run, threading.Lock()
        weights = [inputs[x] for x in edges.weights]
        self._most_rows = min(recording.most_rows(weights, edges.device), _MOST_ROWS)
        self._row_bytes = recording.temporaries(weights)
        self._addresses: list[int] = []
        # A second call with some sizes leaves a graph for them.
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, recording.Recording] = {}
        self._pools: dict[Hashable, recording.Pool] = {}

    def __call__(self, values: Values) -> None:
        edges = self._edges
        sizes = edges.sizes(values)
        if sizes[edges.total] > self._most_rows:
            return self._run(values)
        key = recording.stream_of(edges.device), edges.key(values, sizes)
        with self._lock:
            if (addresses := [values[x].data_ptr() for x in edges.weights]) != self._addresses:
                self._addresses, self._seen, self._graphs, self._pools = addresses, set(), {}, {}
            if (graph := self._graphs.get(key)) and not recording.is_watched():
                edges.filled(graph.inputs, values)
                results = graph.replayed()
            else:
                results = self._unrecorded(key, values, sizes)
            values.update(edges.cut_all(results, values))

    def _unrecorded(self, key: tuple[int, Hashable], values: Values, sizes: Values) -> Sequence[Tensor]:
        """Whatever these sizes need is compiled here, and not while recording."""
        edges = self._edges
        run, tensors = (
            functools.partial(edges.results, self._run, values | sizes),
            edges.padded(values, sizes),
        )
        results = run(tensors)
        if key in self._seen and key not in self._graphs and recording.is_safe():
            self._graphs[key] = self._pool(key[0], sizes[edges.total]).record(run, tensors)
        elif len(self._seen) < recording.MOST_GRAPHS:
            self._seen.add(key)
        return results

    def _pool(self, stream: int, rows: int) -> recording.Pool:
        capacity = min(4 ** ((rows - 1).bit_length() + 1 >> 1), self._most_rows)
        if (stream, capacity) not in self._pools:
            self._pools[stream, capacity] = recording.Pool(self._edges.device, capacity * self._row_bytes)
        return self._pools[stream, capacity]
