"""Hooks that are added to a model between its calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def empty_hooks(model: nn.Module) -> list[dict[int, Any]]:
    """Dynamo misses a part's first hook, unless it guards these, which slows each call of a deep model."""
    parts = (part for part in model.modules() if part is not model)
    found = (
        (x._forward_pre_hooks, x._forward_hooks, x._backward_pre_hooks, x._backward_hooks) for x in parts
    )
    return [hooks for own in found for hooks in own if not hooks]


def _wants_gradient(module: nn.Module, args: Any, output: Tensor) -> None:
    output.requires_grad_(True)


def _body(hook: Any) -> Any:
    code = getattr(hook, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts, code.co_argcount)


@contextmanager
def without_repeats(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Where a module's last hooks do nothing but the same ``requires_grad_``, only the first of them runs.

    transformers adds one each time that checkpointing is switched on, as a trainer may at every step, and Dynamo
    would compile anew for each.
    """
    hidden = []
    for hooks in (module._forward_hooks for module in modules if len(module._forward_hooks) > 1):
        keys, same = list(hooks), _body(_wants_gradient)
        while len(keys) > 1 and _body(hooks.get(keys[-1])) == _body(hooks.get(keys[-2])) == same:
            hidden.append((hooks, keys[-1], hooks.pop(keys.pop(), None)))
    try:
        yield
    finally:
        for hooks, key, hook in reversed(hidden):
            if hook is not None:  # Another thread has it.
                hooks[key] = hook
