"""What an ATen op does with guarded tensors: run on their rows, give a plain result, or read them whole."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..capture.writes import plain_form
from ..emit.runtime import laid_out
from ..nodes import aten, ops, stride_order
from . import eager, releases, tensor
from .chunked import chunked
from .eager import NeedsExact, Op, Traced, meta_of
from .form import Form
from .lengths import BY_LENGTHS
from .recipes import deferred, recipe_of
from .recurrences import RECURRENCES, on_rows
from .shortcuts import shortcut
from .steps import Step, Watched, copied
from .tensor import Wrapper

_CASTS = ops("to _to_copy type_as")


def apply(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Autograd is on, and guarded tensors answer questions about their shapes directly."""
    may_shorten = any(isinstance(x, Wrapper) and not recipe_of(x) for x in args[:2])
    if may_shorten and (result := shortcut(func, args)) is not None:
        return result
    tensors: list[Any] = []
    op = Op(func, args, kwargs, tensors)
    if func is aten.detach_.default and isinstance(args[0], Wrapper) and args[0].parent is None:
        return releases.detach(args[0])
    given, tensors = tensors, list(map(tensor.current, tensors))
    if not any(isinstance(x, Wrapper) for x in tensors):
        return op(tensors)
    if needs_no_data(func):
        return op([_blank(x) if isinstance(x, Wrapper) else x for x in tensors])
    if func._schema.is_mutable:
        return _write(op, tensors, given[0])
    packet = getattr(func, "overloadpacket", None)
    if packet in _CASTS:
        tensors[1:] = [x.new_empty(0) if not isinstance(x, Wrapper) else _blank(x, 0) for x in tensors[1:]]
        if not isinstance(tensors[0], Wrapper):
            return op(tensors)
        return _cast(op, tensors)
    if packet is aten.broadcast_tensors:
        sizes = torch.broadcast_shapes(*(x.shape for x in tensors))
        return [x if x.shape == sizes else apply(aten.expand.default, (x, sizes), {}) for x in tensors]
    if packet in BY_LENGTHS and isinstance(tensors[0], Wrapper):
        args, kwargs = op.arguments(tensors)
        return BY_LENGTHS[packet](apply, func, *args, **kwargs)
    if func in RECURRENCES and (results := on_rows(op, tensors)):
        return results
    if packet is aten.masked_select:
        x, mask = torch.broadcast_shapes(tensors[0].shape, tensors[1].shape), tensor.plain(tensors[1])
        return apply(
            aten.index.Tensor, (apply(aten.expand.default, (tensors[0], x), {}), [mask.expand(x)]), {}
        )
    if packet is aten.index and any(x.dtype in (torch.bool, torch.uint8) for x in tensors[1:]):
        return apply(func, (tensors[0], _integer_indices(tensors[0], args[1])), {})
    return _compute(op, tensors)


@functools.cache
def needs_no_data(func: Any) -> bool:
    return bool(
        re.fullmatch(
            r"aten::(new_\w+|\w+_like|is_\w*(size|point|complex|conj|neg|pinned))", func._schema.name
        )
    )


def _blank(x: Wrapper, *sizes: int) -> Tensor:
    options: Any = {"dtype": x.dtype, "device": x.device}
    return torch.empty(sizes, **options) if sizes else torch.empty_strided(x.shape, x.stride(), **options)


def _integer_indices(x: Tensor, indices: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    for index in map(tensor.plain, indices):
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            found.append(index)
        elif index.shape != (wanted := x.shape[len(found) : len(found) + index.dim()]):
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the indexed dims {list(wanted)}"
            )
        else:
            found += index.nonzero().unbind(1)
    return found


class _OpStep(Step):
    def __init__(self, op: Op, tensors: list[Any], traced: Traced | None, device: torch.device) -> None:
        self.op, self.traced = op, traced
        weights = Watched([x for x in tensors if isinstance(x, torch.nn.Parameter)])
        inputs = [
            x.state.cell if isinstance(x, Wrapper) else x if isinstance(x, torch.nn.Parameter) else copied(x)
            for x in tensors
        ]
        super().__init__(inputs, weights, device, torch.Tag.nondeterministic_seeded in op.func.tags)

    def again(self, inputs: list[Any]) -> tuple[Sequence[Form | None], Sequence[Tensor]]:
        if self.traced is None:
            return [_moved(self.op, inputs)], ()
        return self.traced.run(self.traced.rewrite(inputs), eager.layouts_of(inputs)), ()

    def padded(self, inputs: list[Any]) -> Sequence[Any]:
        if self.traced is not None:  # A view may rely on the strides.
            metas = (node.meta["val"] for node in self.traced.inputs)
            inputs = [
                laid_out(x, meta.shape, stride_order(meta)) if operand.is_guarded else x
                for x, meta, operand in zip(inputs, metas, self.traced.operands)
            ]
        result = self.op(inputs)
        return result if isinstance(result, (list, tuple)) else [result]


def _compute(op: Op, tensors: list[Any]) -> Any:
    guarded = [number for number, x in enumerate(tensors) if isinstance(x, Wrapper)]
    if recipe_of(tensors[guarded[0]]):
        result = deferred(op, tensors)
        if result is not None or (result := chunked(apply, op, tensors)) is not None:
            return result
    try:
        return _by_rule(op, tensors, tensors[guarded[0]])
    except NeedsExact as needed:
        numbers = needed.numbers
    for number in numbers:
        tensors[number] = tensor.plain(tensors[number])
    return apply(op.func, *op.arguments(tensors))


def _by_rule(op: Op, tensors: list[Any], like: Wrapper) -> Any:
    forms = [x.state.form if isinstance(x, Wrapper) else None for x in tensors]
    try:
        has_generator = "Generator" in op.signature()  # Its state could not be put back.
        if (
            has_generator
            or op.func.namespace != "aten"
            or any(x.layout != torch.strided or x.is_nested for x in tensors)
        ):
            raise NotImplementedError
        traced = eager.traced(op, tensors, forms, like.device)
    except Exception:  # It reads data, gives no tensor, or will fail on the real ones too.
        raise NeedsExact([number for number, form in enumerate(forms) if form]) from None
    if traced.is_same:
        return tensors[0]
    rewrite = traced.rewrite([tensor.unwrap(x) if isinstance(x, Wrapper) else x for x in tensors])
    can_pack = rewrite.can_pack(traced.nodes[0])
    if not can_pack and (unruled := traced.unruled()):
        raise NeedsExact(unruled)
    is_live = traced.is_view and not can_pack
    if is_live:
        rewrite.values.computed[traced.inputs[0]] = tensor.live(tensors[0])  # type: ignore[assignment]
    step = (
        _OpStep(op, tensors, traced, like.device)
        if torch.Tag.nondeterministic_seeded in op.func.tags
        else None
    )
    results = traced.run(rewrite, eager.layouts_of(forms))
    kept = {
        at: form
        for at, form in enumerate(results)
        if form.layout or form.doubt is not None or form.zeros is not None
    }
    outputs = [form.data for form in results]
    if is_live and len(kept) < len(results):
        tensors[0].state.memory.has_escaped = True
    if kept:
        shapes = {at: (meta.shape, meta.stride()) for at, meta in enumerate(traced.metas) if traced.is_view}
        made = tensor.wrap(
            type(like), step or _OpStep(op, tensors, traced, like.device), kept, tensors, shapes
        )
        for at, new in made.items():
            if traced.is_view:
                view = functools.partial(
                    _view, op, tensors[1:], at if traced.is_tuple else None, torch.is_grad_enabled()
                )
                tensor.as_view(new, tensors[0], view, outputs[at] if is_live else None)
            outputs[at] = new
    return outputs if traced.is_tuple else outputs[0]


def _view(op: Op, others: list[Any], index: int | None, has_grad: bool, base: Tensor) -> Tensor:
    with torch.set_grad_enabled(has_grad):
        result = op([base, *(_blank(x) if isinstance(x, Wrapper) else x for x in others)])
    return result if index is None else result[index]


def _cast(op: Op, tensors: list[Any]) -> Tensor:
    x = tensors[0]
    probe = _blank(x, *[0] * x.dim()) if x.dim() else _blank(x)
    target = op([probe, *tensors[1:]])
    if target.device != x.device:
        moved = _moved(op, [tensor.unwrap(x), *tensors[1:]])
        return tensor.wrap(type(x), _OpStep(op, tensors, None, x.device), {0: moved}, tensors)[0]
    if target is probe:
        return x
    given: list[Any] = []
    formats = [y for y in tree_leaves(op.arguments(tensors)) if isinstance(y, torch.memory_format)]
    return _compute(Op(aten.to.dtype, (x, target.dtype, False, True, *formats), {}, given), given)


def _moved(op: Op, inputs: list[Any]) -> Form:
    form = inputs[0]
    data = op([form.data, *inputs[1:]])
    doubt, zeros, bias = (
        None if x is None else x.to(data.device) for x in (form.doubt, form.zeros, form.bias)
    )
    return Form(
        data, form.layout and form.layout.to(data.device), form.geometry, doubt, form.spans, zeros, bias
    )


def _write(op: Op, tensors: list[Any], target: Tensor) -> Any:
    """A write that nothing else can see gives the tensor a new value. Any other goes to real memory."""
    x, func = tensors[0], op.func
    written = [one.alias_info is not None and one.alias_info.is_write for one in func._schema.arguments]
    is_first = op.arguments(tensors)[0][0] is x and written[0] and not any(written[1:])
    functional = plain_form(func) if is_first and isinstance(x, Wrapper) and tensor.is_alone(x) else None
    if functional is None or torch.Tag.inplace_view in func.tags:
        if isinstance(target, Wrapper) and torch.Tag.inplace_view in func.tags:
            tensor.settle(target)
            releases.release([target])
            return op([target, *map(tensor.plain, tensors[1:])])
        return op(list(map(tensor.plain, tensors)))
    if torch.Tag.pointwise in func.tags:  # It raises if the result does not fit the shape or the dtype.
        op(list(map(meta_of, tensors)))
    new = apply(functional, *op.arguments(tensors))
    new = apply(aten.to.dtype, (new, x.dtype), {})
    if isinstance(new, Wrapper) and stride_order(new) != stride_order(x):
        return op(list(map(tensor.plain, tensors)))
    tensor.overwrite(x, new if isinstance(new, Wrapper) else _blank(x).copy_(new))
    return x
