"""Print versions and a table of results, as Markdown that can be pasted into a bug report."""

from __future__ import annotations

import platform
import traceback
from collections.abc import Callable, Sequence
from importlib import metadata

import torch

from .._plugin.activation import is_enabled
from . import compare, speed
from .cases import cases

_MODES = {"eager": compare.eager, "compiled": compare.compiled}


def _version(*distributions: str) -> str:
    for distribution in distributions:
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return "not installed"


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    if device.type == "mps":
        return torch.backends.mps.get_name()
    return torch.get_device_module(device).get_device_name(device)


def _start_table(names: Sequence[str], *columns: str) -> Callable[..., None]:
    """Returns the function that prints a row."""
    widths = [max(map(len, names)), *(max(len(column), 8) for column in columns)]

    def print_row(*cells: str) -> None:
        print(f"| {' | '.join(map(str.ljust, cells, widths))} |", flush=True)

    print_row("case", *columns)
    print_row(*("-" * width for width in widths))
    return print_row


def _check(device: torch.device, failures: dict[tuple[str, str], str]) -> None:
    print_row = _start_table(list(cases()), *_MODES)
    for name, case in cases().items():
        for mode, check in _MODES.items():
            try:
                check(case, device)
            except Exception as error:  # Whatever went wrong belongs in the report.
                failures[name, mode] = _describe(error)
        print_row(name, *("FAIL" if (name, mode) in failures else "pass" for mode in _MODES))


def _time(device: torch.device, failures: dict[tuple[str, str], str]) -> None:
    """A case that gave a wrong result is not timed."""
    batch = speed.batch_for(device)
    print(
        f"\nForward, compiled, in microseconds. {batch.size} sequences of up to {batch.longest} rows, "
        f"{batch.total} in all, of {batch.width} x {batch.dtype}:\n"
    )
    print_row = _start_table(list(cases()), "ours", "floor", "padded", "x floor", "x padded")
    for name, case in cases(batch).items():
        if (name, "compiled") in failures:
            continue
        try:
            ours, *others = times = speed.measure(case, device)
        except Exception as error:
            failures[name, "timed"] = _describe(error)
            print_row(name, "FAIL", *[""] * 4)
        else:
            ratios = (f"{ours / other:.2f}" if other else "" for other in others)
            print_row(name, *(f"{time:,.0f}" if time else "" for time in times), *ratios)


def run(device: torch.device, timed: bool = False) -> bool:
    """Whether every case passed."""
    triton = _version("triton", "triton-xpu", "pytorch-triton-xpu", "triton-rocm", "triton-windows")
    print(f"- inductor_nt {_version('inductor-nt')}, torch {torch.__version__}, triton {triton}")
    print(f"- Python {platform.python_version()} on {platform.platform()}")
    print(f"- device {device} ({_device_name(device)})\n")
    if not is_enabled():
        print("FAILED: the plugin is switched off. Unset INDUCTOR_NT_DISABLE.")
        return False

    failures: dict[tuple[str, str], str] = {}
    _check(device, failures)
    if timed:
        _time(device, failures)
    for (name, mode), text in failures.items():
        print(f"\n{name}, {mode}:\n\n```\n{text}\n```")
    total = len(cases()) * (len(_MODES) + timed)
    print(f"\nFAILED: {len(failures)} of {total} checks." if failures else f"\nAll {total} checks passed.")
    return not failures


def _describe(error: Exception) -> str:
    if isinstance(error, AssertionError) and str(error):
        return str(error)
    lines = "".join(traceback.format_exception(error, limit=-3, chain=False)).strip().splitlines()
    return "\n".join(lines if len(lines) <= 40 else [*lines[:20], "...", *lines[-20:]])
