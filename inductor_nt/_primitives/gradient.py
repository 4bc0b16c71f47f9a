"""How autograd runs a primitive.

``torch.library.register_autograd`` would drop forward-mode tangents without a word, refuse ``torch.func.grad``, and
forbid writes to a result that the eager implementation shaped with ``view``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library.autograd import supports_tensorlist
from torch._library.utils import fill_defaults, is_tensorlist_like_type
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_leaves


def autograd_kernel(
    op: Any, save: Callable[..., None] | None, backward: Callable[..., Any]
) -> Callable[..., Any]:
    def run(keys: Any, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():  # type: ignore[attr-defined]
            return op.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args)  # type: ignore[attr-defined]

    def forward(ctx: Any, *args: Any) -> Any:
        *inputs, keys = args
        with torch.enable_grad():  # An outer torch.func.grad records the op as well.
            result = run(keys, *inputs)
        if save is not None:
            save(ctx, fill_defaults(op._schema, inputs, {})[0], result)
        return result

    def gradients(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad
        ctx.needs_input_grad = needs[:-1]
        try:
            return *backward(ctx, *grads), None
        finally:
            ctx.needs_input_grad = needs

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    function: Any = type(op._opname.title().replace("_", ""), (_SingleLevelFunction,), methods)

    if any(is_tensorlist_like_type(item.type) for item in (*op._schema.arguments, *op._schema.returns)):
        function = supports_tensorlist(function)

    def kernel(keys: Any, *args: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, tree_leaves(args))):
            raise RuntimeError(
                f"inductor_nt: {op._opname} has no forward-mode derivative, as torch.func.jvp and jacfwd need. "
                "Use reverse mode: torch.func.vjp, jacrev or torch.autograd.functional.jvp."
            )
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return run(keys, *args)
        # Within the dispatcher, each level of torch.func comes here on its own.
        with enable_single_level_autograd_function():
            return function.apply(*args, keys)

    return kernel


def _has_tangent(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None
