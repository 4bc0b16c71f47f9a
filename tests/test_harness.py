"""The harness runs what Inductor generates, and notices what a device would refuse."""

import pytest
import torch
from torch.testing import assert_close

emulated = pytest.mark.targets("cuda", "xpu", "mps")
on_triton = pytest.mark.targets("cuda", "xpu")


def test_forward_and_backward_with_dynamic_shapes(target):
    def fn(x, weight):
        return torch.nn.functional.gelu(x * weight).softmax(-1).tanh() * x.amax(-1, keepdim=True)

    compiled = target.compile(fn, dynamic=True)
    for rows, width in [(5, 7), (9, 70)]:
        args = [torch.randn(n, width, device=target.device, requires_grad=True) for n in (rows, rows)]
        actual, expected = compiled(*args), fn(*args)
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual.sum(), args), torch.autograd.grad(expected.sum(), args))
    assert len(target.sources) == 2
    assert target.fallbacks() == target.host_syncs() == []


def test_input_mutation_rounds_bfloat16_to_nearest(target):
    def fn(destination, source):
        destination[:, ::2] = source

    source = torch.randn(6, 20, device=target.device)
    actual, expected = (torch.ones(6, 40, dtype=torch.bfloat16, device=target.device) for _ in range(2))
    target.compile(fn)(actual, source)
    fn(expected, source)
    assert torch.equal(actual, expected)
    assert len(target.kernels()) == 1


def test_njt_input(target):
    values = torch.randn(7, 3, device=target.device)
    njt = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 2, 7], device=target.device))
    assert_close(target.compile(lambda x: x.sin() + 1)(njt).values(), values.sin() + 1)


def test_constants_python_floats_and_offset_views(target):
    def fn(x, scale):
        return x * scale + torch.tensor([float(i * i) for i in range(10)], device=x.device)

    compiled = target.compile(fn, dynamic=True)
    x = torch.randn(5, 13, device=target.device)[1:, 3:]
    for scale in (0.5, 3.0):
        assert_close(compiled(x, scale), fn(x, scale))


def test_reductions(target):
    def fn(x, n):
        return x.var(1), x.argmax(1), x.amin(0), (x > 2).any(1), n.sum(1), n.amax(1)

    args = (
        torch.randn(12, 1100, device=target.device),
        torch.randint(-9, 0, (3, 50), device=target.device) << 40,
    )
    assert_close(target.compile(fn)(*args), fn(*args))


@on_triton
def test_scans(target):
    def fn(x):
        return x.cumsum(1), x.logcumsumexp(0)

    x = torch.randn(20, 33, device=target.device)
    assert_close(target.compile(fn)(x), fn(x))
    assert target.fallbacks() == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_atomic_add(target, dtype):
    def fn(total, index, source):
        return total.index_put((index,), source, accumulate=True)

    index = torch.tensor([2, 0, 2, 2], device=target.device)
    total, source = (torch.randint(9, (n, 5), device=target.device).to(dtype) for n in (3, 4))
    assert torch.equal(target.compile(fn)(total, index, source), fn(total, index, source))


def test_records_fallbacks_allocations_and_syncs(target):
    def fn(x):
        product = x @ x.T
        return x.new_ones(product.gt(-1e9).sum().item()), product

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        target.compile(fn)(torch.randn(6, 40, device=target.device))
    assert target.fallbacks() == ["aten.mm"]
    assert len(target.host_syncs()) == 1
    assert {(6, 6), (36,)} <= {allocation.shape for allocation in target.allocations()}
