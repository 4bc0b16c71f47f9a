"""The parts of the benchmark. Each is a module with `jobs`, `run` and `table`."""

from __future__ import annotations

from typing import Any

from . import attention, host, models, ops, plain, scatter, shapes

PARTS: dict[str, Any] = {
    "ops": ops,
    "shapes": shapes,
    "scatter": scatter,
    "plain": plain,
    "attention": attention,
    "host": host,
    "models": models,
}
