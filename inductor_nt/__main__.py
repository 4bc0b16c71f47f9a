"""``python -m inductor_nt``"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torch

from ._check import report


def _device(text: str) -> torch.device:
    try:
        device = torch.device(text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a device; try cpu, cuda, xpu or mps") from None
    if device.type not in ("cpu", "cuda", "xpu", "mps"):
        raise argparse.ArgumentTypeError(f"there are no kernels for {device.type}; try cpu, cuda, xpu or mps")
    module = torch.get_device_module(device)
    if not module.is_available() or (device.index or 0) >= module.device_count():
        raise argparse.ArgumentTypeError(
            f"torch {torch.__version__} finds no device {device} on this machine"
        )
    return device


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m inductor_nt")
    commands = parser.add_subparsers(required=True, dest="command")
    summary = "run each kind of kernel on a device, and compare it with a loop over the sequences"
    check = commands.add_parser("check", help=summary, description=summary)
    check.add_argument("--device", type=_device, help="default: the accelerator if there is one, or else cpu")
    check.add_argument(
        "--speed", action="store_true", help="then time each one beside a copy and beside the padded form"
    )
    options = parser.parse_args(arguments)
    device = (
        options.device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    )
    return 0 if report.run(device, options.speed) else 1


if __name__ == "__main__":
    sys.exit(main())
