"""A guarded tensor in autograd's graph: its history holds a `Wrap`, and an op takes its data out through an `Unwrap`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _get_creation_meta, _set_creation_meta
from torch.utils._pytree import tree_map_only

from ..emit import runtime
from ..emit.modes import keeps_graph
from . import steps
from .form import Form, empty_like, is_alias

SECOND_BACKWARD = "Trying to backward through the graph a second time. Specify retain_graph=True."


@dataclass(eq=False)
class _Held:
    form: Form
    # Made when anybody but us touches the gradient. It may then have been written to.
    dense: Tensor | None = None

    def opened(self) -> Tensor:
        self.dense = _dense(self.form) if self.dense is None else self.dense
        return self.dense


def _dense(form: Form) -> Tensor:
    """Where zeros stood in, an infinite derivative may have left a NaN."""
    return form.dense() if form.doubt is None else runtime.blank(form.data, form.doubt)


class Sealed(Tensor):
    """A gradient that is known to be zero at skipped positions. So nobody need look, and rows stay rows."""

    held: _Held

    @staticmethod
    def of(held: _Held) -> Tensor:
        new = empty_like(Sealed, held.form)
        new.held = held
        return new

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda x: x.held.opened(), (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass():
            if is_alias(func, args):
                return cls.of(args[0].held)
        if func is torch.ops.aten.add.Tensor and not kwargs and all(_is_sealed(x) for x in args):
            a, b = (x.held.form for x in args)
            with torch.overrides.enable_reentrant_dispatch():  # The data may be batched.
                total = a.holding(a.data + b.data) if _is_alike(a, b) else Form(_dense(a) + _dense(b))
            return cls.of(_Held(total))
        return cls.__torch_function__(func, types, args, kwargs)


def _is_sealed(grad: Any) -> bool:
    return type(grad) is Sealed and grad.held.dense is None


def _is_alike(a: Form, b: Form) -> bool:
    return a.layout is b.layout and a.geometry == b.geometry and a.doubt is b.doubt


class Unwrap(torch.autograd.Function):
    """With `memory`, skipped positions may come to be filled in, and then they take a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, form: Form, memory: Any) -> Tensor:
        ctx.form, ctx.memory, ctx.is_leaf = (
            Form(None, form.layout, form.geometry, form.doubt),
            memory,
            x.is_leaf,
        )
        ctx.set_materialize_grads(False)
        return form.data.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None
        form = ctx.form.holding(grad)
        # A leaf keeps its gradient, and a gradient of this gradient needs its history.
        is_plain = (
            ctx.is_leaf or torch.is_grad_enabled() or (ctx.memory is not None and ctx.memory.is_settled)
        )
        return _dense(form) if is_plain else Sealed.of(_Held(form)), None, None


def is_unwrapped(x: Tensor) -> bool:
    return type(x.grad_fn) is Unwrap._backward_cls  # type: ignore[attr-defined]


class _UnwrapView(Unwrap):
    @staticmethod
    def forward(ctx: Any, x: Tensor, form: Form, memory: Any) -> Tensor:
        Unwrap.forward(ctx, x, form, memory)
        return form.data.view_as(form.data)


def through(x: Tensor, view: Tensor, memory: Any) -> Tensor:
    """Still a view of its base, to which a write goes. Until then its gradient passes `x`, where a hook may wait."""
    new = _UnwrapView.apply(x, Form(view), memory)
    if view._is_view():
        _set_creation_meta(new, _get_creation_meta(view))
    return new


class Wrap(torch.autograd.Function):
    """A gradient goes to the data. Any that it has at skipped positions goes round, to the step's inputs."""

    @staticmethod
    def forward(ctx: Any, made: list[Any], wanted: list[int], *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.parts, ctx.wanted = [(x.state.cell, x.state.form.holding(None)) for x in made], wanted
        ctx.watched, ctx.bypassed = set(), set()
        return tuple(made)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> Any:
        own, rest, parts = [], {}, ctx.parts
        if torch.is_grad_enabled():
            ctx.bypassed = {at for at in range(len(parts)) if _saves_result(ctx.next_functions[at][0])}
            _refuse_if(ctx.bypassed & ctx.watched)
        if not keeps_graph():  # A loss that is kept must hold no copies.
            ctx.parts = [(None, Form(None, form.layout, form.geometry, form.doubt)) for _, form in parts]
        for (cell, form), grad in zip(parts, grads):
            if _is_sealed(grad):
                theirs = grad.held.form
                own.append(theirs.data if _is_alike(theirs, form) else form.like_data(_dense(theirs)))
                continue
            grad = grad.held.dense if type(grad) is Sealed else grad
            own.append(None if grad is None else form.like_data(grad))
            skipped = form.skipped()
            if grad is not None and skipped is not None and (outside := runtime.blank(grad, ~skipped)).any():
                if cell is None:
                    raise RuntimeError(SECOND_BACKWARD)
                steps.read(cell)
                rest[cell.index] = outside
        if rest and torch.is_grad_enabled():
            raise RuntimeError(
                "inductor_nt.unpad: create_graph=True cannot pass through padded positions that the model skipped. "
                'Call the model again, which now computes them, or pass padding="computed" to unpad.'
            )
        others = (
            parts[0][0].step.gradients(rest, ctx.wanted) if rest and ctx.wanted else [None] * len(ctx.wanted)
        )
        return None, None, *own, *others


def observe(x: Tensor, is_for_good: bool) -> None:
    """Somebody asks for its gradient. One of second order goes from an op's saved result to the data, past `x`."""
    node: Any = x.grad_fn
    kind: Any = Wrap._backward_cls  # type: ignore[attr-defined]
    if type(node) is kind:
        _refuse_if(x.output_nr in node.bypassed)
        if is_for_good:
            node.watched.add(x.output_nr)


def _saves_result(node: Any) -> bool:
    """Or the op of whose result it gives a view."""
    while node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction):
        saved = [name for name in dir(node) if name.startswith("_raw_saved_")]
        if saved or len(node.next_functions) != 1:
            return "_raw_saved_result" in saved
        node = node.next_functions[0][0]
    return False


def _refuse_if(is_bypassed: Any) -> None:
    if is_bypassed:
        raise RuntimeError(
            "inductor_nt.unpad: a gradient of a gradient cannot reach a hook, retain_grad or autograd.grad at a tensor "
            'whose padded positions were skipped. Pass padding="computed" or padding="zeros" to unpad.'
        )


def rebase(x: Tensor, new: Tensor) -> None:
    """Give `x` the history of `new`. It keeps a gradient that it has retained, which a custom function would drop."""
    grad = x.grad if x.retains_grad else None
    _Rebase.apply(x, new)
    if grad is not None:
        x.grad = grad


def is_rebased(x: Tensor, new: Tensor) -> bool:
    node: Any = x.grad_fn
    return type(node) is _Rebase._backward_cls and node.next_functions[1][0] is new.grad_fn  # type: ignore[attr-defined]


class _Rebase(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, new: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, grad
