"""Every change to Inductor, and every private name of it that differs between releases.

Each file is a file of rows, unless its name starts with an underscore.
"""

from __future__ import annotations

import pkgutil

from inductor_nt._plugin.patches import install_file
from inductor_nt._plugin.undo import UndoLog

_FINGERPRINT = f"{__name__}.fingerprint"

FILES = [
    f"{__name__}.{file.name}" for file in pkgutil.iter_modules(__path__) if not file.name.startswith("_")
]


def install(log: UndoLog) -> None:
    if install_file(_FINGERPRINT, log):  # Without a cache key of our own, nothing else may be installed.
        for file in FILES:
            if file != _FINGERPRINT:
                install_file(file, log)
