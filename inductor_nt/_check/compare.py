"""Run one case, and raise if it differs from its reference."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._plugin.decisions import Decision, log
from .._unpad.api import unpad
from .batch import Case

# Against float64, for sums of a few hundred terms of size 1. Integers and bool must be exact.
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def eager(case: Case, device: torch.device) -> None:
    _compare(case, unpad(case.program, backend="eager") if case.unpads else case.program, device)


def compiled(case: Case, device: torch.device, compile: Callable[..., Any] = torch.compile) -> None:
    """Also fails if an op was left to its eager implementation, which would be right and prove nothing."""
    # A cached graph would skip the lowerings.
    compile = unpad if case.unpads else compile
    program = compile(case.program, fullgraph=True, dynamic=case.dynamic, options={"fx_graph_cache": False})
    with _decisions() as decisions:
        _compare(case, program, device)
    for decision in decisions:
        if not decision.lowered and decision.op.startswith("inductor_nt."):
            raise AssertionError(f"no kernel was generated for {decision.op}: {decision.reason}")


def _compare(case: Case, program: Callable[..., Tensor], device: torch.device) -> None:
    torch.manual_seed(0)
    inputs = case.inputs()
    here = [_leaf(tensor, device, tensor.dtype) for tensor in inputs]
    exact = [_leaf(tensor, "cpu", torch.float64 if tensor.is_floating_point() else None) for tensor in inputs]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "inductor_nt.unpad")  # A call that runs padded would be right too.
        actual, expected = program(case.batch.offsets().to(device), *here), case.reference(*exact)
    _require_close("the result", actual, expected, inputs[0].dtype)
    if expected.requires_grad:
        grad = torch.randn(expected.shape).to(actual.dtype)
        actual.backward(grad.to(device))
        expected.backward(grad.double())
        for number, (ours, theirs) in enumerate(zip(here, exact)):
            if ours.requires_grad:
                _require_close(f"the gradient of input {number}", ours.grad, theirs.grad, ours.dtype)


def _leaf(tensor: Tensor, device: torch.device | str, dtype: torch.dtype | None) -> Tensor:
    return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)


def _require_close(what: str, actual: Any, expected: Any, dtype: torch.dtype) -> None:
    if actual is None:
        raise AssertionError(f"{what} is missing")
    if actual.dtype != dtype:
        raise AssertionError(f"{what} has dtype {actual.dtype} and should have {dtype}")
    tolerance = _TOLERANCE.get(dtype, 0)
    actual = actual.detach().cpu().to(expected.dtype)
    torch.testing.assert_close(
        actual, expected.detach(), rtol=tolerance, atol=tolerance, msg=lambda text: f"{what} is wrong: {text}"
    )


@contextmanager
def _decisions() -> Iterator[list[Decision]]:
    found: list[Decision] = []

    def collect(record: logging.LogRecord) -> bool:
        found.append(vars(record)["decision"])
        return was_logging

    level, was_logging = log.level, log.isEnabledFor(logging.INFO)
    log.setLevel(logging.INFO)
    log.addFilter(collect)
    try:
        yield found
    finally:
        log.removeFilter(collect)
        log.setLevel(level)
