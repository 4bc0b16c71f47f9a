"""The parts of the benchmark. Each is a module with `jobs`, `run` and `table`."""

from __future__ import annotations

from typing import Any

from . import attention, host, models, ops, scatter, shapes

PARTS: dict[str, Any] = {
    "ops": ops,
    "shapes": shapes,
    "scatter": scatter,
    "attention": attention,
    "host": host,
    "models": models,
}
