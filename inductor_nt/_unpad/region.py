"""The ``torch.compile`` back end: for each captured graph, find the masks, check, and run a plan."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch.fx import GraphModule, Node

from .analysis import Analysis
from .axes import Place
from .call import Call, Restart
from .compiler import Compiler
from .nodes import Note, Unsupported, is_tensor
from .plan import Plan, Setting, Verdict

log = logging.getLogger("inductor_nt")

# Keeping a few padded positions is far cheaper than keeping all. A pooler reads column 0 even under left
# padding, and a causal loss then predicts the first real token from the position before it.
_WIDENINGS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda keep: keep,
    lambda keep: F.pad(keep[:, 1:], (1, 0), value=True),
    lambda keep: keep | F.pad(keep[:, 1:], (0, 1)),
)
# An input's number, and where it has a mask's dims.
_Seeds = tuple[tuple[int, Place], ...]


def _failure(error: Exception) -> Note:
    """What compiles padded must run here too, so a fault of ours only costs speed."""
    log.debug("unpad could not rewrite a graph", exc_info=error)
    return Note("graph", None, f"rewriting it failed with {error!r:.300}")


@dataclass(frozen=True)
class Backend:
    compiler: Compiler

    def __call__(self, captured: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        try:
            positions = [keep.numel() for keep in Call.current().keeps]
            return Region(Analysis(captured, positions), self.compiler).run
        except Unsupported as error:
            note = Note("graph", error.stack_trace, str(error))
        except Exception as error:
            note = _failure(error)
        compiled = self.compiler.stock(captured, example_inputs)

        def run_padded(*args: Any) -> Any:
            call = Call.current()
            call.notes.append(note)
            return compiled(*map(call.exact, args))

        return run_padded


class Region:
    def __init__(self, analysis: Analysis, compiler: Compiler) -> None:
        self.analysis, self.compiler = analysis, compiler
        self._data = [number for number, node in enumerate(analysis.inputs) if node.meta["is_data"]]
        self._written = [number for number in self._data if analysis.inputs[number] in analysis.writes.inputs]
        self._plans: dict[tuple[_Seeds, tuple[int, ...], int], Plan] = {}
        # Outputs whose padded positions turned out to be read after a graph break.
        self._exact_outputs: frozenset[Node] = frozenset()
        self._widening = 0
        self._failure: Note | None = None

    def run(self, *args: Any) -> Any:
        call = Call.current()
        if self._failure is None:
            try:
                plan, verdict = self._choose(call, args)
                graph = plan.graph_for(verdict)
            except Exception as error:
                self._failure = _failure(error)
            else:
                try:
                    return self._run(plan, graph, call, args)
                except TorchDynamoException as error:  # It did not compile, so none of it has run.
                    self._failure = _failure(error)
        call.notes.append(self._failure)
        plan = self._padded(call, args)
        return self._run(plan, plan.graph_for(None), call, args)

    def _choose(self, call: Call, args: Sequence[Any]) -> tuple[Plan, Verdict | None]:
        plan = self._plan(call, args, call.places)
        if not plan.reaches_work and call.keeps:
            plan = self._plan(call, args, call.places_or_guess)
        while plan.is_packed:
            verdict = self._check(plan, call, args)
            if not verdict.failed:
                # An N of 0 or 1 would be compiled apart.
                is_tiny = min(slots.shape[0] for slots in verdict.inputs[2::3]) < 2
                return (self._padded(call, args), None) if is_tiny else (plan, verdict)
            plan = plan.without(verdict.failed)
        return plan, None

    def _padded(self, call: Call, args: Sequence[Any]) -> Plan:
        return self._plan(call, args, lambda x: ())

    def _run(self, plan: Plan, graph: Callable[[Sequence[Any]], Any], call: Call, args: Sequence[Any]) -> Any:
        inputs, rewrite = list(args), plan.rewrite
        for number in self._data:
            is_packed = self.analysis.inputs[number] in rewrite.values.rows
            inputs[number] = call.latest(args[number]) if is_packed else call.exact(args[number])
        before = {number: inputs[number].clone() for number in self._written} if plan.is_packed else {}
        with call.as_plain([inputs[number] for number in self._data]):
            outputs = graph(inputs)
        call.plans.append(plan)
        call.notes += plan.notes
        redo = self._redo(call, inputs, before) if plan.is_packed else None
        for number, (node, output) in enumerate(zip(self.analysis.outputs, outputs)):
            if not is_tensor(node):
                continue
            places = self._dims(node, plan.setting.places.get(node, ()))
            if redo and rewrite.is_partial(node) and node not in plan.setting.exact_outputs:
                is_sealed = node in rewrite.values.rows and self._widening == 0
                remedy = functools.partial(self._remedy, redo, number)
                call.mark_partial(output, places, remedy, is_sealed)
            elif places and node not in rewrite.pooled:
                call.mark(output, places)
        return outputs

    def _redo(self, call: Call, inputs: list[Any], before: dict[int, Tensor]) -> Callable[[], Any]:
        """A function that gives this run's outputs as the padded model has them."""
        data = {number: inputs[number] for number in self._data if number not in before}
        versions = call.versions(data.values())

        @functools.cache
        def redo() -> Any:
            is_freed = any(isinstance(x, Tensor) and x.numel() and not call.has_storage(x) for x in inputs)
            if is_freed or call.versions(data.values()) != versions:
                self._keep_exact(*filter(is_tensor, self.analysis.outputs))
                raise Restart
            again = [before[number] if number in before else call.exact(x) for number, x in enumerate(inputs)]
            with self.analysis.traced.meta["modes"].entered():
                return self._padded(call, again).graph_for(None)(again)

        return redo

    def _remedy(self, redo: Callable[[], Any], number: int) -> Tensor:
        self._keep_exact(self.analysis.outputs[number])
        return redo()[number]

    def _keep_exact(self, *outputs: Node) -> None:
        self._exact_outputs = self._exact_outputs.union(outputs)
        self._plans = {key: plan for key, plan in self._plans.items() if not plan.is_packed}

    def _check(self, plan: Plan, call: Call, args: Sequence[Any]) -> Verdict:
        """The widening that passed last is tried first, so that like calls take one sync."""
        others = [] if plan.setting.partial else range(len(_WIDENINGS))
        verdicts = {}
        for number in dict.fromkeys([self._widening if others else 0, *others]):
            verdicts[number] = plan.check(args, [_WIDENINGS[number](keep) for keep in call.keeps])
            if not verdicts[number].failed:
                self._widening = number
                return verdicts[number]
        return verdicts[0]

    def _plan(self, call: Call, args: Sequence[Any], places_of: Callable[[Tensor], Sequence[Place]]) -> Plan:
        seeds = tuple((number, place) for number in self._data for place in places_of(args[number]))
        partial = tuple(number for number in self._data if seeds and call.is_partial(args[number]))
        key = seeds, partial, len(call.keeps) if seeds else 0
        if key not in self._plans:
            inputs, axes = self.analysis.inputs, self.analysis.axes
            places = axes.locate([(inputs[number], place) for number, place in seeds])
            partial_nodes = frozenset(inputs[number] for number in partial)
            self._plans[key] = Plan(
                Setting(self.analysis, self.compiler, places, key[2], partial_nodes, self._exact_outputs)
            )
        return self._plans[key]

    def _dims(self, node: Node, places: Sequence[Place]) -> tuple[Place, ...]:
        return tuple(filter(None, (self.analysis.axes.as_dims(node, place) for place in places)))
