"""Chooses attention's kernel: ours, Hopper's, PyTorch's flash kernel or the ATen form. The passes choose apart."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._kernels import triton_device
from ..._kernels.choice import eager_launcher
from ..._kernels.launch import Decline, Language, Launcher
from ..._layout.sequences import Sequences, known
from ..._plugin import decisions
from . import aten, flash
from .call import Backward, Call
from .hopper import choice as hopper
from .mods.formula import MOST_POSITIONS
from .problem import Problem

_NAME = "inductor_nt.attention"


def wants_flash(device: torch.device) -> bool:
    """Decided above the operator, because a compiled graph keeps no trace of ``sdpa_kernel``."""
    switches = torch.backends.cuda
    if device.type != "cuda" or not switches.flash_sdp_enabled():
        return False
    is_only_choice = not (switches.math_sdp_enabled() or switches.mem_efficient_sdp_enabled())
    # The flash kernel does not use Hopper's matrix instructions, so there ours is faster.
    return is_only_choice or not torch.cuda.is_available() or torch.cuda.get_device_capability(device)[0] != 9


# What ``torch.compiler.assume_constant_result`` does, without its slow import of Dynamo.
wants_flash._dynamo_marked_constant = True  # type: ignore[attr-defined]


def require_kernels(language: Language, problem: Problem, copies: Sequence[int] = ()) -> None:
    """Declines unless our kernels take this pass. `copies` are those of the backward pass."""
    if any(copies) and torch.are_deterministic_algorithms_enabled():
        raise Decline("the kernels add up the gradients of captured tensors in no fixed order")
    rows = max(known(side.total, 0) for side in (problem.queries, problem.keys))
    programs = (rows // 16 + known(problem.queries.batch, 0) + 2) * int(problem.call.query.shape[1])
    if rows > MOST_POSITIONS or programs >= 2**31:
        raise Decline("the kernels count rows, and pairs of a head and a tile, in 32 bits")
    _plan().check_fit(language, problem)


def require_in_graph(language: Language, call: Call) -> None:
    """Declines where the operator is better, because it can call one of PyTorch's kernels."""
    if language == "cpp" and sys.platform == "win32":
        raise Decline("the C++ kernels are written in the vector types of GCC and Clang")
    if not (call.is_plain and call.is_unmasked_or_causal and call.query.dtype.itemsize == 2):
        return
    if language == "triton" and call.max_seqlen is not None:
        raise Decline("the operator sees from the lengths whether PyTorch's flash kernel suits them")
    if language == "cpp" and flash.cpu_has_matrix_units():
        raise Decline("PyTorch's flash kernel multiplies in 16 bits on this CPU")


@functools.cache
def _plan() -> Any:
    return importlib.import_module(".plan", __package__)


def _launcher(device: torch.device) -> Launcher | None:
    if device.type == "mps":
        return eager_launcher("metal")
    return eager_launcher("triton") if triton_device.works_on(device) else None


def _readable(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 else x.clone(memory_format=torch.contiguous_format)


def _prepare(call: Call, copies: Sequence[int] = ()) -> tuple[Launcher, Problem]:
    if (launch := _launcher(call.query.device)) is None:
        raise Decline(f"in eager mode there are no kernels for {call.query.device}")
    if call.offsets.shape[0] < 2 or any(x.numel() == 0 for x in (*call[:3], *call.captured)):
        raise Decline("a tensor is empty")
    seed = call.seed if call.seed is None else call.seed.contiguous()
    call = Call._make([*map(_readable, call[:3]), *call[3:]])._replace(seed=seed)

    def side(offsets: Tensor, lengths: Tensor | None, rows: Tensor) -> Sequences:
        return Sequences(offsets.contiguous(), None if lengths is None else lengths.contiguous(), len(rows))

    queries = keys = side(call.offsets, call.lengths, call.query)
    if call.key_offsets is not None:
        keys = side(call.key_offsets, call.key_lengths, call.key)
    problem = Problem(call, queries, keys, [x.stride() for x in call.captured])
    require_kernels(launch.language, problem, copies)
    return launch, problem


def _record(call: Call, reason: Decline) -> None:
    if not call.query.is_cpu:  # There the ATen form is the eager kernel.
        decisions.declined(_NAME, str(reason))


def forward(call: Call) -> list[Tensor]:
    try:
        launch, problem = _prepare(call)
        _plan().check_offsets(launch, problem)
        if flash.applies(problem):
            done, results = flash.forward(problem)
            return _plan().forward(launch, problem._replace(done=done), into=results)
        if hopper.takes(problem):
            return hopper.kernels(call.query.device).forward(problem)
        return _plan().forward(launch, problem)
    except Decline as reason:
        _record(call, reason)
        return aten.forward(call)


def backward(call: Call, given: Backward) -> list[Tensor]:
    try:
        launch, problem = _prepare(call, given.copies)
        grad_lse = given.grad_lse if given.grad_lse is None else given.grad_lse.contiguous()
        given = Backward(
            _readable(given.grad_out), grad_lse, _readable(given.out), given.lse.contiguous(), given.copies
        )
        if flash.applies(problem) and flash.applies_backward(given):
            done, results = flash.backward(problem, given)
            return _plan().backward(launch, problem._replace(done=done), given, {}, into=results)
        if hopper.takes(problem, given.grad_out, given.out):
            return hopper.kernels(call.query.device).backward(problem, given)
        partials = {
            number: x.new_zeros((count, *x.shape), dtype=problem.wide)
            for number, (x, count) in enumerate(zip(call.captured, given.copies))
            if count
        }
        return _plan().backward(launch, problem, given, partials)
    except Decline as reason:
        _record(call, reason)
        return aten.backward(call, given)
