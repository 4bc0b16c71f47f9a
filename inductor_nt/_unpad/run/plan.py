"""A captured graph for given masks: a small graph of checks, and the packed graphs that it chooses among."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from ..analysis import exits
from ..analysis.demand import Demand
from ..analysis.doubts import Leak
from ..analysis.filling import Filled
from ..analysis.graph import Analysis
from ..analysis.halos import Halos
from ..analysis.rewrite import Entry, Rewrite
from ..emit import runtime
from ..emit.builder import Builder
from ..emit.compiler import Compiled, Compiler, Given
from ..emit.values import Values
from ..guard.form import Layout, Mask
from ..nodes import Note, Place, Proxy, hint, is_tensor, name_of, operands, shape
from ..rule import Source, rule_of
from .answers import Answers
from .graphs import Graphs
from .late import Late


class Setting(NamedTuple):
    """All that a plan depends on, apart from the nodes that it leaves padded."""

    traced: GraphModule
    analysis: Analysis
    compiler: Compiler
    places: Mapping[Node, list[Place]]
    # The layouts that arrive with rows. The checks make the others.
    fixed: Mapping[int, bool]  # Whether each has spare rows.
    entries: Mapping[Node, Entry]
    exact_outputs: Mapping[Node, str]
    # The layouts that no mask of the call gives, and what does.
    sources: Mapping[int, Source] = MappingProxyType({})
    # Whether a spare row is to stand for all skipped positions.
    is_filled: bool = False
    # If `places` and `sources` include any.
    halos: Halos | None = None

    def with_halos(self, leaks: Sequence[Leak]) -> Setting | None:
        """If some of these come from windows, whose padded positions could be kept instead."""
        halos = self.halos or Halos(frozenset(), self.places, self.sources)
        causes = [leak.cause for leak in leaks if leak.reason]
        if self.is_filled or not (more := halos.with_more(self.analysis, causes)):
            return None
        places, sources = more.layouts(self.analysis)
        return self._replace(places=places, sources=sources, halos=more)


class Verdict(NamedTuple):
    """What the checks found for one call."""

    failed: tuple[int, ...] = ()
    layouts: Mapping[int, Layout] = MappingProxyType({})
    # For each choice, the forms that hold.
    forms: Sequence[tuple[int, ...]] = ()
    numbers: Given = MappingProxyType({})
    # The outputs whose doubt is empty.
    exact: Collection[int] = ()

    def added_to(self, given: dict[Any, Any]) -> dict[Any, Any]:
        given.update(self.numbers)
        for number, layout in self.layouts.items():
            given |= layout.inputs(number)
        return given


class Plan:
    def __init__(self, setting: Setting, padded: Collection[Node] = (), leaks: Sequence[Leak] = ()) -> None:
        self.setting, self.padded, self.leaks = setting, set(padded), list(leaks)
        self.rewrite, self.exits, self.demand = self.rewritten(())
        while found := self.rewrite.doubts.leaks:
            found = [leak for leak in found if not leak.reason] or found  # Those may account for the rest.
            if wider := setting.with_halos(found):
                self.setting = setting = wider
            else:
                self.leaks += found
                self.padded = self._with_remedy(found)
            self.rewrite, self.exits, self.demand = self.rewritten(())
        values = self.rewrite.values
        self.is_packed = any(node.op != "placeholder" for node in values.rows)
        self.is_guarded = any(one.is_guarded for one in self.exits)
        self.reaches_work = any(rule_of(node).is_heavy for node, own in setting.places.items() if own)
        # One may be the only one to ask for another, as a slice for its operand's.
        self._keeps: dict[int, Proxy] = {}
        while wanted := (setting.sources.keys() & values.packings.keys()) - self._keeps.keys():
            self._keeps[max(wanted)] = setting.sources[max(wanted)].keep(self.rewrite)
        self.made = sorted(number for number in values.packings if number not in setting.fixed)
        self.requirements: dict[Node, list[Leak]] = {}
        for fails, leak in self.rewrite.doubts.requirements:
            self.requirements.setdefault(fails.node, []).append(leak)
        self.late = Late(
            [at for at, flag in enumerate(self.requirements) if flag in self.rewrite.doubts.late]
        )
        self._asked = [number for number, one in enumerate(self.exits) if one.may_be_exact]
        # Until a call's masks are not of the usual kind, uncompiled checks take a shorter way.
        self._is_usual = bool(self.made and self.rewrite.usual) and not setting.compiler.compiles_checks(
            setting.traced
        )
        self._checks: dict[bool, Compiled] = {}
        self.graphs = Graphs(self)
        self._successors: dict[tuple[int, ...], Plan] = {}
        # Which widening to try first, and whether none helped when some checks first failed.
        self.widenings, self.is_hopeless = dict[bool, int](), dict[tuple[int, ...], bool]()

    @functools.cached_property
    def notes(self) -> list[Note]:
        """Why anything runs padded."""
        notes = [Note.at(leak.cause, leak.reason) for leak in self.leaks if leak.reason]
        if self.is_packed and not notes:
            padded = (node for node, _, is_packed in self.work() if not is_packed)
            notes = [Note.at(node, f"no rule leads to a packed form of {name_of(node)}") for node in padded]
        return list(dict.fromkeys(notes))

    def without(self, failed: tuple[int, ...]) -> Plan:
        """The plan for calls that fail these checks. After a few, it leaves all padded, to spare compilations."""
        if failed not in self._successors:
            requirements = list(self.requirements.values())
            leaks = [leak for number in failed for leak in requirements[number]]
            is_early = len(self._successors) < 2
            if is_early and (wider := self.setting.with_halos(leaks)):
                self._successors[failed] = Plan(wider, self.padded, self.leaks)
            else:
                padded = self._with_remedy(leaks) if is_early else set(self.setting.analysis.graph.nodes)
                self._successors[failed] = Plan(self.setting, padded, self.leaks + leaks)
        return self._successors[failed]

    def check(self, given: Given, masks: Sequence[Mask], answers: Answers, is_widened: bool) -> Verdict:
        """This is the call's one sync."""
        if not (self.made or self.requirements or self.rewrite.choices or self._asked):
            return Verdict()
        is_usual = self._is_usual and not is_widened
        if is_usual not in self._checks:
            self._checks[is_usual] = self._compile_check(is_usual)
        if self.made:
            summary, *tensors = self._checks[is_usual](given)
            indices = [tensors[at : at + 3] for at in range(0, len(tensors), 3)]
            numbers = iter(answers.first(summary, [keep for keep, _, _ in indices]))
        else:
            indices, numbers = [], iter(answers.later(self._checks[is_usual], given))
        if is_usual and not next(numbers):
            self._is_usual = False
            return self.check(given, masks, answers, is_widened)
        layouts = {}
        for number, (keep, offsets, order), kept, has_first in zip(self.made, indices, numbers, numbers):
            slots = order[: self.setting.compiler.rows_for(kept + self.setting.is_filled, keep.numel())]
            layouts[number] = Layout(
                masks[number] if number < len(masks) else Mask(keep),
                keep,
                offsets,
                slots,
                kept,
                bool(has_first),
            )
        failed = tuple(itertools.compress(range(len(self.requirements)), numbers))
        failed = failed or self.late.failed()
        exact = [number for number, has_doubt in zip(self._asked, numbers) if not has_doubt]
        forms = []
        integers: dict[Any, int] = {}
        for number, choice in enumerate(self.rewrite.choices.values()):
            forms.append((*itertools.compress(range(len(choice.holds)), numbers), len(choice.holds)))
            integers |= {("number", number, at): next(numbers) for at in range(len(choice.numbers))}
        return Verdict(failed, layouts, forms, integers, exact)

    @functools.cached_property
    def uncompiled(self) -> Compiled:
        results = tuple(self.exits[number].value for number in self.tensor_exits)
        return Compiled(self.rewrite.values.builder.cut(results, self.rewrite.effects.values()), None)

    @functools.cached_property
    def output_places(self) -> dict[int, list[Place]]:
        """Among the dims of each output."""
        analysis, places = self.setting.analysis, self.setting.places
        pooled = analysis.pooled(places)
        nodes = {
            number: node for number in self.tensor_exits if (node := analysis.outputs[number]) not in pooled
        }
        found = {
            n: [analysis.axes.as_dims(x, place) for place in places.get(x, ())] for n, x in nodes.items()
        }
        return {number: own for number, every in found.items() if (own := list(filter(None, every)))}

    @functools.cached_property
    def tensor_exits(self) -> list[int]:
        return [number for number, node in enumerate(self.setting.analysis.outputs) if is_tensor(node)]

    @functools.cached_property
    def doubt_exits(self) -> list[int]:
        return [number for number, one in enumerate(self.exits) if one.doubt is not None]

    @functools.cached_property
    def sizes(self) -> Compiled:
        """For each exit its factors' sizes, or itself if it is no tensor. Then the arguments of the views among them."""
        own = [
            one.geometry and one.geometry.sizes if is_tensor(node) else node
            for node, one in zip(self.setting.analysis.outputs, self.exits)
        ]
        ways = [[(node.args[1:], node.kwargs) for node in way] for _, way in self.views.values()]
        return Compiled(self.rewrite.values.builder.cut((own, ways)), None)

    @functools.cached_property
    def views(self) -> dict[int, tuple[Node, list[Node]]]:
        return (
            exits.views(list(self.setting.analysis.outputs))
            if self.is_guarded or self.setting.entries
            else {}
        )

    def work(self) -> list[tuple[Node, int, bool]]:
        """Each product over positions: its multiplications in the padded model, and whether it is packed."""
        places, values = self.setting.places, self.rewrite.values
        symbols = [
            set(free_symbols(values.extent(node, own[0])))
            for node, own in places.items()
            if own and node.op == "placeholder"
        ]

        def has_positions(x: Node) -> bool:
            return bool(places.get(x)) or any(
                own and own <= set(free_symbols(list(shape(x)))) for own in symbols
            )

        return [
            (node, count, node in values.rows or node in self.rewrite.fused)
            for node in self.setting.analysis.graph.nodes
            if (count := rule_of(node).work())
            and (node in self.unreached or any(map(has_positions, filter(is_tensor, operands(node)))))
        ]

    @functools.cached_property
    def unreached(self) -> set[Node]:
        """Products that no mask reaches although they seem to have a row for each position. It only serves reports."""
        counts = () if self.reaches_work else self.setting.traced.meta["positions"]
        return {
            node
            for node in self.setting.analysis.graph.nodes
            if rule_of(node).work()
            and any(math.prod(map(hint, shape(node)[:-1])) % count == 0 for count in counts)
        }

    def rewritten(self, forms: Sequence[int]) -> tuple[Rewrite, list[exits.Exit], Demand | None]:
        setting = self.setting
        has_spare_rows = setting.compiler.rounds_rows or any(setting.fixed.values()) or setting.is_filled
        values = Values(
            Builder(setting.traced), setting.analysis.axes.factors, setting.places, has_spare_rows
        )
        kind = Filled if setting.is_filled else Rewrite
        rewrite = kind(setting.analysis, values, setting.entries, self.padded, forms).run()
        leaving = exits.exits(rewrite, setting.exact_outputs)
        return rewrite, leaving, None if has_spare_rows or rewrite.doubts.leaks else Demand(rewrite, leaving)

    def _with_remedy(self, leaks: Sequence[Leak]) -> set[Node]:
        more = self.rewrite.remedy(leaks) - self.padded
        return self.padded | more if more else set(self.setting.analysis.graph.nodes)

    def _compile_check(self, is_usual: bool) -> Compiled:
        rewrite, builder = self.rewrite, self.rewrite.values.builder
        keeps, indices = {}, []
        for number in self.made:
            keep = rewrite.values.packings[number].keep
            if number in self._keeps:
                keeps[keep.node] = self._keeps[number]
            else:
                mask = builder.input(("mask", number), keep.node.meta["form"][0])
                keeps[keep.node] = (
                    (mask != 0).contiguous()
                    if is_usual
                    else builder.call(runtime.widened, mask, builder.input("widening", [3]))
                )
            index = builder.call(runtime.index, keep)
            indices.append((keep, index[0], index[1]))
        numbers = [one for keep, offsets, _ in indices for one in (offsets[-1], keep[:, 0].all())]
        passes = builder.call(torch.zeros, (), dtype=torch.bool)
        numbers += [
            passes if flag in rewrite.doubts.late else Proxy(flag, builder) for flag in self.requirements
        ]
        numbers += [self.exits[number].doubt.any() for number in self._asked]  # type: ignore[union-attr]
        numbers += [number for choice in rewrite.choices.values() for number in choice.holds + choice.numbers]
        if is_usual:
            keeps |= {node: cheaper for node, (cheaper, _) in rewrite.usual.items()}
            numbers.insert(0, functools.reduce(operator.and_, (holds for _, holds in rewrite.usual.values())))
        effects = [effect for node, effect in rewrite.effects.items() if node in rewrite.known]
        piece = builder.cut(
            (builder.call(runtime.summary, numbers), *itertools.chain(*indices)), effects, keeps
        )
        return self.setting.compiler.check(piece)
