"""Find `inductor_nt.lowerings` in a clone, where it lies beside this package and not inside it.

Python that is started in a clone imports the package from there, even if it has also been installed.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).parents[1]


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "inductor_nt.lowerings":
            return None
        return PathFinder.find_spec(name, [str(_PACKAGE.parent)])


def find_lowerings() -> None:
    if not (_PACKAGE / "lowerings").is_dir():
        sys.meta_path.insert(0, _Finder())
