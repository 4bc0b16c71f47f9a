"""A seeded part of torch's dense samples. `python -m jagged.dense_samples` runs them all."""

import collections
import os
import random

import pytest

from . import dense_samples


@pytest.mark.parametrize(
    "count, wrap", [(120, lambda fn: fn), (12, dense_samples.as_compiled)], ids=["eager", "traced"]
)
def test_rowwise_samples_are_right(count, wrap):
    names = [
        name for name in dense_samples.op_infos() if not name.startswith("masked.")
    ]  # Those test the layout.
    outcomes = collections.defaultdict(list)
    for name in random.Random(int(os.environ.get("INDUCTOR_NT_SEED", 0))).sample(names, count):
        for outcome, error in dense_samples.outcomes(name, wrap, most=2):
            outcomes[outcome].append(f"{name}: {error}")
    assert outcomes["wrong"] == []
    # Some calls are row-wise by accident, such as a roll by 0 along the ragged dim.
    assert len(outcomes["right"]) > max(count / 2, 9 * len(outcomes["refused"])), outcomes["refused"]
