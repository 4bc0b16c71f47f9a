"""A graph that runs part by part, where parts of one kind share what has been compiled."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .builder import passes_gradient
from .edges import Values, edges_of
from .finite import are_finite
from .pieces import Piece
from .repeats import is_free
from .replay import Replay
from .training import REPLAYED, TrainingReplay


@dataclass(eq=False)
class _Part:
    nodes: list[Node]
    # The tensors that it takes, and those of its own that are needed afterwards.
    taken: list[Node]
    given: list[Node] = field(default_factory=list)
    # What is not needed afterwards.
    freed: list[Node] = field(default_factory=list)
    # Where a tensor must ask for a gradient, as it does in another part of its kind.
    raised: list[int] = field(default_factory=list)
    # What it gives with a history only for that reason.
    lowered: list[Node] = field(default_factory=list)
    kind: Any = None


def _run(parts: Sequence[_Part], values: Values) -> None:
    has_grad = torch.is_grad_enabled()
    for part in parts:
        kind, tensors = part.kind, list(map(values.__getitem__, part.taken))
        for at in part.raised if has_grad else ():
            tensors[at] = tensors[at] if tensors[at].requires_grad else tensors[at].detach().requires_grad_()
        values.update(zip(part.given, kind.run([*map(values.__getitem__, kind.integers), *tensors])))
        for node in part.lowered if has_grad else ():
            values[node] = values[node].detach()
        for node in part.freed:
            del values[node]


def _versions(kinds: Sequence[Any], values: Values) -> Hashable:
    return tuple(kind.entry_for([values[x] for x in kind.integers]) for kind in kinds)


class Layers:
    def __init__(
        self,
        piece: Piece,
        segments: Sequence[list[Node]],
        compiled: Callable[[Piece, int], Any],
        may_replay: bool,
    ) -> None:
        self.piece, self._segments, self._compiled, self._may_replay = piece, segments, compiled, may_replay
        self._steps: list[Any] = []

    def __call__(self, given: Any) -> Any:
        values = dict(zip(self.piece.inputs, map(given.__getitem__, self.piece.keys)))
        self._steps = self._steps or list(self._grouped(self._plan(values), values))
        for step in self._steps:
            step(values, given.get(REPLAYED, set())) if isinstance(step, TrainingReplay) else step(values)
        return map_arg(self.piece.results, values.__getitem__)

    def _grouped(self, parts: list[_Part], inputs: Values) -> Iterator[Any]:
        def can_replay(part: _Part) -> bool:
            is_wanted = self._may_replay and getattr(part.kind, "backend", None) is not None
            return is_wanted and edges_of(self.piece, part.nodes, part.given, inputs) is not None

        for is_replayed, group in itertools.groupby(parts, can_replay):
            own = list(group)
            run, freed = functools.partial(_run, own), {x for part in own for x in part.freed}
            nodes = [node for part in own for node in part.nodes]
            given = [x for part in own for x in part.given if x not in freed]
            edges = edges_of(self.piece, nodes, given, inputs) if is_replayed and own[1:] else None
            if edges and not self.piece.traced.meta["modes"].grad:
                yield Replay(edges, run, inputs)
            elif edges and are_finite(nodes, edges.taken) and not self._writes():
                kinds = list(dict.fromkeys(part.kind for part in own))
                yield TrainingReplay(edges, run, inputs, functools.partial(_versions, kinds))
            else:
                yield run

    def _writes(self) -> bool:
        """A replay keeps the rows that it takes, in case it must run again."""
        return any(node.meta["is_pinned"] for node in self.piece.body)

    def _plan(self, inputs: dict[Node, Any]) -> list[_Part]:
        """The tensors of a call tell apart what looks alike in the graph."""
        learnt = {node for node, x in inputs.items() if getattr(x, "requires_grad", False)}
        parts = []
        kinds: dict[Hashable, list[_Part]] = {}
        for nodes in self._segments:
            inside = set(nodes)
            taken = dict.fromkeys(
                x for node in nodes for x in node.all_input_nodes if x not in inside and not is_free(x)
            )
            parts.append(part := _Part(nodes, list(taken)))
            kinds.setdefault(self._structure(part, inputs), []).append(part)
            for node in nodes:
                if not learnt.isdisjoint(node.all_input_nodes) and passes_gradient(node):
                    learnt.add(node)
        needed = set(self.piece.returned)
        for part in reversed(parts):
            part.given = [node for node in part.nodes if node in needed]
            part.freed = [x for x in part.taken if x not in needed and x.op != "placeholder"]
            needed.update(part.taken)
        for alike in kinds.values():
            self._share(alike, learnt)
        return parts

    def _share(self, alike: list[_Part], learnt: set[Node]) -> None:
        """One graph serves them all, so it gives what any of them is asked for."""
        wanted = sorted({at for part in alike for at, node in enumerate(part.nodes) if node in part.given})
        raised = [at for at in range(len(alike[0].taken)) if any(part.taken[at] in learnt for part in alike)]
        # A write gives its aliases a history too, which `learnt` does not show.
        is_sure = not any(node.meta.get("is_pinned") for node in learnt)
        for part in alike:
            needed, part.given = set(part.given), [part.nodes[at] for at in wanted]
            part.freed += [node for node in part.given if node not in needed]
            part.raised = [at for at in raised if part.taken[at] not in learnt]
            part.lowered = [node for node in part.given if part.raised and is_sure and node not in learnt]
        kind = self._compiled(self.piece.part(alike[0].nodes, alike[0].taken, alike[0].given), len(alike))
        for part in alike:
            part.kind = kind

    def _structure(self, part: _Part, inputs: dict[Node, Any]) -> Hashable:
        numbers = {node: at for at, node in enumerate([*part.taken, *part.nodes])}
        checkpoints: dict[Any, int] = {None: 0}
        traced = self.piece.traced

        def operand(x: Node) -> Any:
            if x.op == "get_attr":
                constant = getattr(traced, str(x.target))
                return (
                    (constant.dtype, constant.device, constant.tolist()) if constant.numel() < 100 else x.name
                )
            return x.name if is_free(x) else numbers[x]

        def described(x: Node) -> Any:
            if x not in inputs:  # Only a value that all parts share may be of unknown form.
                return [x.meta[name] for name in ("form", "dtype", "order")] if "form" in x.meta else x.name
            real, key = inputs[x], x.meta["key"]
            wants_gradient = real.requires_grad and key in traced.meta["static"]
            roles = key in traced.meta["static"], key in traced.meta["written"]
            return x.meta["form"], real.dtype, real.device, wants_gradient, roles

        def line(node: Node) -> Any:
            checkpoint, modes = node.meta["context"]
            notes = checkpoint and id(checkpoint.notes.get("_checkpoint_context_fn"))
            own = checkpoints.setdefault(checkpoint, len(checkpoints)), notes, modes
            return node.target, repr(map_arg((node.args, node.kwargs), operand)), own

        return repr(list(map(described, part.taken))), tuple(map(line, part.nodes))
