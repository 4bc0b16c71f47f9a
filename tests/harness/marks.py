"""Parameters of which `make test` takes only some."""

import pytest


def full_but(values, *quick):
    """`values` for ``parametrize``, each marked `full` unless it is among `quick`."""
    assert all(value in values for value in quick), quick
    return [pytest.param(value, marks=() if value in quick else pytest.mark.full) for value in values]
