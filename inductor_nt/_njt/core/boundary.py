"""From an NJT to its values and back, under autograd. Values here are in the NJT's own order of dims.

An NJT must behave as the dense tensor of its values would: in its hooks, in its views, and when it is written to.
So both directions share memory and the version counter, a result is a view only if the dense op gave one, and
nothing is saved for the backward pass. Stock's pair of view ops does the first alone.
"""

from __future__ import annotations

import functools
import weakref
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass, DispatchKey, DispatchKeySet
from torch._C._autograd import CreationMeta, _get_creation_meta, _set_creation_meta
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import maybe_enable_thunkify
from torch.nested._internal import nested_tensor
from torch.nested._internal.nested_int import NestedIntNode
from torch.nested._internal.nested_tensor import NestedTensor, _nt_view_dummy
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_KEYS = DispatchKeySet(DispatchKey.NestedTensor).add(DispatchKey.AutogradNestedTensor)


class Frame(NamedTuple):
    """All of an NJT but its values."""

    offsets: Tensor
    lengths: Tensor | None
    ragged_dim: int = 1
    # Each hint is the first size of an empty tensor, which is how an NJT keeps it symbolic.
    min_hint: Tensor | None = None
    max_hint: Tensor | None = None

    @staticmethod
    def of(x: Any) -> Frame:
        hints = x._metadata_cache
        return Frame(x._offsets, x._lengths, x._ragged_idx, hints.get("min_seqlen"), hints.get("max_seqlen"))

    def around(self, values: Tensor) -> Tensor:
        """An NJT that autograd knows nothing of."""
        if torch.is_inference_mode_enabled() and not values.is_inference():
            with torch.inference_mode(False):  # It may have to share a version counter.
                return self.around(values)
        cache = {} if self.min_hint is None else {"min_seqlen": self.min_hint}
        if self.max_hint is not None:
            cache["max_seqlen"] = self.max_hint
        if type(values) is Tensor and type(self.offsets) is Tensor:
            x = _allocate(values, self)
            x.__init__(values, self.offsets, lengths=self.lengths, _metadata_cache=cache)
            return x
        if self.ragged_dim != 1 and any(type(size) is int and size == 0 for size in values.shape):
            values = values.view(values.shape)  # AOTAutograd does so too, and fails if the strides change.
        with maybe_enable_thunkify():  # A ragged size that the graph made has no proxy to multiply.
            return NestedTensor(
                values, self.offsets, lengths=self.lengths, _ragged_idx=self.ragged_dim, _metadata_cache=cache
            )

    def view(self, values: Tensor) -> Tensor:
        """An NJT that is a view of `values`."""
        if _is_below_autograd():
            return self.around(values)
        refused = values.is_complex() and values.requires_grad  # By the op's gradient formula.
        if refused and torch.is_grad_enabled():
            return _as_writable_as(values, _Result.apply(values, self, True))
        with (
            DisableTorchFunctionSubclass(),
            torch._C._AutoDispatchBelowAutograd() if refused else nullcontext(),
            nullcontext() if type(values) is Tensor else maybe_enable_thunkify(),
        ):
            return torch._nested_view_from_jagged(values, self.offsets, _nt_view_dummy(), *self[1:])  # type: ignore[attr-defined]

    def result(self, values: Tensor, base: Tensor | None, zeroed: bool = False) -> Tensor:
        """What an op returns. `base` owns the memory of its input, and `zeroed` says that unused rows hold zeros."""
        is_view = (base is not None and values._base is base) or torch.compiler.is_exporting()
        if not (values.requires_grad and torch.is_grad_enabled()) or _is_below_autograd():
            return self.view(values) if is_view else _sharing_version(values, self)
        return _note_origin(
            self.view(values) if is_view else _Result.apply(values, self, False), values, zeroed
        )


class _Origin(NamedTuple):
    """How one of our ops made an NJT that has a gradient."""

    owner: weakref.ref[Tensor]  # Its death removes the entry.
    values: Tensor
    node: Any
    version: int
    zeroed: bool
    # Autograd holds this list, but not the values. It is not empty once someone may look at the NJT's gradient.
    watchers: list[None]


_ORIGINS: dict[int, _Origin] = {}  # By id. Each op looks here several times, and a weak dictionary is slow.


def _note_origin(x: Tensor, values: Tensor, zeroed: bool) -> Tensor:
    key, origins = id(x), _ORIGINS
    owner = weakref.ref(x, lambda _: origins.pop(key, None))
    with DisableTorchFunctionSubclass():
        origins[key] = _Origin(owner, values, x.grad_fn, x._version, zeroed, [])
    return x


def _origin_of(x: Tensor) -> _Origin | None:
    """None once `x` has been written to, or detached in place."""
    origin = _ORIGINS.get(id(x))
    with DisableTorchFunctionSubclass():
        return origin if origin and origin.version == x._version and origin.node is x.grad_fn else None


def watch(x: Tensor) -> None:
    """From now on the whole gradient of `x` passes through it, where hooks can see it."""
    if origin := _ORIGINS.get(id(x)):
        origin.watchers[:] = [None]


def values_of(x: Any, only_read: bool = False) -> Tensor:
    """A view of the values, through which gradients and writes reach `x`.

    Values that are `only_read`, by an op that returns no view, need not be a view themselves. That is quicker.
    """
    if _is_below_autograd():
        return x._values.detach()
    with DisableTorchFunctionSubclass():
        if torch.compiler.is_exporting():
            return torch._nested_get_values(x)  # type: ignore[attr-defined]
        if not (x.requires_grad and torch.is_grad_enabled()):
            return _untracked_values(x)
        origin = _origin_of(x) if is_ordinary(x._values) else None
        if origin and only_read:
            return _Values.apply(x, origin.values, origin.watchers, True)
        source = (origin.values, origin.watchers) if origin else (None, None)
        return _as_writable_as(x, _Values.apply(x, *source, False))


def replayed_values(x: Tensor) -> Tensor:
    """For autograd, which makes a view anew after a write. Stock's saves `x`, so a further write would be an error."""
    with DisableTorchFunctionSubclass():
        if x.requires_grad and torch.is_grad_enabled():
            return _as_writable_as(x, _Values.apply(x, None, None, False))
        return _untracked_values(x)


def _untracked_values(x: Any) -> Tensor:
    if x._values.is_inference() and not x.is_inference():  # Stock's view, made outside inference mode.
        return x._values.detach()
    with torch._C._AutoDispatchBelowAutograd():  # Where complex values would be refused.
        return torch._nested_get_values(x)  # type: ignore[attr-defined]


def _as_writable_as(source: Tensor, view: Tensor) -> Tensor:
    """Autograd forbids writes to a view from a custom function, whose backward they would skip. Ours may be skipped."""
    _set_creation_meta(view, _get_creation_meta(source) if source._is_view() else CreationMeta.DEFAULT)
    return view


def base_of(x: Tensor) -> Tensor:
    """The tensor, NJT or dense, that `x` is a view of, or else `x`."""
    with DisableTorchFunctionSubclass():
        base = x._base
    return x if base is None else base


def is_ours(x: Tensor) -> bool:
    """Whether the gradient of `x` goes to one of our ops, and so not straight to a tensor of the user's."""
    return _origin_of(base_of(x)) is not None


def holds_zeros(x: Tensor) -> bool:
    """Whether the unused rows are known to."""
    origin = _origin_of(base_of(x))
    return origin is not None and origin.zeroed


def _is_below_autograd() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.ADInplaceOrView)


def is_ordinary(values: Tensor) -> bool:
    """Whether no tracer or transform is watching what is done with `values`."""
    return (
        type(values) is Tensor
        and not is_in_torch_dispatch_mode()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def _allocate(values: Tensor, frame: Frame) -> Any:
    """``NestedTensor.__new__`` for real values, in a third of its time."""
    source = frame.offsets if frame.lengths is None else frame.lengths
    ragged, dim = nested_tensor.get_tensor_symint(source), frame.ragged_dim - 1
    shape, strides = values.shape, values.stride()
    size = (frame.offsets.shape[0] - 1, *shape[:dim], ragged, *shape[dim + 1 :])
    strides = (_batch_stride(ragged.node.nested_int(), strides[dim]), *strides)
    x: Any = Tensor._make_wrapper_subclass(
        NestedTensor,
        shape,  # Torch asks Python for the real ones. Handing it a ragged size here would only take time.
        strides[1:],
        storage_offset=0,
        dtype=values.dtype,
        layout=torch.jagged,
        device=values.device,
        dispatch_sizes_strides_policy="sizes",
        dispatch_layout=True,
        _extra_dispatch_keys=_KEYS,
        storage_size=values.untyped_storage().size(),
    )
    x._ragged_idx, x._size, x._strides = frame.ragged_dim, size, strides
    return x


@functools.lru_cache(maxsize=64)
def _batch_stride(ragged_size: int, row_stride: int) -> Any:
    return torch.SymInt(NestedIntNode(ragged_size, row_stride))


def _sharing_version(values: Tensor, frame: Frame) -> Tensor:
    """No view, though a write to it counts as one to `values`, which autograd may have saved."""
    if not is_ordinary(values):
        with DisableTorchFunctionSubclass():
            return frame.view(values).detach()
    carrier = Tensor._make_subclass(_Carrier, values)
    carrier.njt = frame.around(values.detach())
    return carrier.detach()


class _Carrier(Tensor):
    """Only ``detach`` hands a version counter on without making a view. Detaching this saves building two NJTs."""

    njt: Tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:  # type: ignore[override]
        return vars(args[0]).pop("njt")

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class _Quick(torch.autograd.Function):
    @classmethod
    def apply(cls, *args: Any) -> Any:  # type: ignore[override]
        """Without the Python that prepares each call for ``torch.func``, while that is not in use."""
        if torch._C._are_functorch_transforms_active():
            return super().apply(*args)
        return super(torch.autograd.Function, cls).apply(*args)  # type: ignore[misc]


class _Result(_Quick):
    @staticmethod
    def forward(ctx: Any, values: Tensor, frame: Frame, is_view: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        return frame.view(values) if is_view else _sharing_version(values, frame)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return None, None, None
        return values_of(grad) if torch.is_grad_enabled() else grad._values, None, None


class _Values(_Quick):
    """If nobody looks at the gradient of `x`, it goes straight to the values that `x` was made from, as no NJT."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, origin: Any, watchers: list[None] | None, only_read: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.frame, ctx.watchers = Frame.of(x), watchers
        return origin.detach() if only_read else _untracked_values(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # The check holds for a plain backward(), which captures no gradient on the way.
        if grad is None or (ctx.watchers == [] and torch.autograd._is_checkpoint_valid()):
            return None, grad, None, None
        return ctx.frame.view(grad) if torch.is_grad_enabled() else ctx.frame.around(grad), None, None, None
