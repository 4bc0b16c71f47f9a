"""Parameters of which `make test` takes only some."""

import pytest
import torch


def import_library(name):
    """Skips the test if the library is missing, or cannot be imported on this torch."""
    if name.startswith("torch_geometric") and not hasattr(torch.jit, "script"):
        pytest.skip("importing PyG needs torch.jit.script, which this torch has dropped")
    return pytest.importorskip(name)


def full_but(values, *quick):
    """`values` for ``parametrize``, each marked `full` unless it is among `quick`."""
    assert all(value in values for value in quick), quick
    return [pytest.param(value, marks=() if value in quick else pytest.mark.full) for value in values]
