"""Runs a graph, and guards those of its outputs whose padded positions it skipped."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..analysis.heads import OPERAND
from ..emit.compiler import Given
from ..emit.modes import checkpoints
from ..emit.runtime import laid_out, picked
from ..emit.training import REPLAYED
from ..guard import steps, tensor
from ..guard.deferred import Deferred, Head
from ..guard.form import Form, Mask
from ..guard.guarded import Guarded
from ..guard.steps import Step, Watched
from ..nodes import Note, stride_order, value
from .call import Call
from .graphs import Choice
from .inputs import Inputs, add_form
from .masks import Mark
from .plan import Plan, Verdict
from .telling import of_breaks, warn

READ_AFTER_BREAK = "padded positions are read after a graph break"
READ_OUTSIDE = "padded positions of an output are read"


class Lessons:
    """What a graph has learnt, in one mode, from those who read its outputs."""

    def __init__(self) -> None:
        self.exact_outputs: dict[Node, str] = {}
        self.first_call: Any = None
        self._before = weakref.WeakKeyDictionary[Any, dict[Node, str]]()

    def in_force(self) -> dict[Node, str]:
        """A checkpoint runs a call again in the backward pass, and it must then take the course that it took."""
        if not (around := checkpoints()):
            return self.exact_outputs
        then = next((self._before[one] for one in around if one in self._before), dict(self.exact_outputs))
        self._before.update(dict.fromkeys(around, then))
        return then


def run_graph(
    call: Call,
    inputs: Inputs,
    plan: Plan,
    verdict: Verdict,
    choice: Choice,
    lessons: Lessons,
    padded: Callable[[], Plan],
) -> list[Any]:
    given, graph = verdict.added_to(inputs.given()) | dict(choice.inputs), choice.built.graph
    given[REPLAYED], meta = set(), plan.setting.traced.meta
    has_guards = any(one.is_guarded and number not in verdict.exact for number, one in enumerate(plan.exits))
    new_step = functools.partial(_GraphStep, call, inputs, given, plan, verdict, choice, lessons, padded)
    # The device has been idle since the checks. So unless the graph changes what the step keeps, it goes first.
    is_early = has_guards and bool(meta["written"] or meta["draws"])
    step = new_step() if is_early else None
    results = graph(given)
    step = new_step() if has_guards and not is_early else step
    call.ran(plan, verdict, choice)
    call.notes += plan.notes
    sizes, ways = plan.sizes(given)
    outputs = list(sizes)
    for number, result in zip(plan.tensor_exits, results):
        outputs[number] = result
    if step:
        step.sizes, step.witnesses = sizes, results[len(plan.tensor_exits) + len(plan.doubt_exits) :]
        for number, guarded in tensor.wrap(Guarded, step, step.forms(results, given), inputs.args).items():
            outputs[number], guarded.sources = guarded, step.sources.pop(number, ())
        _rehearse(call, step, lessons)
    nodes = plan.setting.analysis
    for (number, (base, way)), arguments in zip(plan.views.items(), ways):
        x = (
            inputs.args[nodes.inputs.index(base)]
            if base.op == "placeholder"
            else outputs[list(nodes.outputs).index(base)]
        )
        if type(x) is Guarded:  # They must share memory, as they do in the padded model.
            for node, (args, kwargs) in zip(way, arguments):
                with node.meta["modes"].entered():
                    x = node.target(x, *args, **kwargs)  # type: ignore[operator]
            outputs[number] = x
    if meta["has_break"]:
        _mark(
            call,
            dict(enumerate(inputs.masks)) | {n: one.mask for n, one in verdict.layouts.items()},
            plan,
            outputs,
        )
    return outputs


def _mark(call: Call, masks: dict[int, Mask], plan: Plan, outputs: list[Any]) -> None:
    """Tell later graphs which dims the masks describe."""
    for number, places in plan.output_places.items():
        call.mark(
            outputs[number], tuple(Mark(masks[one.layout], *one[1:]) for one in places if one.layout in masks)
        )


def _rehearse(call: Call, step: _GraphStep, lessons: Lessons) -> None:
    """FSDP frees a layer's weights as it ends. So in the first call, before anybody can read, compute it padded too."""
    lessons.first_call = lessons.first_call or call.token
    if step.plan.setting.traced.meta["frees_weights"] and lessons.first_call is call.token:
        for cell in list(step.cells.values()):
            steps.exact(cell)


class _GraphStep(Step):
    def __init__(
        self,
        call: Call,
        inputs: Inputs,
        given: dict[Any, Any],
        plan: Plan,
        verdict: Verdict,
        choice: Choice,
        lessons: Lessons,
        padded: Callable[[], Plan],
    ) -> None:
        meta, args = plan.setting.traced.meta, list(inputs.args)
        self.token, self.plan, self.verdict, self.built = call.token, plan, verdict, choice.built
        self._can_defer, self.sources = choice.can_defer, dict[int, list[Tensor]]()
        self.lessons, self._padded, self.sizes, self._breaks = lessons, padded, (), call.memory.breaks
        self.layouts = {**inputs.layouts, **verdict.layouts}
        # All but the tensors of the traced graph, which `inputs` has, and which come first.
        self._given = {
            key: x
            for key, x in itertools.islice(given.items(), len(args), None)
            if key[0] not in ("rows", "doubt", "mask")
        }
        self._entries = {number: inputs.entries[number] for number in inputs.guarded}
        for number in inputs.guarded:
            args[number] = args[number].state.cell
        own = [number for number in meta["copied"] if number not in self._entries]
        # After a break the model itself may go on to change them, and the copies serve.
        self._originals = Watched(
            [args[n] for n in own if n not in meta["written"] and not meta["has_break"]]
        )
        for number in own:
            args[number] = _copy_with_strides(args[number])
        for number in meta["data"]:  # Their history is none of ours to keep.
            if getattr(args[number], "requires_grad", False):
                args[number] = args[number].detach()
        watched = Watched([args[number] for number in meta["watched"] if number not in self._entries])
        super().__init__(args, watched, inputs.device, meta["draws"])

    def recompute(self, found: Any) -> None:
        self._originals.check()
        super().recompute(found)

    def forms(self, results: Sequence[Any], given: Given) -> dict[int, Form]:
        plan, found = self.plan, {}
        doubts = dict(zip(plan.doubt_exits, results[len(plan.tensor_exits) :]))
        for number, result in zip(plan.tensor_exits, results):
            one = plan.exits[number]
            if one.geometry is not None:
                geometry = one.geometry._replace(sizes=self.sizes[number])
                found[number] = Form(result, self.layouts[one.layout], geometry)  # type: ignore[index]
                if number in self.built.deferred:
                    found[number] = self._deferred(number, found[number], given)
            elif one.doubt is not None and number not in self.verdict.exact:
                found[number] = Form(result, doubt=doubts[number], spans=one.spans)
        return found

    def _deferred(self, number: int, form: Any, given: Given) -> Form:
        """The weights are copied, so that it can still be read after the optimizer's step."""
        (graph, later), modes, graphs = self.built.deferred[number], self.modes, self.plan.graphs
        keys = [key for key in graph.piece.keys if key != OPERAND and isinstance(given[key], Tensor)]
        numbers = {key: given[key] for key in graph.piece.keys if key != OPERAND and key not in keys}
        total, node = len(form.layout.slots), self.plan.setting.analysis.outputs[number]
        classes = math.prod(form.geometry.packed(1))

        def run(tensors: Sequence[Tensor], count: int) -> Tensor:
            with modes._replace(grad=modes.grad and torch.is_grad_enabled()).entered():
                return graph(
                    numbers | dict(zip([OPERAND, *keys], tensors)) | {("total", later.layout): count}
                )

        def give_up() -> None:
            graphs.may_defer &= steps.is_replaying()

        def whole(tensors: Sequence[Tensor]) -> Tensor:
            give_up()
            return run(tensors, total)

        def rows(tensors: Sequence[Tensor], index: Tensor) -> Tensor:
            result = run([picked(tensors[0], index, later.dim or 0), *tensors[1:]], len(index))
            return result.movedim(at.dims[at.position], 0).reshape(len(index), classes)

        at, weights = form.geometry, [given[key] for key in keys]
        is_small = total * classes <= sum(x.numel() for x in weights)
        if not self._can_defer or (is_small and len(node.users) == 1):
            return form.holding(run([form.data, *weights], total))
        own = zip([OPERAND, *keys], [form.data, *(x.clone() for x in weights)])
        tensors = self.sources[number] = [x if key in later.learnt else x.detach() for key, x in own]
        head = None if later.dim is None else Head(rows, [x.detach() for x in tensors], total, give_up)
        return Deferred.of_rows(whole, tensors, value(node).dtype, head, form.layout, at)

    def again(self, inputs: list[Any]) -> tuple[Any, Sequence[Tensor]]:
        given = self._with(inputs)
        for number, entry in self._entries.items():
            form = inputs[number] if entry.wide is None else inputs[number].as_dense()
            add_form(given, number, form if form.layout else form.holding(self._laid_out(number, form.data)))
        results = self.built.graph(given)
        return self.forms(results, given), results[len(self.plan.tensor_exits) + len(self.plan.doubt_exits) :]

    def padded(self, inputs: list[Any]) -> Any:
        inputs = [
            self._laid_out(number, x) if number in self._entries else x for number, x in enumerate(inputs)
        ]
        return dict(zip(self._padded().tensor_exits, self._padded().uncompiled(self._with(inputs))))

    def was_read(self, index: int) -> Callable[[], None] | None:
        lessons, reason = self.lessons, READ_OUTSIDE if self.token.is_over else READ_AFTER_BREAK
        is_news = not lessons.exact_outputs
        lessons.exact_outputs.setdefault(self.plan.setting.analysis.outputs[index], reason)
        if call := Call.active():
            call.notes.append(Note("read", None, reason))
        return functools.partial(_warn, reason, self._breaks) if is_news and not self.token.is_quiet else None

    def _with(self, inputs: list[Any]) -> dict[Any, Any]:
        """A write goes to a copy, so that it does not happen twice."""
        written = self.plan.setting.traced.meta["written"]
        return self._given | {
            number: x.clone() if number in written else x for number, x in enumerate(inputs)
        }

    def _laid_out(self, number: int, x: Tensor) -> Tensor:
        return laid_out(x, x.shape, stride_order(value(self.plan.setting.analysis.inputs[number])))


def _copy_with_strides(x: Tensor) -> Tensor:
    """The compiled graph relies on them."""
    if x.is_contiguous():
        return x.detach().clone()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return x.detach().as_strided([extent], [1]).clone().as_strided(x.shape, x.stride())


def _warn(reason: str, breaks: Sequence[str]) -> None:
    message = (
        f"{reason} at {{line}}, so the model ran padded to give their values, and will from now on. To keep the gain, "
        "read only real positions: multiply by the mask, or index with it. If the values there do not matter, pass "
        'padding="zeros" to unpad.'
    )
    warn("\n".join([message, *of_breaks(breaks if reason == READ_AFTER_BREAK else ())]))
