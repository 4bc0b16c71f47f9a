"""The ``torch.compile`` back end: for each captured graph, find the masks, check, and run a plan."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node

from ..analysis.filling import keeps_a_cache, with_queries
from ..analysis.graph import Analysis
from ..analysis.sources import with_sources
from ..capture.trace import trace
from ..emit.compiler import CompileError, Compiler
from ..emit.modes import must_repeat
from ..guard import tensor
from ..guard.guarded import Guarded
from ..nodes import Note, Unsupported
from .call import Call
from .inputs import Inputs
from .late import Disproved
from .outputs import Lessons, run_graph
from .plan import Plan, Setting, Verdict

log = logging.getLogger("inductor_nt")

# Keeping a few padded positions is far cheaper than keeping all. A pooler reads column 0 even under left
# padding, and a causal loss then predicts the first real token from the position before it.
_WIDENINGS = ((False, False, False), (True, False, False), (False, True, False))
_KEEP_ALL = (False, False, True)
_TRIES = 3


def _failure(error: BaseException) -> Note:
    """What compiles padded must run here too, so a fault of ours only costs speed."""
    log.debug("unpad could not rewrite a graph", exc_info=error)
    return Note("fault", None, f"rewriting it failed with {error!r:.300}")


@dataclass(frozen=True, eq=False)
class Backend:
    compiler: Compiler

    def __call__(self, captured: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        try:
            return Region(trace(captured), self.compiler).run
        except Unsupported as error:
            note = Note("graph", error.stack_trace, str(error))
        except Exception as error:
            note = _failure(error)
        if hasattr(InstructionTranslator.current_tx().output, "has_selections"):
            raise Unsupported(
                note.reason
            )  # Dynamo then traces the frame again, and breaks the graph at them.
        fake = detect_fake_mode().from_tensor  # type: ignore[union-attr]
        compiled = self.compiler.backend(
            captured, [fake(x) if type(x) is Guarded else x for x in example_inputs]
        )

        def run_padded(*args: Any) -> Any:
            if call := Call.active():
                call.notes.append(note)
            return compiled(*map(tensor.lent, args))

        return run_padded


class Region:
    def __init__(self, traced: GraphModule, compiler: Compiler) -> None:
        call = Call.active()
        traced.meta["positions"] = (
            [mask.tensor.numel() for mask in call.masks.masks] if call and call.masks else []
        )
        self.traced, self.analysis, self.compiler = traced, Analysis.of(traced), compiler
        self._plans: dict[Any, Plan] = {}
        self._lessons: dict[Any, Lessons] = defaultdict(Lessons)
        self._failure: Note | None = None
        self._padded = functools.cache(
            functools.partial(Plan, Setting(traced, self.analysis, compiler, {}, {}, {}, {}))
        )
        self._may_fill = not traced.meta["modes"].grad and keeps_a_cache(self.analysis)
        self._filled_plans: dict[Plan, Plan | None] = {}
        # 1 once a call has been filled. Until then, less one for each that has not.
        self._fills = 0

    def run(self, *args: Any) -> Any:
        call = Call.active() or Call()
        inputs, failure = Inputs(self.traced, self.analysis, args), self._failure
        if failure is None:
            try:
                plan, verdict = self._choose(call, inputs)
                choice = _planned(plan.graphs.choose, verdict, lambda: verdict.added_to(inputs.given()))
            except _CheckError as error:  # Perhaps bad input, of which the model itself should tell.
                failure = _failure(error.__cause__ or error)
            except _PlanError as error:
                failure = self._failure = _failure(error.__cause__ or error)
            else:
                try:
                    return run_graph(
                        call, inputs, plan, verdict, choice, self._lessons[call.mode], self._padded
                    )
                except Disproved:
                    return self.run(*args)
                except CompileError as error:
                    failure = self._failure = _failure(error.__cause__ or error)
        call.notes.append(failure)
        inputs.settle(inputs.guarded)
        plan = self._padded()
        return run_graph(
            call,
            inputs,
            plan,
            Verdict(),
            plan.graphs.choose(Verdict(), dict),
            self._lessons[call.mode],
            self._padded,
        )

    def _choose(self, call: Call, inputs: Inputs) -> tuple[Plan, Verdict]:
        plan = self._plan(call, inputs, call.marks)
        if not plan.reaches_work and call.masks:
            plan = self._plan(call, inputs, call.marks_or_guess)
        if (found := self._filled(plan, call, inputs)) is not None:
            return found
        while True:
            with call.quietly(bool(plan.notes)):  # The plan's own note names the op that reads them.
                inputs.settle([n for n in inputs.guarded if self.analysis.inputs[n] in plan.padded])
            verdict = self._check(plan, call, inputs)
            if not verdict.failed:
                return plan, verdict
            plan = _planned(plan.without, verdict.failed)

    def _filled(self, plan: Plan, call: Call, inputs: Inputs) -> tuple[Plan, Verdict] | None:
        """The plan for a prompt, if this call is one. Where none of the first few calls is, no later one is tried."""
        if not self._may_fill or inputs.guarded or self._fills <= -_TRIES:
            return None
        if plan not in self._filled_plans:
            self._filled_plans[plan] = _planned(_filled_plan, plan.setting, len(inputs.masks))
        filled = self._filled_plans[plan]
        if filled is None:
            return None
        verdict = _verdict(filled, call, inputs, _WIDENINGS[0])
        if verdict.failed or any(len(one.slots) < 2 for one in verdict.layouts.values()):
            self._fills -= self._fills <= 0
            return None
        self._fills = 1
        return filled, verdict

    def _check(self, plan: Plan, call: Call, inputs: Inputs) -> Verdict:
        """The widening that passed last is tried first, so that like calls take one sync.

        For a call that must be repeatable it is the one that passed first, which no later call changes.
        """
        check, verdicts = functools.partial(_verdict, plan, call, inputs), {}
        is_fixed = must_repeat(self.traced)
        first = plan.widenings.get(is_fixed, 0)
        for number in dict.fromkeys([first, *range(len(_WIDENINGS) if plan.made else 0)]):
            verdict = verdicts[number] = check(_WIDENINGS[number])
            if not verdict.failed or (number == 0 and plan.is_hopeless.get(verdict.failed)):
                break
        if not (is_fixed and is_fixed in plan.widenings):
            plan.widenings[is_fixed] = 0 if verdict.failed else number
        if 0 in verdicts and verdicts[0].failed:
            plan.is_hopeless.setdefault(verdicts[0].failed, bool(verdict.failed))
        if verdict.failed:
            return verdicts[0]
        # An N of 0 or 1 would be compiled apart.
        return check(_KEEP_ALL) if any(one.kept < 2 for one in verdict.layouts.values()) else verdict

    def _plan(self, call: Call, inputs: Inputs, marks_of: Callable[[Tensor], Sequence[Any]]) -> Plan:
        exact_outputs = self._lessons[call.mode].in_force()
        key = inputs.read(marks_of), *exact_outputs
        if key not in self._plans:
            self._plans[key] = _planned(self._new_plan, inputs, dict(exact_outputs))
        return self._plans[key]

    def _new_plan(self, inputs: Inputs, exact_outputs: dict[Node, str]) -> Plan:
        nodes, axes = self.analysis.inputs, self.analysis.axes
        entries = {nodes[number]: entry for number, entry in inputs.entries.items()}
        seeds = [(nodes[number], place) for number, place in inputs.seeds]
        # Rows have the layout that they come with, whatever else they meet.
        own = {
            x: [axes.as_factors(x, place)] for x, place in seeds if x in entries and entries[x].wide is None
        }
        fixed = {number: layout.has_spare_rows for number, layout in inputs.layouts.items()}
        places, sources = with_sources(self.analysis, axes.locate(seeds) | own, len(inputs.masks))
        return Plan(
            Setting(self.traced, self.analysis, self.compiler, places, fixed, entries, exact_outputs, sources)
        )


def _filled_plan(setting: Setting, masks: int) -> Plan | None:
    places, sources = with_queries(setting.analysis, setting.places, setting.sources, masks)
    plan = Plan(setting._replace(places=places, sources=sources, is_filled=True))
    return plan if plan.is_packed and not (plan.is_guarded or plan.notes) else None


def _verdict(plan: Plan, call: Call, inputs: Inputs, widening: tuple[bool, ...]) -> Verdict:
    given = inputs.given()
    if plan.made:
        given["widening"] = _flags(widening, inputs.device)
    try:
        return plan.check(given, inputs.masks, call.answers, any(widening))
    except CompileError as error:
        raise _PlanError from error.__cause__
    except (RuntimeError, IndexError) as error:
        raise _CheckError from error


class _PlanError(Exception):
    """This graph cannot be packed."""


class _CheckError(Exception):
    """This call's checks did not run."""


def _planned(make: Callable[..., Any], *args: Any) -> Any:
    try:
        return make(*args)
    except Exception as error:
        raise _PlanError from error


@functools.cache
def _flags(flags: tuple[bool, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(flags, device=device)
