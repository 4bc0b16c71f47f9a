"""The class of a tensor that has left a graph with its padded positions skipped."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass as Plainly
from torch._C import DispatchKey
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._pytree import tree_any_only, tree_map_only

from ..capture.whole import by_whole_ops
from . import gradients, ops, recipes, releases, steps, tensor
from .form import is_alias
from .tensor import State, Wrapper


def _functions(names: str) -> frozenset[Any]:
    """As ``__torch_function__`` is handed them."""
    found = [getattr(Tensor, name) for name in names.split() if hasattr(Tensor, name)]
    return frozenset(f for x in found for f in ([x] if callable(x) else [x.__get__, x.__set__]))


# They need no data, and change nothing.
QUESTIONS = _functions(
    """shape dtype device layout ndim requires_grad grad_fn is_leaf output_nr retains_grad itemsize nbytes _base
    _version _is_view size dim stride numel nelement ndimension storage_offset element_size get_device dim_order
    __len__ __hash__ __dir__"""
) | _functions(" ".join(name for name in dir(Tensor) if name.startswith("is_") and name != "is_nonzero"))
QUESTIONS |= {torch.is_floating_point, torch.is_complex, torch.numel}
_FOR_AUTOGRAD = _functions("grad grad_dtype names _backward_hooks requires_grad_ register_hook retain_grad")
_FOR_AUTOGRAD |= {one for one in QUESTIONS if one.__name__ == "__set__"}
QUESTIONS -= _FOR_AUTOGRAD
_DIRECT = QUESTIONS | _FOR_AUTOGRAD
_SHOW_GRADIENTS = _functions("grad_fn _backward_hooks requires_grad_ register_hook retain_grad")
_ON_HISTORY = _functions("grad grad_fn register_hook retain_grad")
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# They reach the memory without the dispatcher.
_ON_MEMORY = _functions(
    """numpy tolist data_ptr const_data_ptr untyped_storage storage _typed_storage share_memory_ pin_memory apply_ map_
    __array__ __dlpack__ __cuda_array_interface__ __reduce_ex__"""
)


_NOT_PLAIN = (
    'an output whose padded positions were skipped. Pass padding="computed" or padding="zeros" to unpad, '
    "which give plain tensors."
)


class Guarded(Wrapper):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BACKWARD:
            return _backward(func, args, kwargs or {})
        with Plainly():
            if func in _SHOW_GRADIENTS:
                recipes.watch(args[0])
            if func in _ON_HISTORY and not torch._guards.CompileContext.try_get():
                return _on_history(func, args, kwargs or {})
            # Dynamo asks a real tensor for its storage, to make a fake one.
            if func in _DIRECT or torch._guards.CompileContext.try_get():
                return func(*args, **(kwargs or {}))
            return _in_eager_code(func, args, kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """What came past ``__torch_function__``, and so is below autograd."""
        with Plainly():
            if is_alias(func, args):
                x = args[0]
                new = cls.of(State(x.state.cell, x.state.form), (x.shape, x.stride()))
                tensor.as_view(new, x, Tensor.detach)
                return new
            with torch._C._PreserveDispatchKeyGuard():
                for key in (DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView):
                    torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
                args, kwargs = tree_map_only(
                    Guarded, lambda x: tensor.plain(x).detach(), (args, kwargs or {})
                )
            return func(*args, **kwargs)


torch._dynamo.eval_frame.skip_code(Guarded.__torch_function__.__code__)


@torch.compiler.disable
def _on_history(func: Any, args: Any, kwargs: Any) -> Any:
    x = releases.in_history(args[0])
    if func in (Tensor.register_hook, Tensor.retain_grad):
        gradients.observe(x, is_for_good=True)
    return func(x, *args[1:], **kwargs)


@torch.compiler.disable
def _backward(func: Any, args: Any, kwargs: Any) -> Any:
    """Autograd's hooks inherit ``Plainly``, under which a checkpoint would not run again as it ran. So avoid it."""
    with Plainly():
        args, kwargs = tree_map_only(Guarded, releases.in_history, (args, kwargs))
        tree_map_only(Guarded, recipes.watch, (args, kwargs))
        wanted = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
        tree_map_only(Guarded, lambda x: gradients.observe(x, is_for_good=False), wanted)
        args = tree_map_only(Guarded, tensor.for_backward, args[0]), *args[1:]
        if func is torch.autograd.grad and not kwargs.get("materialize_grads"):
            args = args[0], tree_map_only(Guarded, _edge, args[1]), *args[2:]
    with Plainly() if tree_any_only(Guarded, lambda x: True, (args, kwargs)) else nullcontext():
        return func(*args, **kwargs)


def _edge(x: Guarded) -> Any:
    return x if x.is_leaf else torch.autograd.graph.get_gradient_edge(x)


@torch.compiler.disable
def _in_eager_code(func: Any, args: Any, kwargs: Any) -> Any:
    if func in _SPECIAL:
        return _SPECIAL[func](*args, **kwargs)
    if torch._C._get_tracing_state():
        raise RuntimeError(f"inductor_nt.unpad: torch.jit.trace cannot take {_NOT_PLAIN}")
    if func in _ON_MEMORY or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        with temporarily_clear_interpreter_stack():
            plain_args, plain_kwargs = tree_map_only(Guarded, tensor.plain, (args, kwargs))
        return _as_given(func(*plain_args, **plain_kwargs), (*args, *kwargs.values()))
    return by_ops(ops.apply, func, args, kwargs)


def is_by_ops(func: Any) -> bool:
    """Whether all that the function does with a tensor's data shows in the ATen ops that it calls."""
    is_traced = torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active()
    return not (
        func in _SPECIAL or func in _ON_MEMORY or func in _BACKWARD or func in _FOR_AUTOGRAD or is_traced
    )


def by_ops(apply: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
    result = _as_given(by_whole_ops(apply, func, args, kwargs), (*args, *kwargs.values()))
    releases.after_write([*args, kwargs.get("out")])
    return result


def _as_given(result: Any, args: Any) -> Any:
    """An op that returns its input must not hand out the live tensor, which a later write takes over."""
    given = (x for arg in args for x in (arg if isinstance(arg, (list, tuple)) else [arg]))
    owners = {id(x.live): x for x in given if isinstance(x, Guarded) and x.live is not None}
    if type(result) in (list, tuple):
        return type(result)(owners.get(id(x), x) for x in result) if owners else result
    return owners.get(id(result), result)


def _shown(x: Guarded, **options: Any) -> str:
    """Printing is no read: it changes nothing for later calls, and cannot fail."""
    if tensor.is_settled(x) or x.state.form.is_exact():
        return repr(tensor.live(x))
    try:
        return repr(steps.exact(x.state.cell).detach().requires_grad_(x.requires_grad))
    except steps.StaleError:
        return f"{x.state.form.dense()!r}, with 0 at padded positions, which were skipped"


def _formatted(x: Guarded, spec: str) -> str:
    return format(tensor.plain(x), spec) if x.dim() == 0 else object.__format__(x, spec)


def _copied(x: Guarded, memo: dict[int, Any]) -> Tensor:
    if x.requires_grad:
        return copy.deepcopy(tensor.plain(x), memo)
    return _in_eager_code(Tensor.clone, (x,), {})


def _data(x: Guarded) -> Tensor:
    """As ``detach``, but autograd does not count a write to it."""
    new = _in_eager_code(Tensor.detach, (x,), {})
    if not isinstance(new, Guarded):
        return new.data
    new.state.view, new.state.dense, new.live = lambda base: base.data, None, None
    return new


def _set_data(x: Any, new: Tensor) -> None:
    if isinstance(x, Guarded):
        tensor.settle(x)
        releases.release([x])
    (tensor.live(x) if isinstance(x, Guarded) else x).data = tensor.plain(new)


_SPECIAL: dict[Any, Callable[..., Any]] = {
    Tensor.__repr__: _shown,
    Tensor.__format__: _formatted,
    Tensor.__deepcopy__: _copied,
    Tensor.data.__get__: _data,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
}


def _before_set_data(keys: Any, x: Tensor, new: Tensor) -> bool:
    """``plain.data = guarded`` asks only this, and would then copy a pointer to no memory."""
    if isinstance(new, Guarded):
        raise RuntimeError(f"inductor_nt.unpad: .data cannot be set to {_NOT_PLAIN}")
    return _IS_COMPATIBLE.redispatch(
        keys.remove(DispatchKey.PythonTLSSnapshot).remove(DispatchKey.Python), x, new
    )


# Only a call with a Python subclass among its tensors has this key.
_IS_COMPATIBLE = torch.ops.aten._has_compatible_shallow_copy_type.default
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl(_IS_COMPATIBLE, _before_set_data, "PythonTLSSnapshot", with_keyset=True)
