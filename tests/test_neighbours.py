"""The plugin beside the rest of torch.compile: other back ends, modes, passes, threads and export."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from harness import Target, disabled
from jagged.batches import Form, assert_matches, exact

from inductor_nt import ops


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def attend(x, query):
    return (x * (x * query).sum(-1, keepdim=True).softmax(1)).sum(1)


def check_attend(fn, device="cpu", form=Form(), train=True):  # noqa: B008
    values = form.values(device=device).requires_grad_(train)
    query = torch.randn(len(form.sizes), 1, 6, device=device)
    got, reference = fn(form.njt(values, *form.layout(device)), query), exact(values)
    want = torch.cat([attend(rows[None], q) for rows, q in zip(form.split(reference), exact(query))])
    assert_matches(got, want)
    if train:
        got.square().sum().backward()
        want.square().sum().backward()
        assert_matches(values.grad, reference.grad)


@pytest.mark.parametrize(
    "options", [{"backend": "eager"}, {"backend": "aot_eager"}, {"dynamic": True}], ids=str
)
def test_compile_options(options, device):
    check_attend(torch.compile(attend, fullgraph=True, **options), device)


@pytest.mark.full
def test_cpp_wrapper(device):
    @torch.compile(fullgraph=True, options={"cpp_wrapper": True})
    def model(x, query):
        doubled = x * 2
        return attend(x, query), doubled, doubled.shape[1]

    def pooled(x, query):
        result, doubled, size = model(x, query)
        assert doubled.shape[1] == size == x.shape[1]
        assert torch.equal(doubled.values(), x.values() * 2)
        return result

    check_attend(pooled, device)


@pytest.mark.full
def test_cpp_wrapper_with_an_njt_built_inside_the_graph(device):
    model = torch.compile(
        lambda v, o, q: attend(Form().njt(v, o, None), q), fullgraph=True, options={"cpp_wrapper": True}
    )
    check_attend(lambda x, query: model(x.values(), x.offsets(), query), device, train=False)


def test_inference_mode(device):
    with torch.inference_mode():
        for fn in (attend, torch.compile(attend, fullgraph=True)):
            check_attend(fn, device, train=False)


@pytest.mark.full
def test_deterministic_mode(device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        for fn in (attend, torch.compile(attend, fullgraph=True)):
            check_attend(fn, device)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.full
def test_results_and_gradients_are_the_same_from_run_to_run(device):
    form = Form(sizes=(3000, 2, 700, 0) * 4, trailing=(8,))
    values, table = (
        form.values(device=device).requires_grad_(),
        torch.randn(1, 3000, 8, device=device, requires_grad=True),
    )

    def model(x, table):
        return (x + table).softmax(1).cumsum(1).mean(1)

    for fn in (model, torch.compile(model, fullgraph=True)):
        runs = [fn(form.njt(values, *form.layout(device)), table).nan_to_num() for _ in range(3)]
        runs = [(result, *torch.autograd.grad(result.square().sum(), (values, table))) for result in runs]
        assert all(torch.equal(a, b) for later in runs[1:] for a, b in zip(runs[0], later))


def test_autocast_gives_the_dense_dtypes(device):
    def model(x, w):
        product = x @ w
        return (
            product,
            product.softmax(1),
            product.sum(1),
            product.cumsum(1),
            product.logsumexp(1),
            x.mT @ product,
            F.mse_loss(product, product * 2),
        )

    form = Form(sizes=(4,))
    values, w = form.values(device=device), torch.randn(1, 6, 3, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        wanted = model(values[None], w)
        for fn in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
            for got, want in zip(fn(form.njt(values, *form.layout(device)), w), wanted, strict=True):
                assert got.dtype == want.dtype
                assert_matches(got.values()[None] if got.is_nested else got, want.cpu(), torch.bfloat16)


@pytest.mark.full
def test_activation_checkpointing_inside_a_compiled_function():
    check_attend(
        torch.compile(
            functools.partial(torch.utils.checkpoint.checkpoint, attend, use_reentrant=False), fullgraph=True
        )
    )


def test_broadcasting_between_njts_built_inside_the_graph():
    form = Form()
    check_attend(
        lambda x, q: torch.compile(
            lambda v, o: attend(form.njt(v, o, None), q), backend="aot_eager", fullgraph=True
        )(x.values(), x.offsets())
    )


def test_in_place_ops_on_a_result():
    def model(x, query):
        total = x + query
        total -= query
        return attend(total.mul_(2).div_(2), query)

    check_attend(model)
    x = Form().njt(Form().values().requires_grad_(), *Form().layout())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.softmax(1).mul_(2).values().sum().backward()


@pytest.mark.full
def test_compiling_from_two_threads():
    def job(scale):
        check_attend(
            torch.compile(lambda x, q: attend(x * scale, q / scale) / scale, fullgraph=True), train=False
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(job, (2, 4)))


@pytest.mark.parametrize(
    "slot", ["joint_custom_pre_pass", "post_grad_custom_pre_pass", "post_grad_custom_post_pass"]
)
def test_a_users_own_passes_still_run(slot):
    seen = []
    with torch._inductor.config.patch(
        {slot: lambda graph: seen.extend(str(node.target) for node in graph.nodes)}
    ):
        check_attend(torch.compile(attend, fullgraph=True), train=False)
    assert "inductor_nt.segment_softmax.default" in seen


@pytest.mark.parametrize("name", [pytest.param("cpu", marks=pytest.mark.full), "cuda"])
def test_a_dense_graph_gets_the_code_that_stock_gives_it(name):
    def kernels():
        torch._dynamo.reset()
        target = Target(name, emulated=True)
        x = torch.ones(8, 128, requires_grad=True)
        target.compile(lambda x: (F.layer_norm(x, (128,)).softmax(-1) * x).sum(-1).half())(x).sum().backward()
        return target.kernels()

    ours = kernels()
    with disabled():
        assert kernels() == ours != []


@pytest.mark.gpu
def test_cuda_graphs_follow_the_offsets():
    def model(values, offsets, w):
        return ops.sum(ops.softmax(ops.matmul(values, w, offsets), offsets).square(), offsets), ops.to_padded(
            values, offsets, 8
        )

    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    values, w = torch.randn(900, 16, device="cuda"), torch.randn(3, 16, 16, device="cuda")
    torch._dynamo.utils.counters.clear()
    for cuts in ([0, 1, 5, 900], [0, 400, 400, 800], [7, 700, 899, 900], [0, 0, 0, 3], [0, 300, 600, 900]):
        offsets = torch.tensor(cuts, device="cuda")
        torch.testing.assert_close(
            compiled(values, offsets, w), model(values, offsets, w), atol=1e-4, rtol=1e-4
        )
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


class Pooler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.score = torch.nn.Linear(6, 6)

    def forward(self, values, offsets, matrices):
        weights = ops.softmax(self.score(values), offsets)
        mixed = ops.cumsum(ops.matmul(values, matrices, offsets), offsets)
        return ops.sum(weights * mixed, offsets), ops.to_padded(values, offsets, 4)


def pooler_inputs(sizes, device):
    form = Form(sizes)
    return form.values(device=device), form.layout(device)[0], torch.randn(len(sizes), 6, 6, device=device)


@pytest.mark.full
def test_export_and_aot_inductor(device, tmp_path):
    model, free = Pooler().to(device).requires_grad_(False), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        model, pooler_inputs((3, 0, 7, 2), device), dynamic_shapes=(free, free, free)
    )
    torch.export.save(program, tmp_path / "program.pt2")
    inputs = pooler_inputs((1, 30, 2, 0, 9, 4, 4), device)
    torch.testing.assert_close(torch.export.load(tmp_path / "program.pt2").module()(*inputs), model(*inputs))

    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    torch.save((inputs, model(*inputs)), tmp_path / "data.pt")
    without_the_plugin = """
import sys, torch, torch._inductor.codecache
inputs, want = torch.load("data.pt")
torch.testing.assert_close(tuple(torch._inductor.aoti_load_package("model.pt2")(*inputs)), want, atol=1e-4, rtol=1e-4)
assert "inductor_nt" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", without_the_plugin], check=True, cwd=tmp_path)
