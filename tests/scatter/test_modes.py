"""The writes under Inductor's other modes, and beside the user's own passes."""

import pytest
import torch
from harness import Target, disabled
from torch._inductor import compile_fx, decomposition  # noqa: F401  The first installs the plugin's.

import inductor_nt

from .compare import check_all, copy_to, same_bits
from .test_forms import data, forms, two_windows
from .test_masked import in_place, rows_mask


def some_forms():
    chosen = (
        "+=",
        "two windows",
        "index_put_",
        "accumulate",
        "scatter_ a view",
        "scatter_ a value",
        "scatter_add_",
    )
    return {name: case for name, case in forms(100).items() if name in chosen}


@pytest.mark.targets("cpu", "cuda")
def test_deterministic_mode(device):

    target = Target(device.type)
    torch._dynamo.reset()
    torch.use_deterministic_algorithms(True)
    try:
        check_all(target, some_forms())
    finally:
        torch.use_deterministic_algorithms(False)
    assert max(allocation.numel for allocation in target.allocations()) <= 4 * 20


@pytest.mark.full
@pytest.mark.targets("cpu")
def test_cpp_wrapper(target):
    cases = {**some_forms(), "masked": (in_place, torch.zeros(40, 70), rows_mask(40, 3), data(70))}
    check_all(target, cases, options={"cpp_wrapper": True, "cpp.threads": 2})


@pytest.mark.quick("cuda")
def test_reductions_and_dtypes_without_atomics(target):
    def add(x, index, s):
        x[1:].index_add_(0, index, s.to(x.dtype))
        x[:, ::2].scatter_add_(0, index[:, None], s.to(x.dtype))

    def largest(x, index, s):
        x[1:].scatter_reduce_(0, index[:, None], s.float(), "amax", include_self=False)

    index, s = torch.tensor([1, 4, 1]), torch.randint(9, (3, 6))
    dtypes = (torch.int64, torch.int16, torch.uint8, torch.float16, torch.bfloat16)
    cases = {str(dtype): (add, torch.ones(100, 6, dtype=dtype), index, s) for dtype in dtypes}
    check_all(target, {**cases, "amax": (largest, torch.ones(100, 6), index, s)})
    assert all(allocation.numel <= s.numel() for allocation in target.allocations())


@pytest.mark.targets("mps")
def test_a_graph_without_a_partial_write_is_stocks(target):
    def step(x, weight, master):
        y = (x.bfloat16() * weight).float().softmax(-1)
        master.add_(y.sum(0))
        weight.copy_(master)
        return y[:, :3].clone()

    def generated():
        torch._dynamo.reset()
        target.clear()
        target.compile(step)(*copy_to(target.device, (torch.randn(4, 8), data(8), torch.randn(8))))
        return target.kernels()

    with disabled():
        stock = generated()
    assert generated() == stock


@pytest.mark.targets("mps")
def test_custom_passes_still_see_a_functional_graph(target):
    seen = {}

    def recorder(name):
        return lambda graph: seen.setdefault(name, {node.target for node in graph.nodes})

    slots = ("joint_custom_pre_pass", "post_grad_custom_pre_pass", "post_grad_custom_post_pass")
    options = {slot: recorder(slot) for slot in slots}
    check_all(target, {"": (two_windows, torch.zeros(9, 40), data(4, 20))}, options=options)
    assert all(torch.ops.aten.slice_scatter.default in seen[slot] for slot in slots)
    assert target.allocations() == []


def test_switching_updates_the_decompositions_that_inductor_has_copied():
    masked = torch.ops.aten.masked_scatter.default
    assert masked not in decomposition.select_decomp_table()
    with disabled():
        assert masked in decomposition.select_decomp_table()
    assert masked not in decomposition.select_decomp_table()


@pytest.mark.gpu
def test_cuda_graphs():
    compiled = torch.compile(two_windows, mode="reduce-overhead")
    actual, expected = torch.zeros(9, 40, device="cuda"), torch.zeros(9, 40)
    torch._dynamo.mark_static_address(actual)
    for _ in range(4):
        s = data(4, 20)
        compiled(actual, s.cuda())
        two_windows(expected, s)
        assert same_bits(actual, expected)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(whole_gpu):
    def write(x, s, index, mask, offsets):
        x[-1] = s[0]
        x[-2] = s[1]
        x[:, 1:][index] = s[:2, 1:].to(x.dtype)
        x[:, 1:].scatter_(0, index[:, None] + 1, s[:2, :1].to(x.dtype))
        x.masked_scatter_(mask, s[:2].to(x.dtype))
        inductor_nt.ops.copy_to_padded_(x.view(2, -1, 4096), s, offsets, index // 2 - 10)

    rows = 2**19 + 64
    x, s = torch.zeros(rows, 4096, dtype=torch.uint8, device="cuda"), torch.randint(1, 99, (2, 4096)).cuda()
    given = (torch.tensor([rows - 9, rows - 5]), rows_mask(rows, 5, rows - 30), torch.tensor([0, 1, 2]))
    expected = x.clone()
    write(expected, s, *copy_to("cuda", given))
    torch.compile(write, fullgraph=True)(x, s, *copy_to("cuda", given))
    assert torch.equal(x, expected)
