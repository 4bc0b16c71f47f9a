"""Ops on deferred logits that leave them deferred: moves that keep the classes whole, and functions of each row."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..emit import runtime
from ..emit.modes import Modes, in_checkpoint
from ..nodes import aten, ops, stride_order
from . import tensor
from .deferred import Deferred, Derived, Filled, Recipe, blank_of
from .eager import Op, meta_of
from .form import Form
from .gradients import Unwrap
from .steps import Step, Watched, copied
from .tensor import Wrapper

_RESHAPES = ops("view reshape flatten unflatten squeeze unsqueeze")
_VIEWS = ops(
    "slice narrow select unbind split split_with_sizes chunk transpose permute movedim t mT detach alias"
)
_ALONG_CLASSES = ops("softmax log_softmax _softmax _log_softmax")
_COPIES = ops("to clone contiguous")


def recipe_of(x: Any) -> Recipe | None:
    """Only while it is worth following: the data has not been computed, and nobody can have written to it.

    Nor if its gradient is watched, or in a checkpoint, whose second run might find the data computed.
    """
    form = x.state.form if isinstance(x, Wrapper) else None
    if not (isinstance(form, Deferred) and form.is_pending and form.recipe) or x.state.memory.has_escaped:
        return None
    if x.history != (x.requires_grad, x.grad_fn) and (x.requires_grad or x.history is None):
        form.recipe.head.is_watched = True  # A custom function has come between, or it has become a leaf.
    return None if form.recipe.head.is_watched or in_checkpoint() else form.recipe


def watch(x: Wrapper) -> None:
    if isinstance(form := x.state.form, Deferred) and form.recipe:
        form.recipe.head.is_watched = True


def shaped(rows: Tensor, recipe: Recipe) -> Tensor:
    """From (rows, classes) to the rank of the tensor, so that an op's dims mean the same."""
    return rows.reshape(len(rows), *[1] * (recipe.numbers().dim() - 2), rows.shape[1]).movedim(-1, recipe.dim)


def as_seen(form: Any, has_history: bool) -> Recipe:
    """A tensor with no history passes on no gradient."""
    recipe = form.recipe
    return recipe if has_history else recipe._replace(function=lambda rows: recipe.function(rows).detach())


def dense_blank(x: Wrapper) -> Tensor:
    """A plain tensor that passes its gradient to `x`, and holds nothing."""
    form = Form(blank_of(x.shape, x.dtype, x.device), doubt=x.state.form.skipped())
    return Unwrap.apply(x, form, None) if torch.is_grad_enabled() and x.requires_grad else form.data


class RecipeStep(Step):
    """`results` gives the forms of the results from those of the operands."""

    def __init__(
        self, op: Op, tensors: Sequence[Tensor], results: Callable[[Sequence[Any]], Sequence[Form]]
    ) -> None:
        self._op, self._results, self._metas = op, results, list(map(meta_of, tensors))
        inputs = [x.state.cell if isinstance(x, Wrapper) else copied(x) for x in tensors]
        super().__init__(inputs, Watched(), next(x.device for x in tensors if isinstance(x, Wrapper)), False)

    def again(self, inputs: list[Any]) -> tuple[Sequence[Form | None], Sequence[Tensor]]:
        return self._results(inputs), ()

    def padded(self, inputs: list[Any]) -> Sequence[Any]:
        return _listed(self._op(list(map(_like, inputs, self._metas))))


def _like(x: Tensor, meta: Tensor) -> Tensor:
    return runtime.in_order(x, stride_order(meta))


def _listed(result: Any) -> Sequence[Tensor]:
    return result if isinstance(result, (list, tuple)) else [result]


class _Deferral:
    """One op. It holds none of the tensors."""

    def __init__(self, op: Op, tensors: Sequence[Tensor], way: Way) -> None:
        self.op, self.metas, self._way = op, list(map(meta_of, tensors)), way
        self.result = _on_meta(op, self.metas)
        self.results, self.device = (
            _listed(self.result),
            next(x.device for x in tensors if isinstance(x, Wrapper)),
        )
        self.modes = Modes.now(self.device.type)
        self._has_history = [x.requires_grad and self.modes.grad for x in tensors]

    def forms(self, inputs: Sequence[Any], blanks: Sequence[Tensor] = ()) -> list[Deferred]:
        """Empty if the op takes the classes apart. `blanks` has the history of each form among the inputs."""
        given = [as_seen(x, flag) if isinstance(x, Form) else x for x, flag in zip(inputs, self._has_history)]
        recipes, dtype = self._way(self, given)
        found = []
        for at, (recipe, meta) in enumerate(zip(recipes if all(recipes) else (), self.results)):
            origin = None
            if any(x.requires_grad for x in blanks) and self.op.func is not aten.detach.default:
                origin = functools.partial(self._computed, inputs, at)
                blank = Derived.apply(meta.shape, dtype, origin, *blanks)
            else:
                blank = blank_of(meta.shape, dtype, self.device)
            found.append(Deferred.of_recipe(recipe, blank, stride_order(meta)))  # type: ignore[arg-type]
            found[-1].origin = origin
        return found

    def run(self, operands: Sequence[Tensor]) -> Any:
        with self.modes._replace(grad=self.modes.grad and torch.is_grad_enabled()).entered():
            return self.op(operands)

    def _computed(self, inputs: Sequence[Any], index: int, blanks: Sequence[Tensor]) -> Tensor:
        own = iter(blanks)
        operands = [
            Filled.apply(next(own), _like(x.dense(), meta)) if isinstance(x, Form) else x
            for x, meta in zip(inputs, self.metas)
        ]
        return _listed(self.run(operands))[index]


# The recipe of each result, if it has one, and their dtype.
Way = Callable[[_Deferral, list[Any]], tuple[list[Recipe | None], torch.dtype]]


def deferred(op: Op, tensors: list[Any]) -> Any:
    """The result of the op, or None if it cannot be deferred."""
    guarded = [x for x in tensors if isinstance(x, Wrapper)]
    if not all(map(recipe_of, guarded)) or (way := _way(op, tensors)) is None:
        return None
    try:
        deferral = _Deferral(op, tensors, way)
    except Exception:  # The real op will tell why.
        return None
    if deferral.result is deferral.metas[0]:
        return tensors[0]
    step = RecipeStep(op, tensors, deferral.forms)
    inputs = [x.state.form if isinstance(x, Wrapper) else own for x, own in zip(tensors, step.inputs)]
    if not (forms := deferral.forms(inputs, list(map(dense_blank, guarded)))):
        return None
    shapes = [(meta.shape, meta.stride()) for meta in deferral.results]
    made = list(tensor.wrap(type(guarded[0]), step, dict(enumerate(forms)), tensors, shapes).values())
    sources = next((x.sources for x in guarded if x.requires_grad), ())
    for at, (new, meta) in enumerate(zip(made, deferral.results)):
        new.sources = sources if new.requires_grad else ()
        if meta.untyped_storage() is deferral.metas[0].untyped_storage():
            tensor.as_view(new, tensors[0], functools.partial(_view, op, at, step.modes.grad))
    return made if isinstance(deferral.result, (list, tuple)) else made[0]


def _on_meta(op: Op, metas: list[Tensor]) -> Any:
    """Torch works these out in Python, which takes longer than all the rest. Their dtype is found apart."""
    like = max(metas, key=Tensor.dim)
    if op.func.overloadpacket in _ALONG_CLASSES:
        return like.new_empty(like.shape)
    is_plain = (
        torch.Tag.pointwise in op.func.tags and not op.func.is_view and op.func.overloadpacket not in _COPIES
    )
    is_alike = all(x.shape == like.shape for x in metas if x.dim()) and len(op.func._schema.returns) == 1
    return torch.empty_like(like) if is_plain and is_alike else op(metas)


def _view(op: Op, index: int, has_grad: bool, base: Tensor) -> Tensor:
    with torch.set_grad_enabled(has_grad):
        return _listed(op([base]))[index]


def _way(op: Op, tensors: Sequence[Tensor]) -> Way | None:
    packet, others = op.func.overloadpacket, [x for x in tensors if not isinstance(x, Wrapper)]
    if packet is aten.index:
        return (
            _indexed
            if len(others) == len(tensors) - 1 and all(x.dtype == torch.long for x in tensors[1:])
            else None
        )
    if packet in _RESHAPES | _VIEWS:
        return None if others or op.func is aten.view.dtype else _reshaped if packet in _RESHAPES else _viewed
    is_rowwise = packet in _ALONG_CLASSES | _COPIES or torch.Tag.pointwise in op.func.tags
    is_plain = torch.Tag.nondeterministic_seeded not in op.func.tags and op.func.namespace == "aten"
    return (
        _mapped if is_rowwise and is_plain and not any(x.dim() or x.requires_grad for x in others) else None
    )


def _moved(recipe: Recipe, numbers: Tensor, dim: int) -> Recipe | None:
    return recipe._replace(numbers=lambda: numbers, dim=dim) if numbers.dim() > 1 else None


def _reshaped(deferral: _Deferral, given: list[Any]) -> Any:
    (recipe,), (x,), (new,) = given, deferral.metas, deferral.results
    if recipe.dim != x.dim() - 1 or new.shape[-1:] != x.shape[-1:]:
        return [None], x.dtype
    return [_moved(recipe, recipe.numbers().reshape(*new.shape[:-1], 1), new.dim() - 1)], x.dtype


def _viewed(deferral: _Deferral, given: list[Any]) -> Any:
    """Among the numbers, only the dim of the classes has a stride of 0."""
    (recipe,), (x,) = given, deferral.metas

    def moved(numbers: Tensor) -> Recipe | None:
        if (numbers.shape, numbers.stride()) == (wide.shape, wide.stride()):
            return recipe
        dims = [dim for dim, size in enumerate(numbers.shape) if size > 1 and numbers.stride(dim) == 0]
        is_whole = dims and numbers.shape[dims[0]] == x.shape[recipe.dim]
        return _moved(recipe, numbers.narrow(dims[0], 0, 1), dims[0]) if is_whole else None

    wide = recipe.numbers().expand(x.shape)
    return list(map(moved, _listed(deferral.op([wide])))), x.dtype


def _indexed(deferral: _Deferral, given: list[Any]) -> Any:
    recipe, x, indices = given[0], deferral.metas[0], deferral.op.arguments(given)[0][1]
    if recipe.dim != x.dim() - 1 or any(index is not None for index in indices[recipe.dim :]):
        return [None], x.dtype
    numbers = deferral.op([recipe.numbers(), *given[1:]])
    return [_moved(recipe, numbers, numbers.dim() - 1)], x.dtype


def _mapped(deferral: _Deferral, given: list[Any]) -> Any:
    op, (first, *others) = deferral.op, (x for x in given if isinstance(x, Recipe))
    rank = first.numbers().dim()
    is_along = op.func.overloadpacket not in _ALONG_CLASSES or op.arguments(given)[0][1] % rank == first.dim
    if len(deferral.results) > 1 or not is_along or any(x.numbers is not first.numbers for x in others):
        return [None], None

    def function(rows: Tensor) -> Tensor:
        result = deferral.run([shaped(x.function(rows), x) if isinstance(x, Recipe) else x for x in given])
        return result.movedim(first.dim, -1).flatten(0, -2)

    # Autocast does not reach meta tensors.
    empty = [
        shaped(torch.empty(0, 1, dtype=meta.dtype, device=deferral.device), x) if isinstance(x, Recipe) else x
        for x, meta in zip(given, deferral.metas)
    ]
    dtype = deferral.run(empty).dtype
    return [first._replace(function=function) if dtype.is_floating_point else None], dtype
