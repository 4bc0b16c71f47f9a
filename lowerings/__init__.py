"""Everything that imports Inductor. Private: installed by ``inductor_nt`` once Inductor has loaded."""

from __future__ import annotations

import importlib

from inductor_nt._plugin.patches import Patches

# Feature -> its module, which has `install(patches)`. One that this torch cannot support stays stock.
_FEATURES: dict[str, str] = {
    "jagged conversions": ".primitives.padding",
    "jagged gathers": ".primitives.gathers",
    "ragged reductions": ".primitives.reductions",
    "jagged matmul": ".primitives.matmul",
    "attention kernels in the graph": ".primitives.attention",
    "constants in NJT gradients": ".compat.njt_scalars",
    "NJT inputs for cpp_wrapper": ".compat.nested_ints",
    "removal of padding": ".passes.padding",
    "launch tuning": ".compat.launch_hints",
    "recomputation of jagged gathers": ".compat.recompute",
    "casting scatter": ".scatter",
    "repairs to Metal kernels": ".compat.metal_repairs",
}


def install(patches: Patches) -> None:
    # First, and outside any feature: without a cache key of our own, nothing else may be installed.
    importlib.import_module(".compat.fingerprint", __name__).install(patches)
    for feature, module in _FEATURES.items():
        with patches.feature(feature):
            importlib.import_module(module, __name__).install(patches)


# Loading Inductor calls `install`. Set off from inside a submodule, that would find the submodule half imported.
importlib.import_module("torch._inductor.compile_fx")
