"""Layers that take the host longer to launch than the GPU to run, as one CUDA graph. Only without gradients.

Such layers treat all rows alike, and attention ignores those beyond the last sequence. So they can run on a few spare
rows, and one graph serves many batches. Every call gets those rows, recorded or not, so that it always rounds alike.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._primitives.attention.choice import wants_flash
from . import recording
from .builder import reached
from .pieces import Piece

Values = dict[Node, Any]

_MOST_GRAPHS = 256
_HINTS = ("max_seqlen", "key_max_seqlen")
_AROUND_ATTENTION = {"transpose", "flatten", "reshape", "to", getattr}


class Edges(NamedTuple):
    """What some nodes take and give."""

    total: Node  # The number of rows.
    integers: set[Node]  # The others that the results depend on.
    hints: set[Node]
    weights: list[Node]
    offsets: list[Node]
    rows: list[Node]
    given: Sequence[Node]


def _row_dim(x: Node, total: Node) -> int | None:
    sizes = list(x.meta["form"][0]) if "form" in x.meta else []
    return sizes.index(total) if [size for size in sizes if type(size) is not int] == [total] else None


def edges_of(piece: Piece, nodes: Sequence[Node], given: Sequence[Node], inputs: Values) -> Edges | None:
    """None unless spare rows can do these nodes no harm, and a CUDA graph can hold them."""
    meta, inside = piece.traced.meta, set(nodes)
    if not given or not all(
        _is_attention(x) or x.meta.get("is_plain") or x.target in _AROUND_ATTENTION for x in nodes
    ):
        return None
    keys = {x.meta["key"]: x for x in piece.inputs if isinstance(x.meta["key"], tuple)}
    layouts = (key[1] for key, x in keys.items() if key[0] == "total" and _row_dim(given[0], x) is not None)
    if (total := keys.get(("total", layout := next(layouts, None)))) is None:
        return None
    needed = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    taken = [x for x in needed if not x.meta["is_size"]]
    weights = [x for x in taken if x.meta.get("key") in meta["static"]]
    offsets = [x for x in taken if x.meta.get("key") == ("offsets", layout)]
    rows = [x for x in taken if x not in weights and x not in offsets]
    if not (
        all(_row_dim(x, total) is not None for x in (*rows, *given))
        and all((inputs[x].dtype if x in inputs else x.meta["dtype"]).is_floating_point for x in rows)
        and {inputs[x].device for x in taken if x in inputs} == {meta["device"]}
    ):
        return None
    used, hints = set[Node](), set[Node]()
    for node in nodes:
        named = {name: x for name, x in node.kwargs.items() if name not in _HINTS or not _is_attention(node)}
        torch.fx.node.map_arg((node.args, named), used.add)
        hints.update(node.all_input_nodes)
    used, hints = (reached((x for x in own if x.meta["is_size"]), _operands) for own in (used, hints))
    others = inputs.keys() - {total}
    return Edges(total, used & others, (hints - used) & others, weights, offsets, rows, given)


def _operands(node: Node) -> list[Node]:
    return node.all_input_nodes


def _is_attention(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "attend" and not node.kwargs["dropout_p"]


def rounded(rows: int) -> int:
    """Up by at most a sixteenth, or to a multiple of 16."""
    step = 1 << max(rows.bit_length() - 5, 4)
    return -(-rows // step) * step


class Replay:
    """`run` adds the results of the layers to the values that it is given, and so does a call of this."""

    def __init__(
        self, edges: Edges, run: Callable[[Values], None], inputs: Values, device: torch.device
    ) -> None:
        self._edges, self._run, self._device, self._lock = edges, run, device, threading.Lock()
        self._dims: dict[Node, Any] = {x: _row_dim(x, edges.total) for x in (*edges.rows, *edges.given)}
        matrices = [inputs[x] for x in edges.weights if inputs[x].dim() > 1]
        self._most_rows = recording.most_rows(matrices, device) if matrices else 0
        self._widest = max((max(x.shape) * x.itemsize for x in matrices), default=0)
        self._addresses: list[int] = []
        # After a first call with some sizes, the dtypes of the results. After a second, a graph and its tensors.
        self._seen: dict[Hashable, dict[Node, torch.dtype]] = {}
        self._graphs: dict[Hashable, tuple[Callable[[], None], Values]] = {}
        self._arenas: dict[Hashable, recording.Arena] = {}

    def __call__(self, values: Values) -> None:
        edges, count = self._edges, values[self._edges.total]
        if (rows := rounded(count)) > self._most_rows:
            return self._run(values)
        integers = {x: values[x] for x in edges.integers} | {edges.total: rows}
        if wants_flash(self._device):  # Only then do they choose a kernel.
            integers |= {x: 1 << (values[x] - 1).bit_length() for x in edges.hints}
        key = recording.stream_of(self._device), *integers.values(), *(len(values[x]) for x in edges.offsets)
        with self._lock:
            if found := self._recorded(key, values, integers):
                replay, own = found
                for x in edges.offsets:
                    own[x].copy_(values[x])
            else:
                own = values | integers | {x: self._new(x, rows, values[x].dtype).zero_() for x in edges.rows}
                replay = functools.partial(self._run, own)
            for x in edges.rows:
                own[x].narrow(self._dims[x], 0, count).copy_(values[x])
            replay()
            for x in edges.given:
                values[x] = self._new(x, count, own[x].dtype).copy_(own[x].narrow(self._dims[x], 0, count))
            if not found and len(self._seen) < _MOST_GRAPHS:
                self._seen[key] = {x: own[x].dtype for x in edges.given}

    def _new(self, x: Node, rows: int, dtype: torch.dtype, arena: recording.Arena | None = None) -> Tensor:
        sizes = [rows if size is self._edges.total else size for size in x.meta["form"][0]]
        order = list(x.meta.get("order") or range(len(sizes)))
        if arena is None:
            return torch.empty_permuted(sizes, order, dtype=dtype, device=self._device)
        return arena.like(x, torch.empty_permuted(sizes, order, dtype=dtype, device="meta"), rows)

    def _recorded(
        self, key: Any, values: Values, integers: Values
    ) -> tuple[Callable[[], None], Values] | None:
        edges = self._edges
        if (addresses := [values[x].data_ptr() for x in edges.weights]) != self._addresses:
            self._addresses, self._seen, self._graphs, self._arenas = addresses, {}, {}, {}
        if torch._C._len_torch_dispatch_stack():  # Somebody watches each op.
            return None
        if key not in self._graphs and key in self._seen and recording.is_safe():
            self._graphs[key] = self._record(key, values, integers)
        return self._graphs.get(key)

    def _record(self, key: Any, values: Values, integers: Values) -> tuple[Callable[[], None], Values]:
        edges, rows = self._edges, integers[self._edges.total]
        capacity = 4 ** ((rows - 1).bit_length() + 1 >> 1)
        if (place := (key[0], capacity)) not in self._arenas:
            self._arenas[place] = recording.Arena(self._device, min(capacity, self._most_rows), self._widest)
        arena, dtypes = self._arenas[place], {x: values[x].dtype for x in edges.rows} | self._seen[key]
        with torch.inference_mode(False):
            tensors = {x: self._new(x, rows, dtype, arena) for x, dtype in dtypes.items()}
            tensors |= {x: values[x].clone() for x in edges.offsets}
        # Whatever these integers need is compiled here, and not while recording.
        self._run(values | integers | tensors)

        def run() -> None:
            self._run(own := values | integers | tensors)
            for x in edges.given:
                tensors[x].copy_(own[x])

        return arena.record(run), tensors
