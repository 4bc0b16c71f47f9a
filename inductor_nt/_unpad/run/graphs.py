"""The graphs of one plan, and the choice among them for a call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..analysis import exits, heads
from ..analysis.demand import Demand
from ..analysis.rewrite import Rewrite
from ..analysis.sharing import SHARED, Sharing
from ..emit.compiler import Compiled, Given, Graph
from ..emit.modes import in_checkpoint, must_repeat
from ..guard import tensor
from ..nodes import Note

# Sharing copies keys and values for each sequence, and may take a second compilation. It must save more than that.
_LEAST_ROWS, _LEAST_SHARE = 16, 0.1
# After so many calls with nothing to share, the time between looks doubles, up to a limit.
_PATIENCE, _LONGEST_PAUSE = 8, 128


class Variant(NamedTuple):
    forms: tuple[int, ...]
    is_narrow: bool = False
    is_shared: bool = False


class Built(NamedTuple):
    """`graph` gives the value of each exit, the doubts, and the witnesses. A deferred exit's value is its head's operand."""

    variant: Variant
    graph: Graph
    deferred: Mapping[int, tuple[Compiled, heads.Later]]


class Choice(NamedTuple):
    built: Built
    inputs: Given  # Those that only this graph takes.
    unshared: Note | None = None  # Why nothing is shared, or from where on.
    can_defer: bool = False


class Graphs:
    def __init__(self, plan: Any) -> None:
        self._plan, self.built = plan, dict[Variant, Built]()
        self._looks: dict[Variant, tuple[Sharing, Compiled | None]] = {}
        # A rewrite that has served a look, and that no pass has changed yet.
        self._unused: dict[tuple[int, ...], Any] = {}
        self._misses = 0
        # Once a deferred output has been read, it is better computed at once.
        self.may_defer = True

    def choose(self, verdict: Any, given: Callable[[], Given]) -> Choice:
        plan = self._plan
        usable = [one.forms for one in self.built if all(map(tuple.__contains__, verdict.forms, one.forms))]
        # A call that runs again must get the same graph, whatever has been built since.
        is_fixed = must_repeat(plan.setting.traced)
        usable = usable[:1] if is_fixed else usable
        can_defer = self.may_defer and not in_checkpoint() and not tensor.is_collecting()
        demand = plan.demand
        is_narrow = bool(demand and demand.nodes) and (can_defer or not demand.deferred)
        variant = Variant(min(usable) if usable else self._new_forms(verdict.forms), is_narrow)
        inputs, note = self._shared_inputs(variant, verdict, given, is_fixed)
        variant = variant._replace(is_shared=bool(inputs))
        if variant not in self.built:
            self.built[variant] = self._build(variant)
        return Choice(self.built[variant], inputs, note, can_defer)

    def rewritten(self, variant: Variant) -> tuple[Rewrite, list[Any], dict[int, Any], Demand | None]:
        """With the results of its graph, the pieces of the deferred exits, and its demand."""
        plan = self._plan
        rewrite, leaving, demand = self._unused.pop(variant.forms, None) or plan.rewritten(variant.forms)
        witnesses = exits.witnesses(rewrite) if plan.is_guarded else []
        rewrite.described()
        sharing = self._sharing(rewrite, leaving, demand, variant) if variant.is_shared else None
        unread = None if rewrite.values.has_spare_rows else heads.unread_head(rewrite, leaving)
        later = {unread[0]: heads.deferred(rewrite, unread[1])} if unread else {}
        later = (demand.apply() if variant.is_narrow else {}) or later
        if sharing:
            sharing.apply()
        results = [later[n].operand if n in later else leaving[n].value for n in plan.tensor_exits]
        doubts = [leaving[number].doubt for number in plan.doubt_exits]
        return rewrite, [*results, *doubts, *witnesses, *rewrite.late_flags()], later, demand

    def _build(self, variant: Variant) -> Built:
        rewrite, results, later, _ = self.rewritten(variant)
        piece = rewrite.values.builder.cut(tuple(results), rewrite.effects.values())
        graph = self._plan.late.checking(self._plan.setting.compiler.model(piece))
        return Built(variant, graph, {n: (Compiled(own.piece, None), own) for n, own in later.items()})

    def _new_forms(self, allowed: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """A choice that has changed may do so again, so it gets the most general form that is still special."""
        found = []
        for number, (own, choice) in enumerate(zip(allowed, self._plan.rewrite.choices.values())):
            has_changed = any(old.forms[number] not in own for old in self.built)
            found.append(own[-2:][0] if has_changed else choice.least if choice.least in own else own[0])
        return tuple(found)

    def _sharing(self, rewrite: Rewrite, leaving: Any, demand: Demand | None, variant: Variant) -> Sharing:
        unread = heads.unread_head(rewrite, leaving)
        return Sharing(
            rewrite, [*(demand.nodes if demand and variant.is_narrow else ()), *(unread[1] if unread else ())]
        )

    def _shared_inputs(
        self, variant: Variant, verdict: Any, given: Callable[[], Given], must_look: bool
    ) -> tuple[Given, Note | None]:
        """Those of the shared graph, or why this call does not take it."""
        why = functools.partial(Note, "unpad", None)
        if not verdict.layouts or self._plan.rewrite.values.has_spare_rows:
            return {}, why("the number of rows is fixed or rounded") if self._plan.is_packed else None
        if variant not in self._looks:
            rewrite, leaving, demand = self._unused[variant.forms] = self._plan.rewritten(variant.forms)
            sharing = self._sharing(rewrite, leaving, demand, variant)
            can_pay = sharing.share >= _LEAST_SHARE and sharing.layout in verdict.layouts
            self._looks[variant] = sharing, Compiled(sharing.look(), None, False) if can_pay else None
        sharing, look = self._looks[variant]
        if look is None:
            return {}, sharing.note or why("there is one sequence, or no work that they could share")
        self._misses += 1
        pause = min(1 << self._misses.bit_length() - 1, _LONGEST_PAUSE)
        if self._misses > _PATIENCE and self._misses % pause and not must_look:
            return {}, why("recent batches had nothing to share")
        layout = verdict.layouts[sharing.layout]
        with torch.no_grad():
            offsets, owners, is_first = look(given())
        slots = layout.slots[is_first]
        saved = layout.kept - len(slots) if len(slots) > 1 else -1
        pays = saved >= _LEAST_ROWS and saved * sharing.share >= _LEAST_SHARE * layout.kept
        self._misses *= not pays
        setting = self._plan.setting
        if pays and look.backend is None and setting.compiler.compiles_checks(setting.traced):
            # The device is idle during a look, and from now on each call takes one.
            self._looks[variant] = sharing, setting.compiler.check(look.piece)
            return self._shared_inputs(variant, verdict, given, must_look)
        # The shared graph serves any batch, so no other is compiled for a few batches with little to share.
        is_only_one = variant not in self.built and variant._replace(is_shared=True) in self.built
        if not (pays or (saved >= 0 and is_only_one and self._misses < _PATIENCE and not must_look)):
            return {}, why("too few positions agree with an earlier sequence from its start")
        named = {"total": len(slots), "slots": slots, "offsets": offsets, "owners": owners}
        return {(name, SHARED): x for name, x in named.items()}, sharing.note
