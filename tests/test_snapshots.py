"""The kernels of each lowering. EXPECTTEST_ACCEPT=1 accepts a change."""

import pytest
import torch

from inductor_nt import ops

PROGRAMS = {
    "to_padded_bool": lambda x, dense, offsets: ops.to_padded(x > 0, offsets, 24, True),
    "from_padded": lambda x, dense, offsets: ops.from_padded(dense, offsets, len(x)),
    "from_padded_fused": lambda x, dense, offsets: ops.from_padded(dense, offsets, len(x)) + x,
    "flip": lambda x, dense, offsets: ops.flip(x, offsets),
    "broadcast": lambda x, dense, offsets: x * ops.broadcast(dense[:, 0], offsets, len(x)),
    "sum": lambda x, dense, offsets: ops.sum(x * x, offsets),
    "softmax": lambda x, dense, offsets: ops.softmax(x, offsets),
    "cumsum": lambda x, dense, offsets: ops.cumsum(x, offsets),
    "matmul": lambda x, dense, offsets: ops.matmul(x, dense, offsets),
    "contract": lambda x, dense, offsets: ops.contract(x, x, offsets),
}


@pytest.mark.targets("cpu", "cuda", "mps")
@pytest.mark.parametrize("name", PROGRAMS)
def test_snapshot(name, target):
    target.snapshot(
        name, PROGRAMS[name], torch.ones(40, 16), torch.ones(3, 16, 16), torch.tensor([0, 16, 16, 40])
    )
