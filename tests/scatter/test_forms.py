"""Each form of write is right, allocates nothing, and does no more work in a larger destination."""

import contextlib
import logging

import pytest
import torch
from harness import Target

from .compare import check_all


def data(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape) * 4).to(dtype)


def assign(x, s):
    x[2:6, 3:23] = s


def add_to_slice(x, s):
    x[2:6, 3:23] += s


def two_windows(x, s):
    x[2:6, :20] = s
    x[2:6, 20:40] = s * 2


def add_one_row_to_another(x, s):
    x[0, :20] += x[1, :20] * s[0]


def scalars(x):
    x[1, :30] = 0.1
    x[2, 5] = True
    x[3:5].zero_()


def index_put(x, index, s):
    x[:, ::2][index] = s.to(x.dtype)


def fill_where(x, mask):
    x[:4, :20][mask] = 1.5


def layers(cache, k, v, position):
    length, sums = k.shape[1], []
    for layer in range(3):
        cache[layer, 0, :, position : position + length] = k
        cache[layer, 1, :, position : position + length] = v
        sums.append(cache[layer, :, :, : position + length].float().amax((0, 2), keepdim=True))
        k = v.float() - sums[-1][0]
    return sums[-1]


def as_bytes(x, s):
    x.view(torch.int8)[2:6, :20] = s


def index_copy_whole_transpose(x, index, s):
    return x.t().index_copy_(1, index, s.float())


def forms(rows):
    """Writes of the same elements into a destination of `rows` rows."""
    s, index = data(4, 20), torch.tensor([5, 0, 7, 2])
    spread = torch.rand(8, 20).argsort(0)[:4].contiguous()
    repeated = torch.tensor([1, -1, 1, 3])
    whole_numbers = data(4, 20, dtype=torch.int32)
    calls = {
        "step": (lambda x, s: x[:4, ::2].copy_(s), data(4, 20, dtype=torch.int64)),
        "assign": (assign, s),
        "select": (lambda x, s: x[3].copy_(s), data(40)),
        "narrow": (lambda x, s: x.narrow(0, 1, 4).narrow(1, 7, 20).copy_(s), s),
        "diagonal": (lambda x, s: x[:8].diagonal(2).copy_(s), data(8)),
        "transpose": (lambda x, s: x.t()[5:25, 1:5].copy_(s.t()), s),
        "as_strided": (lambda x, s: x.as_strided((4, 20), (80, 2), 3).copy_(s), s),
        "reshape": (lambda x, s: x.view(-1)[40:120].view(4, 20).copy_(s), s),
        "chain": (lambda x, s: x[1:9].unflatten(1, (2, 20)).permute(1, 0, 2)[1, ::2].copy_(s), s),
        "chunk": (lambda x, s: x[:4].chunk(2, 1)[1].add_(s), s),
        "broadcast": (assign, data(4, 1)),
        "strided source": (assign, data(20, 8)[:, ::2].t()),
        "0-d source": (assign, data()),
        "scalars": (scalars,),
        "+=": (add_to_slice, s),
        "mul_": (lambda x, s: x[1:5, 1::2].mul_(s), s),
        "+= another row": (add_one_row_to_another, whole_numbers.clamp(-1, 1)),
        "two windows": (two_windows, s),
        "index_put_": (index_put, index - rows, s),
        "accumulate": (lambda x, i, s: x[:, :20].index_put_((i,), s.float(), True), repeated, whole_numbers),
        "index_copy_": (lambda x, i, s: x[1:, 20:].index_copy_(0, i, s.float()), index, s),
        "index_add_": (
            lambda x, i, s: x[:, 20:].index_add_(0, i, s.float(), alpha=2),
            index // 4,
            whole_numbers,
        ),
        "index_copy_ a transpose": (lambda x, i, s: x.t()[::2].index_copy_(1, i, s.t().float()), index, s),
        "index_copy_ all of it": (index_copy_whole_transpose, index, data(40, 4)),
        "index_fill_": (lambda x, i: x[1:].index_fill_(0, i, 3), repeated),
        "scatter_": (lambda x, i, s: x.scatter_(0, i, s.float()), spread, s),
        "scatter_ a view": (lambda x, i, s: x.t()[::2].scatter_(1, i.t(), s.t().float()), spread, s),
        "scatter_ a value": (lambda x, i: x[2:].scatter_(0, i, 0.3), spread),
        "scatter_add_": (lambda x, i, s: x[1:].scatter_add_(0, i, s.float()), spread // 4, whole_numbers),
        "boolean index": (fill_where, s > 0),
        "slice_scatter": (lambda x, s: x.copy_(x.slice_scatter(s, 0, 2, 6, 2)), data(2, 40)),
        "select_scatter": (lambda x, s: x.copy_(x.select_scatter(s, 0, -1)), data(40)),
        "diagonal_scatter": (lambda x, s: x[:8].copy_(x[:8].diagonal_scatter(s)), data(8)),
        "as_strided_scatter": (lambda x, s: x.copy_(x.as_strided_scatter(s, (4, 20), (40, 1))), s),
    }
    cases = {
        name: (call[0], data(rows, 40, dtype=torch.int8).float(), *call[1:]) for name, call in calls.items()
    }
    cases["strided destination"] = (assign, data(rows, 80, dtype=torch.float16)[1:, ::2], s)
    cases["view(dtype)"] = (as_bytes, data(rows, 40, dtype=torch.int8).to(torch.uint8), s)
    return cases


def test_forms_match_eager_and_allocate_nothing(target):
    check_all(target, forms(100))
    assert target.fallbacks() == []
    assert target.host_syncs() == [] or target.name == "cpu"
    # With several threads the CPU checks indices first, into one flag each.
    assert all(allocation.shape == () for allocation in target.allocations())


class Scheduled(BaseException):
    pass


def loop_sizes(cases):
    """How many iterations each loop has. Stops before any code is compiled."""
    sizes = []

    def record(nodes):
        sizes.extend(int(node.node.data.get_numel()) for node in nodes if not node.is_extern())
        raise Scheduled

    torch._dynamo.reset()
    with contextlib.suppress(Scheduled):
        check_all(Target("cpu"), cases, options={"_pre_fusion_custom_pass": record})
    return [size for size in sizes if size]


@pytest.mark.full
def test_work_does_not_grow_with_the_destination():
    small, large = loop_sizes(forms(100)), loop_sizes(forms(1000))
    assert len(small) >= len(forms(100))
    assert small == large


@pytest.mark.quick("cuda")
def test_forms_with_dynamic_shapes(target):
    chosen = (
        "step",
        "transpose",
        "reshape",
        "diagonal",
        "broadcast",
        "+=",
        "two windows",
        "index_put_",
        "scatter_",
    )
    check_all(target, {name: case for name, case in forms(100).items() if name in chosen}, dynamic=True)
    assert all(allocation.shape == () for allocation in target.allocations())


@pytest.mark.quick("mps")
def test_cache_over_layers_compiles_once_for_every_position_and_length(target):
    compiled = target.compile(layers, dynamic=True)
    expected = data(3, 2, 5, 64, 8, dtype=torch.float16)
    cache = expected.to(target.device, copy=True)
    for position, length in ((2, 7), (9, 3), (12, 20)):
        k, v = data(5, length, 8, dtype=torch.float32), data(5, length, 8, dtype=torch.float32)
        result = compiled(cache, k.to(target.device), v.to(target.device), position)
        assert torch.equal(result.cpu(), layers(expected, k, v, position))
        assert torch.equal(cache.cpu(), expected)
    assert len(target.sources) == 1
    assert max(allocation.numel for allocation in target.allocations()) <= 2 * 5 * 8


@pytest.mark.quick("mps")
def test_position_from_a_tensor(target):
    def write(x, s, position):
        start = position.item()
        torch._check(start >= 0)
        torch._check(start + 4 <= x.shape[0])
        x[start : start + 4] = s

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check_all(target, {"item": (write, data(30, 20, dtype=torch.float32), data(4, 20), torch.tensor(9))})
    assert target.allocations() == []


@pytest.mark.quick("cuda")
@pytest.mark.targets("cuda", "mps")
def test_stores_of_one_shape_share_a_kernel(target):
    def interleave(x, s):
        x[:, ::2] = s
        x[:, 1::2] = -s

    for function in (two_windows, add_to_slice):
        check_all(target, {"": (function, data(9, 40, dtype=torch.float32), data(4, 20))})
    check_all(target, {"": (interleave, data(4, 40, dtype=torch.float32), data(4, 20))})
    assert len(target.kernels()) == 3


@pytest.mark.targets("mps")
def test_shared_kernels_keep_to_metals_buffer_limit(target):
    def write(x, sources):
        for row in range(8):
            x[row] = sum(sources[5 * row : 5 * row + 5])

    sources = [data(20, dtype=torch.int32) for _ in range(40)]
    check_all(target, {"": (write, data(30, 20, dtype=torch.float32), sources)})
    assert target.allocations() == []


def into_empty(s):
    return torch.empty(4, 8, device=s.device)[:, ::2].copy_(s)


@pytest.mark.quick("mps")
def test_a_new_destination_is_the_only_allocation(target):
    def after_matmul(a, s):
        y = a @ a.t()
        y[0, :4] = s[0]
        y.t()[1:3, 4:8] = s[1:3]
        return y

    s = torch.randint(10, (4, 4))
    check_all(
        target, {"empty": (into_empty, s), "mm": (after_matmul, data(9, 3, dtype=torch.int8).float(), s)}
    )
    assert sorted(allocation.shape for allocation in target.allocations()) == [(4, 8), (9, 9)]


@pytest.mark.targets("cpu", "cuda", "mps")
@pytest.mark.parametrize("name", ["strided_copy", "two_windows", "add_to_slice", "index_put"])
def test_snapshot(target, name):
    x, s = torch.zeros(1000, 40), data(4, 20)
    calls = {
        "strided_copy": (into_empty, torch.randint(10, (4, 4))),
        "two_windows": (two_windows, x, s),
        "add_to_slice": (add_to_slice, x, s),
        "index_put": (index_put, x, torch.arange(4), s),
    }
    target.snapshot(f"scatter_{name}", *calls[name])


def decisions(caplog, cases):
    torch._dynamo.reset()
    caplog.clear()
    with caplog.at_level(logging.INFO, logger="inductor_nt"):
        loop_sizes(cases)
    return [record.decision for record in caplog.records if hasattr(record, "decision")]


def test_decisions_name_the_line_and_the_reason(caplog):
    def rewrite_first(x, s):
        x.mul_(2)
        x[2:6, 3:23] = s

    (taken,) = decisions(caplog, {"": (assign, torch.zeros(9, 40), data(4, 20))})
    assert taken.lowered
    assert "x[2:6, 3:23] = s" in taken.stack_trace
    (declined,) = decisions(caplog, {"": (rewrite_first, torch.zeros(9, 40), data(4, 20))})
    assert not declined.lowered
    assert declined.reason == "the whole destination is rewritten first"
