"""Ops that bring each row of deferred logits down to a few numbers. They run a few rows at a time, and store none.

The gradient goes straight to what the head takes, unless somebody may want to see that of the logits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..emit import chunks
from ..emit.modes import Modes
from ..nodes import aten, ops
from . import tensor
from .deferred import Filled, Recipe, gradients, release
from .eager import Op
from .form import Form
from .recipes import RecipeStep, as_seen, dense_blank, recipe_of, shaped

_LOSSES = ops("cross_entropy_loss nll_loss nll_loss_nd nll_loss2d")
_REDUCTIONS = ops("sum mean amax amin logsumexp argmax argmin")
_NONE, _SUM = 0, 2  # ATen's numbers for these reductions of a loss.
# From (rows, classes) and their places to (rows, any).
Reduce = Callable[[Tensor, Tensor], Tensor]


def chunked(apply: Callable[..., Any], op: Op, tensors: list[Any]) -> Tensor | None:
    """The result of the op, or None if it is no such op. `apply` runs any op on guarded tensors."""
    x, *others = tensors
    recipe = recipe_of(x)
    if recipe is None:
        return None
    if any(type(y) is not Tensor or y.requires_grad or y.device != x.device for y in others):
        return None
    func, (args, kwargs) = op.func, op.arguments(tensors)
    names = [one.name for one in func._schema.arguments]
    given = {one.name: one.default_value for one in func._schema.arguments} | dict(zip(names, args)) | kwargs
    if func.overloadpacket in _LOSSES:
        return _loss(apply, func, given, recipe)
    dims = given.get("dim")
    dims = list(dims) if isinstance(dims, (list, tuple)) else [dims]
    if dims not in ([recipe.dim], [recipe.dim - x.dim()]):
        return None
    if func.overloadpacket in _REDUCTIONS or (func is aten.gather.default and _fits(others[0], recipe)):
        return _by_rows(op, tensors, given.get("keepdim", True))
    return None


def _fits(index: Tensor, recipe: Recipe) -> bool:
    return (
        index.dim() == recipe.numbers().dim()
        and index.narrow(recipe.dim, 0, min(1, index.shape[recipe.dim])).shape == recipe.numbers().shape
    )


def _loss(apply: Callable[..., Any], func: Any, given: dict[str, Any], recipe: Recipe) -> Tensor | None:
    x, target = given.pop("self"), given.pop("target")
    if (
        recipe.dim != 1
        or target.dtype != torch.long
        or not _fits(target.unsqueeze(min(1, target.dim())), recipe)
    ):
        return None
    tensors: list[Any] = []
    op = Op(func, (x, target), given | {"reduction": _NONE}, tensors)
    counted = target != given["ignore_index"]
    losses = _by_rows(op, tensors, False, counted)
    if given["reduction"] == _NONE:
        return losses
    wide = apply(aten.sum.default, (losses,), {"dtype": torch.promote_types(losses.dtype, torch.float32)})
    total = tensor.plain(wide)
    if given["reduction"] != _SUM:
        weights = counted if given["weight"] is None else given["weight"][target * counted] * counted
        total = total / weights.sum(dtype=total.dtype)  # With no label it is NaN, and no row gets a gradient.
    return total.to(losses.dtype)


def _by_rows(op: Op, tensors: list[Any], keeps_dim: bool, counted: Tensor | None = None) -> Tensor:
    """The second operand, if there is one, has a row for each of the first. Rows that are not `counted` give zero."""
    x = tensors[0]
    has_history, classes, modes = x.requires_grad, x.shape[x.state.form.recipe.dim], Modes.now(x.device.type)

    def result(inputs: Sequence[Any], blank: Tensor | None = None, sources: Sequence[Tensor] = ()) -> Form:
        form, *others = inputs
        recipe = as_seen(form, has_history)
        is_kept, doubt = recipe.numbers() != 0, recipe.numbers() == 0
        if counted is not None:
            is_kept, doubt = (flags & counted.reshape(flags.shape) for flags in (is_kept, doubt))
        places = is_kept.flatten().nonzero()[:, 0]
        has_doubt = len(places) < doubt.numel() if counted is None else bool(doubt.any())
        reduce = functools.partial(_reduced, op, recipe, others, modes)
        rows = _Chunks.apply(recipe, reduce, places, form, classes, blank, *(sources or recipe.head.tensors))
        data, doubt = (
            y if keeps_dim else y.squeeze(recipe.dim) for y in (recipe.spread(rows, places), doubt)
        )
        spans = frozenset(range(data.dim())) - {recipe.dim if keeps_dim else None}
        return Form(data.contiguous(), doubt=doubt if has_doubt else None, spans=spans)

    step = RecipeStep(op, tensors, lambda inputs: [result(inputs)])
    form = result([x.state.form, *step.inputs[1:]], dense_blank(x), x.sources)
    return form.data if form.doubt is None else tensor.wrap(type(x), step, {0: form}, tensors)[0]


def _reduced(
    op: Op, recipe: Recipe, others: Sequence[Tensor], modes: Modes, rows: Tensor, places: Tensor
) -> Tensor:
    rank, given = recipe.numbers().dim(), [shaped(rows, recipe), *others]
    if others:
        by_place = others[0] if others[0].dim() == rank else others[0].unsqueeze(recipe.dim)
        own = shaped(by_place.movedim(recipe.dim, -1).flatten(0, -2)[places], recipe)
        given[1] = own if others[0].dim() == rank else own.squeeze(recipe.dim)
    with modes._replace(grad=torch.is_grad_enabled()).entered():
        result = op(given)
    return (
        (result if result.dim() == rank else result.unsqueeze(recipe.dim))
        .movedim(recipe.dim, -1)
        .flatten(0, -2)
    )


class _Chunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        recipe: Recipe,
        reduce: Reduce,
        places: Tensor,
        form: Form,
        classes: int,
        blank: Any,
        *tensors: Tensor,
    ) -> Tensor:
        # Half as many as in a compiled chunk, since nothing is fused.
        size = max(chunks.LOGITS.get(places.device.type, chunks.LOGITS_ELSEWHERE) // 2 // classes, 1)
        ctx.recipe, ctx.reduce, ctx.form = recipe, reduce, form
        ctx.parts = places.tensor_split(max(-(-len(places) // size), 1))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(blank, *tensors)
        rows = torch.cat([reduce(recipe.rows(tensors, part), part) for part in ctx.parts])
        if not rows.is_floating_point():
            ctx.mark_non_differentiable(rows)
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        (blank, *tensors), recipe = ctx.saved_tensors, ctx.recipe
        found: list[Any] = [None] * (6 + len(tensors))
        if grad is not None and recipe.head.is_watched:

            def whole(given: Sequence[Tensor]) -> Tensor:
                dense, places = Filled.apply(given[0], ctx.form.dense()), torch.cat(ctx.parts)
                return ctx.reduce(dense.movedim(recipe.dim, -1).flatten(0, -2)[places], places)

            found[5:6] = gradients(whole, [blank], ctx.needs_input_grad[5:6], grad)
        elif grad is not None:
            for part, own in zip(ctx.parts, grad.split(list(map(len, ctx.parts)))):
                compute = lambda given, part=part: ctx.reduce(recipe.rows(given, part), part)  # noqa: E731
                for at, new in enumerate(gradients(compute, tensors, ctx.needs_input_grad[6:], own), 6):
                    found[at] = new if found[at] is None else found[at].add_(new)
        release(ctx)
        return tuple(found)
