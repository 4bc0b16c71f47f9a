"""Print versions and a table of results, as Markdown that can be pasted into a bug report."""

from __future__ import annotations

import platform
import traceback
from importlib import metadata

import torch

from .._plugin.activation import is_enabled
from . import compare
from .cases import CASES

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


def run(device: torch.device) -> bool:
    """Whether every case passed."""
    triton = _version("triton", "triton-xpu", "pytorch-triton-xpu", "triton-rocm", "triton-windows")
    print(f"- inductor_nt {_version('inductor-nt')}, torch {torch.__version__}, triton {triton}")
    print(f"- Python {platform.python_version()} on {platform.platform()}")
    print(f"- device {device} ({_device_name(device)})\n")
    if not is_enabled():
        print("FAILED: the plugin is switched off. Unset INDUCTOR_NT_DISABLE.")
        return False

    width = max(len(case.name) for case in CASES)

    def print_row(name: str, *cells: str) -> None:
        print(f"| {name:{width}} | {' | '.join(f'{cell:8}' for cell in cells)} |", flush=True)

    print_row("case", *_MODES)
    print_row("-" * width, *("-" * 8 for _ in _MODES))
    failures = []
    for case in CASES:
        outcomes = []
        for mode, check in _MODES.items():
            try:
                check(case, device)
                outcomes.append("pass")
            except Exception as error:  # Whatever went wrong belongs in the report.
                outcomes.append("FAIL")
                failures.append(f"{case.name}, {mode}:\n\n```\n{_describe(error)}\n```")
        print_row(case.name, *outcomes)
    for failure in failures:
        print(f"\n{failure}")
    total = len(CASES) * len(_MODES)
    print(f"\nFAILED: {len(failures)} of {total} checks." if failures else f"\nAll {total} checks passed.")
    return not failures


def _describe(error: Exception) -> str:
    if isinstance(error, AssertionError) and str(error):
        return str(error)
    lines = "".join(traceback.format_exception(error, limit=-3, chain=False)).strip().splitlines()
    return "\n".join(lines if len(lines) <= 40 else [*lines[:20], "...", *lines[-20:]])
