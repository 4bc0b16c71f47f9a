"""Inductor tries its C++ compiler on each vector instruction set before it writes a kernel, which takes seconds."""

from __future__ import annotations

import contextvars
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch._inductor import config, cpu_vec_isa


def probe_side_by_side(options: dict[str, Any]) -> None:
    """Each set keeps its answer. It changes its own flags meanwhile, so nothing else may be compiling."""
    flags = set(cpu_vec_isa.x86_isa_checker())
    sets = [isa for isa in cpu_vec_isa.supported_vec_isa_list if flags.issuperset(str(isa).split())]
    with config.patch(options), ThreadPoolExecutor() as threads:
        for isa in sets:  # The context holds the settings. Inductor itself will tell of a fault.
            threads.submit(contextvars.copy_context().run, bool, isa)
