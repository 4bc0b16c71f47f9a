"""Everything that imports Inductor. Private: installed by ``inductor_nt`` once Inductor has loaded."""

from __future__ import annotations

import importlib

from inductor_nt._patches import Patches

# Feature -> its module, which has `install(patches)`. One that this torch cannot support stays stock.
_FEATURES: dict[str, str] = {
    "jagged conversions": ".conversions",
    "jagged gathers": ".gathers",
    "ragged reductions": ".reductions",
    "jagged matmul": ".products",
    "attention kernels in the graph": ".attention",
    "constants in NJT gradients": ".njt_scalars",
    "NJT inputs for cpp_wrapper": ".nested_ints",
    "removal of padding": ".unpad",
    "launch tuning": ".launch_hints",
    "recomputation of jagged gathers": ".recompute",
    "casting scatter": ".scatter",
    "repairs to Metal kernels": ".metal_repairs",
}


def install(patches: Patches) -> None:
    # First, and outside any feature: without a cache key of our own, nothing else may be installed.
    importlib.import_module(".fingerprint", __name__).install(patches)
    for feature, module in _FEATURES.items():
        with patches.feature(feature):
            importlib.import_module(module, __name__).install(patches)


# Loading Inductor calls `install`. Set off from inside a submodule, that would find the submodule half imported.
importlib.import_module("torch._inductor.compile_fx")
