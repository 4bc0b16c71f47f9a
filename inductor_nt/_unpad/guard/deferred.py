"""Logits that are computed only as far as somebody reads them, from tensors that nothing else can change."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..emit import runtime
from ..emit.modes import keeps_graph
from ..emit.runtime import Geometry
from .form import Form, Layout
from .gradients import SECOND_BACKWARD

Compute = Callable[[Sequence[Tensor]], Tensor]


@dataclass(eq=False)
class Head:
    # From `tensors` and the numbers of some rows, to those rows as (rows, classes).
    rows: Callable[[Sequence[Tensor], Tensor], Tensor]
    tensors: Sequence[Tensor]  # With no history.
    total: int
    # Tells later calls to compute the logits at once.
    give_up: Callable[[], None]
    # Whether somebody may want to see the gradient of the logits, or of a tensor that was made from them.
    is_watched: bool = False


class Recipe(NamedTuple):
    """How any row of a tensor follows from a head. A row holds all classes."""

    head: Head
    # Of the tensor's shape, with size 1 for the classes: each place's row of the head, from 1, or 0 if it was skipped.
    numbers: Callable[[], Tensor]
    dim: int
    function: Callable[[Tensor], Tensor]  # From (rows, classes) of the head to the same of this tensor.

    def rows(self, tensors: Sequence[Tensor], places: Tensor) -> Tensor:
        return self.function(self.head.rows(tensors, self.numbers().flatten()[places] - 1))

    def spread(self, rows: Tensor, places: Tensor) -> Tensor:
        """With zeros at all other places."""
        lead = self.numbers().movedim(self.dim, -1).shape[:-1]
        dense = rows.new_zeros(lead.numel(), rows.shape[1]).index_copy_(0, places, rows)
        return dense.view(*lead, rows.shape[1]).movedim(-1, self.dim)


class Deferred(Form):
    """`blank` has the sizes, dtype and history of the data, and one element of memory."""

    def __init__(self, compute: Callable[[], Tensor], blank: Tensor, recipe: Recipe | None) -> None:
        self._compute: Callable[[], Tensor] | None = compute
        self.blank, self.recipe = blank, recipe
        self.origin: Compute | None = None  # What a `Derived` in its history runs.

    @staticmethod
    def of_rows(
        compute: Compute,
        tensors: Sequence[Tensor],
        dtype: torch.dtype,
        head: Head | None,
        layout: Layout,
        at: Geometry,
    ) -> Deferred:
        blank = Blank.apply(at.merged(at.packed(len(layout.slots))), dtype, compute, *tensors)
        recipe = _first_recipe(head, layout, at) if head else None
        form = Deferred(functools.partial(compute, [x.detach() for x in tensors]), blank, recipe)
        form.layout, form.geometry = layout, at
        return form

    @staticmethod
    def of_recipe(recipe: Recipe, blank: Tensor, order: Sequence[int]) -> Deferred:
        def compute() -> Tensor:
            places = recipe.numbers().flatten().nonzero()[:, 0]
            if 4 * len(places) > recipe.head.total:
                recipe.head.give_up()
            return runtime.in_order(recipe.spread(recipe.rows(recipe.head.tensors, places), places), order)

        form = Deferred(compute, blank, recipe)
        form.doubt, form.spans = recipe.numbers() == 0, frozenset(range(blank.dim())) - {recipe.dim}
        return form

    @functools.cached_property
    def data(self) -> Tensor:  # type: ignore[override]
        with torch.inference_mode(False), torch.no_grad():
            data, self._compute = self._compute(), None  # type: ignore[misc]
        return data

    @property
    def is_pending(self) -> bool:
        return self._compute is not None

    @property
    def like(self) -> Tensor:
        return self.blank

    def parted(self) -> tuple[Tensor, Form]:
        blank, self.blank = self.blank, self.blank.detach()
        return blank, self


def _first_recipe(head: Head, layout: Layout, at: Geometry) -> Recipe | None:
    """The classes must be all that a position has, and a dim by themselves."""
    others = [index for index in range(len(at.sizes)) if index not in at.lead and at.sizes[index] != 1]
    if len(others) != 1 or at.dims.count(at.dims[others[0]]) != 1:
        return None
    thin = at._replace(sizes=[1 if index in others else size for index, size in enumerate(at.sizes)])

    @functools.cache
    def numbers() -> Tensor:
        own = torch.arange(1, head.total + 1, device=layout.slots.device)
        return runtime.scatter(own, layout.slots, layout.keep if layout.has_spare_rows else None, *thin)

    return Recipe(head, numbers, at.dims[others[0]], lambda rows: rows)


class Blank(torch.autograd.Function):
    """Stands for ``compute(tensors)``, which runs only if a gradient arrives."""

    @staticmethod
    def forward(
        ctx: Any, sizes: Sequence[int], dtype: torch.dtype, compute: Compute, *tensors: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.compute = compute
        ctx.save_for_backward(*tensors)
        return blank_of(sizes, dtype, tensors[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        tensors = ctx.saved_tensors
        found = gradients(ctx.compute, tensors, ctx.needs_input_grad[3:], grad)
        release(ctx)
        return None, None, None, *found


class Derived(torch.autograd.Function):
    """As `Blank`, for an op on blanks. Like a view, it serves any number of backward passes while its result lives."""

    @staticmethod
    def forward(
        ctx: Any, sizes: Sequence[int], dtype: torch.dtype, compute: Compute, *blanks: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.held, ctx.compute, ctx.blanks = compute, weakref.ref(compute), blanks
        return blank_of(sizes, dtype, blanks[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if (compute := ctx.compute()) is None and grad is not None:
            raise RuntimeError(SECOND_BACKWARD)
        if not keeps_graph():
            ctx.held = None
        return None, None, None, *gradients(compute, ctx.blanks, ctx.needs_input_grad[3:], grad)


def release(ctx: Any) -> None:
    """A loss that is kept must hold no copy of the weights."""
    if not keeps_graph():
        vars(ctx).clear()


def blank_of(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(sizes, [0] * len(sizes), dtype=dtype, device=device)


def gradients(
    compute: Compute, tensors: Sequence[Tensor], wanted: Sequence[bool], grad: Tensor | None
) -> list[Any]:
    """For a backward pass. The views keep the tensors' own hooks out of it."""
    has_graph, found = torch.is_grad_enabled(), iter(list[Any]())
    if grad is not None:
        with torch.inference_mode(False), torch.enable_grad():
            given = [x.view_as(x) for x in tensors]
            result = compute(given)
        if result.requires_grad:
            leaves = list(itertools.compress(given, wanted))
            found = iter(torch.autograd.grad(result, leaves, grad, allow_unused=True, create_graph=has_graph))
    return [next(found, None) if is_wanted else None for is_wanted in wanted]


class Filled(torch.autograd.Function):
    """The data, with the history of its blank."""

    @staticmethod
    def forward(ctx: Any, blank: Tensor, data: Tensor) -> Tensor:
        return data.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None
