"""A captured graph for given masks: a small graph of checks, and the packed graphs that it chooses among."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from . import carries as table
from . import runtime
from .analysis import HEAVY, Analysis
from .attention import Kind
from .axes import Place
from .compiler import Compiler
from .doubts import Leak
from .nodes import Note, Proxy, hint, is_tensor, name_of, op_of, operands, ops, shape
from .rewrite import Rewrite
from .values import Values

_CONVOLUTIONS = ops("conv1d conv2d convolution")


class Setting(NamedTuple):
    """All that a plan depends on, apart from the nodes that it leaves padded."""

    analysis: Analysis
    compiler: Compiler
    places: dict[Node, list[Place]]
    masks: int
    partial: frozenset[Node]
    exact_outputs: frozenset[Node]


class Verdict(NamedTuple):
    """What the checks found for one call. `inputs` are the keep, offsets and slots of each mask."""

    failed: tuple[int, ...]
    inputs: list[Tensor]
    kinds: list[tuple[Kind, ...]]


class _Compiled(NamedTuple):
    function: Callable[..., Any]
    taken: list[int]

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.function(*[inputs[number] for number in self.taken])


class Plan:
    def __init__(self, setting: Setting, padded: Collection[Node] = (), leaks: Sequence[Leak] = ()) -> None:
        self.setting, self.padded, self.leaks = setting, set(padded), list(leaks)
        self.rewrite = self._rewrite(())
        while found := self.rewrite.doubts.leaks:
            self.leaks += found
            self.padded = self._with_remedy(found)
            self.rewrite = self._rewrite(())
        self.is_packed = bool(self.rewrite.values.rows)
        self.reaches_work = any(op_of(node) in HEAVY for node, own in setting.places.items() if own)
        # Products that the mask does not reach, as after eager code has lost track of its dims.
        self.unreached = set() if self.reaches_work else setting.analysis.sized_as_positions
        self._check: _Compiled | None = None
        self._graphs: dict[tuple[Kind, ...], _Compiled] = {}
        self._successors: dict[tuple[int, ...], Plan] = {}

    @functools.cached_property
    def notes(self) -> list[Note]:
        """Why anything runs padded."""
        notes = [Note.at(leak.cause, leak.reason) for leak in self.leaks]
        if self.is_packed and not notes:
            padded = (node for node, _, is_packed in self.work() if not is_packed)
            notes = [Note.at(node, f"no rule leads to a packed form of {name_of(node)}") for node in padded]
        return list(dict.fromkeys(notes))

    def without(self, failed: tuple[int, ...]) -> Plan:
        """The plan for calls that fail these checks. After a few, it leaves all padded, to spare compilations."""
        if failed not in self._successors:
            requirements = list(self.rewrite.doubts.requirements.values())
            leaks = [leak for number in failed for leak in requirements[number]]
            padded = (
                self._with_remedy(leaks)
                if len(self._successors) < 2
                else set(self.setting.analysis.graph.nodes)
            )
            self._successors[failed] = Plan(self.setting, padded, self.leaks + leaks)
        return self._successors[failed]

    def check(self, args: Sequence[Any], keeps: Sequence[Tensor]) -> Verdict:
        """This is the call's one sync."""
        if self._check is None:
            self._check = self._compile_check(keeps[0].device)
        indices, summary = self._check([*args, *(x for keep in keeps for x in (keep, None, None))])
        numbers = iter(summary.tolist())
        inputs = []
        for keep, (offsets, order) in zip(keeps, indices):
            inputs += [keep, offsets, order[: self.setting.compiler.rows_for(next(numbers), keep.numel())]]
        flags = itertools.islice(numbers, len(self.rewrite.doubts.requirements))
        failed = tuple(number for number, fails in enumerate(flags) if fails)
        kinds = [tuple(itertools.compress(Kind, (*pair, True))) for pair in zip(numbers, numbers)]
        return Verdict(failed, inputs, kinds)

    def graph_for(self, verdict: Verdict | None) -> Callable[[Sequence[Any]], Any]:
        """The graph that suits the verdict, as a function of the region's arguments."""
        inputs, allowed = (verdict.inputs, verdict.kinds) if verdict else ([], [])
        usable = [kinds for kinds in self._graphs if all(kind in own for kind, own in zip(kinds, allowed))]
        kinds = min(usable) if usable else self._new_kinds(allowed)
        if kinds not in self._graphs:
            rewrite = self._rewrite(kinds) if kinds else self.rewrite
            module, taken = rewrite.values.builder.cut(
                tuple(rewrite.outputs), list(rewrite.effects.values()), True
            )
            self._graphs[kinds] = _Compiled(self.setting.compiler.model(module), taken)
        return lambda args: self._graphs[kinds]([*args, *inputs])

    def work(self) -> list[tuple[Node, int, bool]]:
        """Each product over positions: its multiplications in the padded model, and whether it is packed."""
        places, factors = self.setting.places, self.setting.analysis.axes.factors
        symbols = [
            set(free_symbols([factors[node][index].size for index in own[0][1:] if index is not None]))
            for node, own in places.items()
            if own and node.op == "placeholder"
        ]

        def has_positions(x: Node) -> bool:
            return bool(places.get(x)) or any(
                own and own <= set(free_symbols(list(shape(x)))) for own in symbols
            )

        return [
            (node, _multiplications(node), node in self.rewrite.values.rows or node in self.rewrite.fused)
            for node in self.setting.analysis.graph.nodes
            if op_of(node) in table.PRODUCTS | _CONVOLUTIONS
            and (node in self.unreached or any(map(has_positions, filter(is_tensor, operands(node)))))
        ]

    def _new_kinds(self, allowed: list[tuple[Kind, ...]]) -> tuple[Kind, ...]:
        """A mask that has changed its kind may do so again, so it gets the kernel that takes any."""
        return tuple(
            own[0] if all(old[number] in own for old in self._graphs) else Kind.ANY
            for number, own in enumerate(allowed)
        )

    def _rewrite(self, kinds: Sequence[Kind]) -> Rewrite:
        analysis, compiler, places, masks, partial, exact_outputs = self.setting
        values = Values(analysis, places, masks, compiler.rounds_rows)
        return Rewrite(values, partial, self.padded, exact_outputs, kinds)

    def _with_remedy(self, leaks: Sequence[Leak]) -> set[Node]:
        more = self.rewrite.remedy(leaks) - self.padded
        return self.padded | more if more else set(self.setting.analysis.graph.nodes)

    def _compile_check(self, device: torch.device) -> _Compiled:
        rewrite, builder = self.rewrite, self.rewrite.values.builder
        indices = [builder.call(runtime.index, packing.keep) for packing in rewrite.values.packings]
        flags = [Proxy(flag, builder) for flag in rewrite.doubts.requirements]
        flags += [
            Proxy(verdict, builder)[place] for verdict in rewrite.attentions.verdicts for place in (1, 2)
        ]
        summary = builder.call(runtime.summary, [index[0][-1] for index in indices], flags)
        effects = [effect for node, effect in rewrite.effects.items() if node in rewrite.known]
        module, taken = builder.cut((indices, summary), effects, False)
        return _Compiled(self.setting.compiler.check(module, device), taken)


def _multiplications(node: Node) -> int:
    tensors = [[hint(size) for size in shape(x)] for x in operands(node)]
    results = math.prod(map(hint, shape(node)))
    if op_of(node) is table.SDPA:
        return 2 * results * tensors[1][-2]
    if op_of(node) in _CONVOLUTIONS:
        return results * math.prod(tensors[1][1:])
    return results * tensors[op_of(node) in ops("addmm baddbmm")][-1]
