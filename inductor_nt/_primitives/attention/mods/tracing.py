"""Runs mods on `Traced` scalars, which gives their program.

An op that involves no traced value, such as ``slopes * 2``, runs as it would anywhere, with its gradient. Its
result is one more captured tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from .indexing import ScalarIndices
from .program import Mods, Program, pack
from .rules import ZERO, CannotFuse, is_one, size_term
from .terms import VARIABLES, Term, compute_dtype, constant
from .traced import Traced

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def _has_traced(value: Any) -> bool:
    return any(map(_has_traced, value)) if isinstance(value, list | tuple) else isinstance(value, Traced)


class _Recording(TorchFunctionMode):
    """Keeps ops on traced values from every other mode, such as those of a graph that is being traced."""

    def __init__(self, device: torch.device, wide: torch.dtype) -> None:
        super().__init__()
        self.device, self.wide, self.wants_grad = device, wide, torch.is_grad_enabled()
        self.in_function = not torch._C._is_fwd_grad_enabled()
        self.lifted: dict[int, tuple[Tensor, Traced]] = {}

    def lift(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.lift, value))
        if isinstance(value, torch.SymFloat):  # As a constant it would cost a compilation for each value.
            value = torch.scalar_tensor(value, dtype=self.wide, device=self.device)  # type: ignore[arg-type]
        if not isinstance(value, Tensor) or isinstance(value, Traced):
            return value
        if id(value) not in self.lifted:
            if value.layout != torch.strided:
                raise CannotFuse(f"a tensor with layout {value.layout}; capture its values and offsets")
            moved = value.to(self.device) if value.dim() == 0 else value
            with _disable_current_modes():
                self.lifted[id(value)] = value, Traced.stored(moved, list(value.shape), value.dtype)
        return self.lifted[id(value)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _has_traced((args, *kwargs.values())):
            return func(*args, **kwargs)
        if func == Tensor.device.__get__:  # type: ignore[attr-defined]
            return self.device
        if not (self.in_function or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            raise CannotFuse("a torch.autograd.Function")
        args, kwargs = self.lift(args), {name: self.lift(value) for name, value in kwargs.items()}
        if func is Tensor.to:  # Whatever device it names, the value stays in the kernel.
            args = [x for x in args if not isinstance(x, torch.device | str)]
            kwargs.pop("device", None)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            result = func(*args, **kwargs)
            is_cut_off = self.wants_grad and not torch.is_grad_enabled() and isinstance(result, Traced)
            return result.detach() if is_cut_off else result

    def run(self, name: str, mod: Callable[..., Any], variables: list[Term]) -> Term:
        with _disable_current_modes():
            scalars = [Traced.of(variable) for variable in variables]
        try:
            with self, ScalarIndices():
                result = checked(name, mod(*scalars))
            if not isinstance(result, Tensor):
                return constant(result, torch.bool if isinstance(result, bool) else self.wide)
            return self.lift(result).at((ZERO,) * result.dim())
        except CannotFuse as error:
            raise NotImplementedError(
                f"inductor_nt: attention cannot fuse {name}, because it uses {error}. A mod may apply pointwise "
                "ops to its arguments, index tensors with them, and sum over a short dim."
            ) from None


def checked(name: str, result: Any) -> Any:
    """What the mod `name` returned."""
    if not isinstance(result, (Tensor, bool, int, float)):
        raise TypeError(f"inductor_nt: expected {name} to return a tensor, but got {type(result).__name__}")
    if isinstance(result, Tensor) and result.numel() != 1:
        raise ValueError(
            f"inductor_nt: expected {name} to return one number, but got shape {tuple(result.shape)}"
        )
    return result


def trace(
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | None,
    attn_mask: Tensor | None,
    device: torch.device,
    wide: torch.dtype,
) -> Mods:
    """`attn_mask` has four dims, and applies after the mods. Scores have the dtype `wide`."""
    variables = [Term(name, wide if name == "score" else torch.int32) for name in VARIABLES]
    recording = _Recording(device, wide)
    score = variables[0] if score_mod is None else recording.run("score_mod", score_mod, variables).to(wide)
    mask = None if mask_mod is None else recording.run("mask_mod", mask_mod, variables[1:])
    if mask is not None and mask.dtype != torch.bool:
        raise TypeError(f"inductor_nt: expected mask_mod to return a bool, but got {mask.dtype}")
    if attn_mask is not None:
        index = [
            ZERO if is_one(size) else Term("within", i.dtype, i, size_term(size))
            for size, i in zip(attn_mask.shape, variables[1:])
        ]
        seen = Term("load", compute_dtype(attn_mask.dtype), *index, value=attn_mask)
        if seen.dtype != torch.bool:
            score, seen = score + seen.to(wide), seen.apply("ne", -math.inf)
        mask = seen if mask is None else mask & seen
    return pack(Program(score, mask))
