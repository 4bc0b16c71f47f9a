"""One ATen op on guarded tensors. It becomes a graph of one node, which the usual pass runs at once."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import _disable_current_modes

from .. import rules  # noqa: F401
from ..analysis.graph import Analysis
from ..analysis.rewrite import Entry, Rewrite
from ..capture.normalise import respell
from ..capture.writes import Writes
from ..emit.builder import Immediate
from ..emit.modes import Modes
from ..emit.values import Values
from ..nodes import Factor, Place, is_float, is_tensor, is_tuple, memory
from ..rule import rule_of
from .form import Form, Layout


class NeedsExact(Exception):
    """The op reads skipped positions of the tensors with these numbers."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers = numbers


class Op:
    """A call, with its tensors taken out."""

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Any]) -> None:
        def slot(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            tensors.append(x)
            return _Slot(len(tensors) - 1)

        self.func, self._arguments = func, map_aggregate((tuple(args), kwargs), slot)

    def signature(self) -> str:
        return repr((self.func, self._arguments))

    def arguments(self, tensors: Sequence[Any]) -> Any:
        return map_aggregate(self._arguments, lambda x: tensors[x.number] if type(x) is _Slot else x)

    def __call__(self, tensors: Sequence[Any]) -> Any:
        args, kwargs = self.arguments(tensors)
        return self.func(*args, **kwargs)


class _Slot:
    def __init__(self, number: int) -> None:
        self.number = number

    def __repr__(self) -> str:
        return f"<{self.number}>"


class Operand(NamedTuple):
    """All that the graph of an op depends on, of one tensor. Rows have factors, and a place."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_guarded: bool
    wants_gradient: bool
    factors: tuple[Factor, ...] = ()
    place: Place | None = None


def layouts_of(forms: Sequence[Any]) -> list[Layout]:
    return list(dict.fromkeys(form.layout for form in forms if isinstance(form, Form) and form.layout))


_traced: OrderedDict[Any, Traced] = OrderedDict()
_MOST_TRACED = 2048  # A few ops for each S that a training run meets.


def traced(op: Op, tensors: Sequence[Tensor], forms: Sequence[Form | None], device: torch.device) -> Traced:
    layouts, modes = layouts_of(forms), Modes.now(device.type)

    def described(x: Tensor, form: Form | None) -> Operand:
        operand = Operand(
            tuple(x.shape), x.stride(), x.dtype, form is not None, x.requires_grad and modes.grad
        )
        if not (form and form.layout and (at := form.geometry)):
            return operand
        place = Place(layouts.index(form.layout), at.batch, at.position)
        return operand._replace(factors=tuple(map(Factor, at.dims, at.sizes)), place=place)

    operands = tuple(map(described, tensors, forms))
    key = op.signature(), operands, modes, device, torch.get_default_dtype()
    if not (found := _traced.pop(key, None)):
        # A selective checkpoint would keep a result on meta tensors as its own.
        with _disable_current_modes():
            found = Traced(op, operands, modes, device)
    _traced[key] = found
    if len(_traced) > _MOST_TRACED:
        _traced.popitem(last=False)
    return found


class Traced:
    """The graph of an op on such operands."""

    def __init__(self, op: Op, operands: Sequence[Operand], modes: Modes, device: torch.device) -> None:
        graph, self.operands = Graph(), operands
        self.guarded = [number for number, operand in enumerate(operands) if operand.is_guarded]
        metas = [torch.empty_strided(x.sizes, x.strides, dtype=x.dtype, device="meta") for x in operands]
        self.inputs = [graph.placeholder(f"input_{number}") for number in range(len(metas))]
        for node, meta, x in zip(self.inputs, metas, operands):
            node.meta |= {"val": meta, "is_data": True, "is_learnt": x.is_guarded or x.wants_gradient}
            node.meta |= {"factors": list(x.factors)} if x.place else {}
        notes = {"modes": modes, "device": device}
        main = graph.call_function(op.func, *op.arguments(self.inputs))
        main.meta |= notes | {"val": _on_meta(op, metas)}
        self.is_tuple = is_tuple(main)
        results = [main]
        if self.is_tuple:
            results = [
                graph.call_function(operator.getitem, (main, at)) for at in range(len(main.meta["val"]))
            ]
            for node, result in zip(results, main.meta["val"]):
                node.meta |= notes | {"val": result}
        if not all(map(is_tensor, results)):
            raise NotImplementedError
        self.metas = [node.meta["val"] for node in results]
        self.is_same = not self.is_tuple and self.metas[0] is metas[0]
        self.is_view = operands[0].is_guarded and op.func.is_view and memory(main) == memory(self.inputs[0])
        graph.output(results)
        respell(main)
        self.analysis = Analysis(graph, Writes())
        self.nodes = [node for node in graph.nodes if node.op == "call_function"]
        seeds = [(node, x.place) for node, x in zip(self.inputs, operands) if x.place]
        self.places = self.analysis.axes.search(seeds) | {node: [place] for node, place in seeds}

    def unruled(self) -> list[int]:
        """The guarded tensors of which the op could read anything."""
        needed = {x for node in self.nodes for x in rule_of(node).needs_exact()}
        return [number for number in self.guarded if self.inputs[number] in needed]

    def rewrite(self, inputs: Sequence[Any]) -> Rewrite:
        """`inputs` has the plain tensors, and the forms of the others."""
        given: dict[Any, Any] = {}
        entries = {}
        for number, (node, x) in enumerate(zip(self.inputs, inputs)):
            data = x.data if isinstance(x, Form) else x
            given[number] = given["rows", number] = data
            if isinstance(x, Form) and (x.layout or x.doubt is not None):
                entries[node], given["doubt", number] = Entry(None if x.layout else (), x.spans), x.doubt
        layouts = layouts_of(inputs)
        for number, layout in enumerate(layouts):
            given |= layout.inputs(number)
        has_spare_rows = any(layout.has_spare_rows for layout in layouts)
        values = Values(Immediate(self, given), self.analysis.axes.factors, self.places, has_spare_rows)
        rewrite: Any = Rewrite(self.analysis, values, entries)
        for node, x in zip(self.inputs, inputs):
            if isinstance(x, Form):
                rewrite.facts.found_zeros[node] = x.zeros
                rewrite.facts.given_bias |= {} if x.bias is None else {node: x.bias}
        return rewrite

    def run(self, rewrite: Rewrite, layouts: Sequence[Layout]) -> list[Form]:
        """The form of each result. Where the op reads across positions, this waits to learn what is left in doubt."""
        rewrite.run()
        doubts = rewrite.doubts
        if doubts.leaks or any(fails for fails, _ in doubts.requirements):
            raise NeedsExact(self.guarded)
        return [self._form(rewrite, node, layouts) for node in self.analysis.outputs]

    def _form(self, rewrite: Any, node: Node, layouts: Sequence[Layout]) -> Form:
        values, facts = rewrite.values, rewrite.facts
        if node in values.rows:
            form = Form(values.rows[node], layouts[values.places[node][0].layout], values.geometry(node))
        elif doubt := rewrite.doubts.of(node):
            form = Form(values.dense(node), doubt=doubt.where, spans=doubt.spans)
            if across := rewrite.doubts.across:
                is_move = all(map(facts.is_move, across))
                if not doubt.where.any():
                    form = Form(form.data)
                    if is_move:
                        return form
                elif not is_move:
                    raise NeedsExact(self.guarded)
        else:
            form = Form(values.dense(node))
        is_exact = form.layout is None and form.doubt is None
        if node not in facts.known and (not is_exact or any(x.wants_gradient for x in self.operands)):
            form.zeros = facts.zeros(node)
        if not is_exact and is_float(node) and facts.is_masked(node):
            bias = facts.bias(node)
            form.bias = bias.detach().clone() if isinstance(bias, Tensor) else None
        return form


def meta_of(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _on_meta(op: Op, metas: list[Tensor]) -> Any:
    try:
        return op(metas)
    except RuntimeError:  # Autocast does not reach meta tensors, and only the shape matters.
        return op([x.float() if x.is_floating_point() else x for x in metas])
