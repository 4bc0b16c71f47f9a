"""The harness runs what Inductor generates, and notices what a device would refuse."""

import pytest
import torch
from harness import DeviceAssertion, Rejected, Target, dispatch, metal, snapshots
from torch.testing import assert_close

triton = pytest.importorskip("triton", reason="needs Triton")
tl = triton.language

on_gpus = pytest.mark.targets("cuda", "xpu", "mps")
on_triton = pytest.mark.targets("cuda", "xpu")


@pytest.mark.quick("mps")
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


@pytest.mark.quick("cuda", "mps")
def test_input_mutation_rounds_bfloat16_to_nearest(target):
    def fn(destination, source):
        destination[:, ::2] = source

    source = torch.randn(6, 20, device=target.device)
    actual, expected = (torch.ones(6, 40, dtype=torch.bfloat16, device=target.device) for _ in range(2))
    target.compile(fn)(actual, source)
    fn(expected, source)
    assert torch.equal(actual, expected)
    assert len(target.kernels()) == 1


@pytest.mark.quick("mps")
def test_njt_input(target):
    values = torch.randn(7, 3, device=target.device)
    njt = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 2, 7], device=target.device))
    assert_close(target.compile(lambda x: x.sin() + 1)(njt).values(), values.sin() + 1)


@pytest.mark.quick("cuda")
def test_constants_python_floats_and_offset_views(target):
    def fn(x, scale):
        return x * scale + torch.tensor([float(i * i) for i in range(10)], device=x.device)

    compiled = target.compile(fn, dynamic=True)
    x = torch.randn(5, 13, device=target.device)[1:, 3:]
    for scale in (0.5, 3.0):
        assert_close(compiled(x, scale), fn(x, scale))


@pytest.mark.quick("cuda", "mps")
def test_reductions(target):
    def fn(x, n):
        return x.var(1), x.argmax(1), x.amin(0), (x > 2).any(1), n.sum(1), n.amax(1)

    args = (
        torch.randn(12, 1100, device=target.device),
        torch.randint(-9, 9, (3, 50), device=target.device) << 40,
    )
    assert_close(target.compile(fn)(*args), fn(*args))


@on_triton
def test_scans(target):
    def fn(x):
        return x.cumsum(1), x.logcumsumexp(0)

    x = torch.randn(20, 33, device=target.device)
    assert_close(target.compile(fn)(x), fn(x))
    assert target.fallbacks() == []


@pytest.mark.quick("cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_atomic_add(target, dtype):
    def fn(total, index, source):
        return total.index_put((index,), source, accumulate=True)

    index = torch.tensor([2, 0, 2, 2], device=target.device)
    total, source = (torch.randint(9, (n, 5), device=target.device).to(dtype) for n in (3, 4))
    assert torch.equal(target.compile(fn)(total, index, source), fn(total, index, source))


@pytest.mark.quick("cpu", "cuda")
def test_records_fallbacks_allocations_and_syncs(target):
    def fn(x):
        product = x @ x.T
        return x.new_ones(product.gt(-1e9).sum().item()), product

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        target.compile(fn)(torch.randn(8, 40, device=target.device))  # Sizes that Inductor never pads.
    assert target.fallbacks() == ["aten.mm"]
    assert len(target.host_syncs()) == 1
    assert {(8, 8), (64,)} <= {allocation.shape for allocation in target.allocations()}


@pytest.fixture
def emulation(target):
    return Target(target.name, emulated=True)


@on_gpus
def test_device_assertion_raises(emulation):
    compiled = emulation.compile(lambda x, index: x[index])
    assert_close(compiled(torch.arange(3.0), torch.tensor([2, 0])), torch.tensor([2.0, 0.0]))
    with pytest.raises(DeviceAssertion, match=r"out of (bounds|range)"):
        compiled(torch.arange(3.0), torch.tensor([3, 0]))


@on_gpus
def test_out_of_bounds_read_is_rejected(emulation):
    compiled = emulation.compile(lambda x, index: torch.ops.aten._unsafe_index(x, [index]))
    with pytest.raises(Rejected, match="out-of-bounds"):
        compiled(torch.arange(3.0), torch.tensor([3, 0]))


@pytest.mark.targets("xpu")
def test_float64_is_rejected_on_xpu(emulation):
    assert not emulation.has_dtype(torch.float64)
    with pytest.raises(Exception, match="XPU kernel holds float64"):
        emulation.compile(lambda x: (x.double() + 1).float())(torch.ones(4))


@torch.library.custom_op("harness::only_on_cpu", mutates_args=(), device_types="cpu")
def only_on_cpu(x: torch.Tensor) -> torch.Tensor:
    return x + 1


only_on_cpu.register_fake(torch.empty_like)


@on_gpus
def test_fallback_without_a_device_kernel_is_rejected(emulation):
    with pytest.raises(Exception, match=f"only_on_cpu.default, which has no {emulation.name} kernel"):
        emulation.compile(only_on_cpu)(torch.ones(4))


def test_dispatch_table():
    assert dispatch.has_kernel("aten.add.Tensor", "mps")  # Through its structured delegate.
    assert dispatch.has_kernel("aten.view.default", "xpu")
    assert dispatch.has_kernel("aten._flash_attention_forward.default", "cuda")
    assert not dispatch.has_kernel("aten._flash_attention_forward.default", "mps")
    assert not dispatch.has_kernel("aten._scaled_dot_product_flash_attention_for_cpu", "xpu")


@pytest.mark.quick("cpu")
def test_snapshot_ignores_names_and_notices_a_change(target, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "DIRECTORY", tmp_path)
    monkeypatch.setattr("expecttest.ACCEPT", True)
    target.snapshot("shift", lambda x: x + 1, torch.ones(64), dynamic=True)
    assert "at::vec" not in (tmp_path / f"shift.{target.name}.txt").read_text()
    monkeypatch.setattr("expecttest.ACCEPT", False)
    target.snapshot("shift", lambda other: other + 1, torch.ones(80), dynamic=True)
    with pytest.raises(AssertionError, match="the kernels changed"):
        target.snapshot("shift", lambda x: x + 2, torch.ones(64), dynamic=True)


@triton.jit
def running_gram(x, count, out, TILE: tl.constexpr):
    lanes = tl.arange(0, TILE)
    rows = tl.load(count)
    tl.device_assert(rows >= 0, "negative count")
    total = tl.zeros((TILE, TILE), tl.float32)
    start = 0
    while start < rows:
        row = start + lanes[:, None]
        tile = tl.load(x + row * TILE + lanes[None, :], row < rows, 0.0)
        total += tl.dot(tl.trans(tile), tile)
        start += TILE
    tl.store(out + lanes[:, None] * TILE + lanes[None, :], total.cumsum(0))


@on_triton
def test_user_defined_triton_kernel(target):
    def fn(x, count):
        out = x.new_empty(16, 16, dtype=torch.float32)
        running_gram[(1,)](x, count, out, TILE=16)
        return out

    x = torch.randint(-3, 4, (40, 16), device=target.device).bfloat16()
    actual = target.compile(fn)(x, torch.tensor([35], device=target.device))
    assert torch.equal(actual, (x[:35].float().T @ x[:35].float()).cumsum(0))
    assert len(target.kernels()) == 1


@triton.jit
def changes_type_in_a_loop(out):
    total = 0
    while total < 3:
        total += 1.5
    tl.store(out, total)


@pytest.mark.targets("cuda")
def test_kernel_that_only_the_interpreter_takes_is_rejected(emulation):
    def fn(out):
        changes_type_in_a_loop[(1,)](out)

    with pytest.raises(Exception, match="does not compile for sm_90"):
        emulation.compile(fn)(torch.zeros(1))


def run_metal(body, parameters="", threads=4, **launch):
    head = f"kernel void k(device float* out, {parameters} uint i [[thread_position_in_grid]])"
    out = torch.zeros(threads)
    metal.compile_shader(f"{head} {{ {body} }}").k(out, threads=threads, **launch)
    return out


BARRIER = "metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);"


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("double x = 1;", "no double"),
        ("float* p = out;", "needs an address space"),
        ("constant float* p = out;", "cannot change its address space"),
        ("thread float* p = out + 1;", "cannot change its address space"),
        ("threadgroup float x = 0;", "cannot have an initialiser"),
        ("bfloat x = out[0];", "does not compile"),
        ("out[0] = metal::max(1, 2L);", "does not compile"),
        ("out[i + 1] = 0;", "out-of-bounds"),
        (f"if (i == 0) return; {BARRIER}", "only some threads"),
        ("threadgroup float x[8193];", "32 KiB"),
    ],
)
def test_metal_rules(body, complaint):
    with pytest.raises(Rejected, match=complaint):
        run_metal(body)


def test_metal_takes_at_most_31_buffers():
    with pytest.raises(Rejected, match="takes 32 buffers"):
        run_metal("", "".join(f"constant long& n{i}," for i in range(31)))


def test_metal_threads_meet_at_barriers_and_race_without():
    body = "threadgroup float x[4]; x[i % 4] = i; {} out[i] = x[3 - i % 4];"
    expected = torch.tensor([3.0, 2, 1, 0, 7, 6, 5, 4])
    assert torch.equal(run_metal(body.format(BARRIER), threads=8, group_size=4), expected)
    assert run_metal(body.format(""), threads=8, group_size=4).isnan().any()
