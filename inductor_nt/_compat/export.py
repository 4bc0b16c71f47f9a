"""Lets ``torch.export`` trace a module that builds NJTs. The program holds only the dense ops on their values."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._ops import _pop_mode_from_pre_dispatch, _set_mode_pre_dispatch
from torch.fx import _symbolic_trace
from torch.fx.experimental.proxy_tensor import has_proxy_slot
from torch.nested._internal.nested_tensor import NestedTensor, _nt_view_dummy
from torch.nested._internal.ops import JAGGED_OPS_TABLE
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from .._plugin.changes import wrap
from .._plugin.patches import Patch

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _allowing_njts(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """``nested_tensor_from_jagged`` takes export for ``fx.symbolic_trace``, and refuses to run."""
    is_fx_tracing, builder = _symbolic_trace.is_fx_tracing, torch.nested.nested_tensor_from_jagged.__code__
    with _disable_current_modes():
        _nt_view_dummy()  # Torch keeps the first for good, so it must not be a fake.

    def unless_asked_by_builder() -> bool:
        return sys._getframe(1).f_code is not builder and is_fx_tracing()

    with mock.patch.object(_symbolic_trace, "is_fx_tracing", unless_asked_by_builder):
        return stock(*args, **kwargs)


def _through_njts(
    stock: Callable[..., Any], mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """An NJT that is no input of the program has no node. Its op runs, and what that does to the values is traced."""
    if not mode.pre_dispatch or all(
        has_proxy_slot(x, mode.tracer) for x in tree_leaves((args, kwargs)) if isinstance(x, NestedTensor)
    ):
        return stock(mode, func, types, args, kwargs)
    if func in (aten.values.default, aten._nested_get_values.default):
        return args[0]._values  # Not detached, as it is below autograd: the program must keep its gradient.
    _set_mode_pre_dispatch(mode)
    try:
        if func not in JAGGED_OPS_TABLE and func.has_kernel_for_dispatch_key(_COMPOSITE):
            return func._op_dk(_COMPOSITE, *args, **(kwargs or {}))
        return NestedTensor.__torch_dispatch__(func, types, args, kwargs)
    finally:
        _pop_mode_from_pre_dispatch()


FEATURES = {
    "export of modules that build NJTs": [
        Patch(
            "torch.export._trace._export_to_aten_ir_make_fx",
            wrap(_allowing_njts),
            "Stock refuses to build an NJT while exporting.",
            reads=["torch.fx._symbolic_trace: is_fx_tracing"],
        ),
        Patch(
            "torch.fx.experimental.proxy_tensor.ProxyTorchDispatchMode.__torch_dispatch__",
            wrap(_through_njts),
            "Export's tracer fails on a tensor subclass that the module made itself.",
        ),
    ]
}
