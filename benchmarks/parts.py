"""The parts of the benchmark: each module here that has `jobs`, `run` and `table`."""

from __future__ import annotations

import importlib
import pkgutil
from pathlib import Path
from typing import Any

_NOT_PARTS = ("__main__", "parts", "publish")  # They import this module.
_NAMES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
_MODULES = {
    name: importlib.import_module(f".{name}", __package__) for name in _NAMES if name not in _NOT_PARTS
}
PARTS: dict[str, Any] = {name: module for name, module in _MODULES.items() if hasattr(module, "jobs")}
