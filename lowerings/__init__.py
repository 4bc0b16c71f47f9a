"""Everything that imports Inductor. Private: ``inductor_nt`` installs ``compat`` once Inductor has loaded."""

import importlib

# Loading Inductor installs the patches. Set off from inside a submodule, that would find the submodule half imported.
importlib.import_module("torch._inductor.compile_fx")
