"""The arguments of one run of a graph: which are guarded, and which dims the masks describe."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..analysis.graph import Analysis
from ..analysis.rewrite import Entry
from ..guard import tensor
from ..guard.form import Form, Layout, Mask
from ..guard.guarded import Guarded
from ..nodes import Place
from .masks import Mark


class Inputs:
    def __init__(self, traced: GraphModule, analysis: Analysis, args: Sequence[Any]) -> None:
        self.traced, self.analysis, self.original = traced, analysis, args
        self.args, self.data = list(args), traced.meta["data"]
        self.device: torch.device = traced.meta["device"]
        self.guarded = [number for number in self.data if type(args[number]) is Guarded]
        self.settle([n for n in self.guarded if n in traced.meta["written"] or tensor.is_settled(args[n])])
        self.masks: list[Mask] = []
        self.layouts: dict[int, Layout] = {}
        self.seeds: list[tuple[int, Place]] = []
        self.entries: dict[int, Entry] = {}
        self._forms: dict[int, Form] = {}
        self._doubts: dict[int, int] = {}

    def settle(self, numbers: Collection[int]) -> None:
        for number in numbers:
            self.args[number] = tensor.lent(self.args[number])
        if numbers:
            self.guarded = [number for number in self.guarded if number not in numbers]

    def read(self, marks_of: Callable[[Tensor], Sequence[Mark]]) -> Hashable:
        """Find the masks, and return all that a plan depends on."""
        self.masks, self.layouts, self.seeds, self.entries, self._doubts = [], {}, [], {}, {}
        for number in self.guarded:
            self._enter(number)
        for number in self.data:
            if number not in self.entries or self.entries[number].wide is not None:
                marks = marks_of(self.original[number])
                self.seeds += [(number, Place(self._number(mark.mask), *mark[1:])) for mark in marks]
        spare = tuple((number, layout.has_spare_rows) for number, layout in self.layouts.items())
        kinds = tuple((mask.tensor.dtype, mask.tensor.device) for mask in self.masks)
        return tuple(self.seeds), tuple(self.entries.items()), spare, kinds

    def given(self) -> dict[Hashable, Any]:
        """The inputs of a graph, by their keys."""
        given: dict[Hashable, Any] = dict(enumerate(self.args))
        for key in self.traced.meta["symbols"]:
            given[key] = self.original[key[1]] if key[2] is None else self.original[key[1]].shape[key[2]]
        for number, mask in enumerate(self.masks):
            given["mask", number] = mask.tensor
        for number, layout in self.layouts.items():
            given |= layout.inputs(number)
        for number in self.guarded:
            add_form(given, number, self._forms[number])
        return given

    def _enter(self, number: int) -> None:
        x = self.args[number]
        form = x.state.form
        at = form.geometry
        # A graph knows B and S only as whole dims, and takes one layout for each mask.
        if (
            form.whole_dims()
            and self.layouts.setdefault(own := self._number(form.layout.mask), form.layout) is form.layout
        ):
            self.seeds.append(
                (number, Place(own, None if at.batch is None else at.dims[at.batch], at.dims[at.position]))
            )
            self._forms[number], self.entries[number] = tensor.unwrap(x), Entry()
        elif form.layout is None and form.doubt is None:
            self.settle([number])
        else:
            form = self._forms[number] = tensor.unwrap(x, as_dense=True)
            wide = tuple(dim for dim, size in enumerate(form.doubt.shape) if size != 1)  # type: ignore[union-attr]
            like = self._doubts.setdefault(id(form.doubt), number)
            self.entries[number] = Entry(wide, form.spans, None if like == number else like)

    def _number(self, mask: Mask) -> int:
        if mask not in self.masks:
            self.masks.append(mask)
        return self.masks.index(mask)


def add_form(given: dict[Hashable, Any], number: int, form: Form) -> None:
    if form.layout is not None:
        given["rows", number] = form.data.contiguous()
    else:
        given[number], given["doubt", number] = form.data, form.doubt.contiguous()  # type: ignore[union-attr]
