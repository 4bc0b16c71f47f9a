"""Running a primitive's kernels: the launch protocol, its eager launchers, and the text that all kernels share.

The launchers that add nodes to an Inductor graph are in ``inductor_nt.lowerings.codegen``.
"""
