"""The C++ kernels of a jagged graph are built together, and those of a dense graph are left alone."""

import pytest
import torch
from torch._inductor.codecache import CppPythonBindingsCodeCache, PyCodeCache
from torch.testing import assert_close

from inductor_nt import ops

OFFSETS = torch.tensor([0, 3, 3, 8])


@pytest.fixture
def builds(monkeypatch):
    """How many kernels each library that was asked for holds."""
    counts, stock = [], CppPythonBindingsCodeCache.load_pybinding_async

    def load(types, source, *args, **kwargs):
        counts.append(source.count("#define kernel ") or 1)
        return stock(types, source, *args, **kwargs)

    monkeypatch.setattr(CppPythonBindingsCodeCache, "load_pybinding_async", load)
    torch._dynamo.reset()
    PyCodeCache.cache_clear()
    return counts


def jagged(x, offsets):
    return ops.sum(x, offsets), ops.cumsum(x, offsets), x.sin()[: x.shape[0] - 1] @ x.t()


def by_loop(x, offsets):
    parts = x.split(offsets.diff().tolist())
    sums, scans = torch.stack([part.sum(0) for part in parts]), torch.cat([part.cumsum(0) for part in parts])
    return sums, scans, x.sin()[:-1] @ x.t()


@pytest.mark.parametrize(
    "threads, batch, sizes",
    [(2, 12, [3]), (2, 1, [2, 1]), pytest.param(3, 12, [1, 1, 1], marks=pytest.mark.full)],
)
def test_kernels_share_libraries_unless_each_has_a_thread(threads, batch, sizes, builds, monkeypatch):
    monkeypatch.setattr("inductor_nt.lowerings.compat.cpp_batches._BATCH", batch)
    x = torch.randn(8, 4)
    with torch._inductor.config.patch(compile_threads=threads):
        for _ in range(2):  # The second graph comes from the cache.
            builds.clear()
            torch._dynamo.reset()
            torch._dynamo.utils.counters.clear()
            PyCodeCache.cache_clear()
            compiled = torch.compile(jagged, fullgraph=True, dynamic=True)
            assert_close(compiled(x, OFFSETS), by_loop(x, OFFSETS))
            assert builds == sizes
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == 1
    with pytest.raises(RuntimeError, match="must not decrease"):
        compiled(x, torch.tensor([0, 5, 3, 8]))


@torch._inductor.config.patch(compile_threads=1)
def test_a_dense_graph_is_left_alone(builds):
    torch.compile(lambda x: (x.sin() @ x).cos(), fullgraph=True)(torch.ones(4, 4))
    assert builds == [1, 1]


@pytest.mark.full
@torch._inductor.config.patch(compile_threads=1)
@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_float_argument_and_a_branch(builds):
    def program(x, offsets, scale):
        pooled = ops.sum(x * scale.item(), offsets)
        return torch.cond(scale > 0, lambda y: y.sin(), lambda y: y.cos(), (pooled,)), ops.cumsum(x, offsets)

    compiled, x = torch.compile(program, fullgraph=True), torch.randn(8, 4)
    for scale, branch in ((1.5, torch.sin), (-1.0, torch.cos)):
        sums, scans, _ = by_loop(x, OFFSETS)
        assert_close(compiled(x, OFFSETS, torch.tensor(scale)), (branch(sums * scale), scans))
    assert max(builds) > 1


@pytest.mark.full
@torch._inductor.config.patch(
    compile_threads=1, freezing=True, max_autotune=True, max_autotune_gemm_backends="CPP"
)
def test_inductors_own_templates_share_a_library(builds):
    """Each defines helpers of the same names."""
    first, second = torch.nn.Linear(32, 48), torch.nn.Linear(48, 32)

    def program(x, offsets):
        return second(ops.cumsum(first(x), offsets))

    x = torch.randn(8, 32)
    with torch.no_grad():
        result, (code,) = torch._inductor.utils.run_and_get_code(torch.compile(program), x, OFFSETS)
        assert_close(result, second(by_loop(first(x), OFFSETS)[1]))
    assert code.count("micro_gemm(") >= 2
    assert builds[-1] >= 3
