"""inductor_nt.explain, and the logger that gets the same decisions."""

import logging

import pytest
import torch

import inductor_nt
from inductor_nt import ops


def model(x, cache):
    pooled = x.softmax(1).sum(1)
    cache[:, :2] = pooled.half()
    cache[:, 4:6] = pooled
    return x.to_padded_tensor(0.0).sort(1).values


def arguments():
    values = torch.randn(5, 2, requires_grad=False)
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 1, 5])), torch.zeros(2, 64)


def test_report_names_each_op_its_line_and_what_remains():
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True)
    compiled(*arguments())  # Warms every cache.
    report = inductor_nt.explain(compiled, *arguments())
    lines = {finding.op: finding.source for finding in report.lowered}
    assert lines["inductor_nt.segment_softmax"].endswith("test_explain.py:13: pooled = x.softmax(1).sum(1)")
    assert any("cache[:, 4:6] = pooled" in (finding.source or "") for finding in report.lowered)
    assert report.kernels
    assert "to_padded_tensor" in report.padded_buffers[0].source
    assert [finding.op for finding in report.fallbacks] == ["aten.sort.stable"]
    assert "max_seqlen" in report.host_syncs[0].detail
    assert "Host syncs: 1\n  item: " in str(report)
    assert inductor_nt.explain(compiled, *arguments()).lowered == report.lowered


def test_declined_ops_and_the_backward_pass_are_reported_and_logged(caplog):
    def pool(values, offsets):
        return ops.sum(values, offsets), ops.sum(
            values.detach().to(torch.uint64), offsets, dtype=torch.uint64
        )

    with caplog.at_level(logging.INFO, "inductor_nt"):
        report = inductor_nt.explain(pool, torch.ones(5, 2, requires_grad=True), torch.tensor([0, 1, 5]))
    assert [finding.detail for finding in report.declined] == ["uint64 does not fit the int64 accumulator"]
    assert [finding.op for finding in report.fallbacks] == ["inductor_nt.segment_reduce"]
    assert any(kernel.endswith("(backward)") for kernel in report.kernels)
    assert "declined inductor_nt.segment_reduce.default: uint64" in caplog.text
    assert report.padded_buffers == report.host_syncs == []
    assert report.host_bound is None


@pytest.mark.gpu
def test_short_kernels_get_advice_on_cuda_graphs():
    def explain(rows):
        offsets = torch.tensor([0, 1, rows], device="cuda")
        return inductor_nt.explain(ops.softmax, torch.randn(rows, 64, device="cuda"), offsets)

    assert "inductor_nt.bucket" in str(explain(100)).partition("Bound by the host")[2]
    assert explain(2_000_000).host_bound is None


@torch.library.custom_op("test_explain::my_linear", mutates_args=())
def my_linear(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


my_linear.register_fake(torch.empty_like)


def test_only_library_kernels_are_left_out_of_the_fallbacks():
    def lookalikes(x):
        attended = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        return x.cummax(0).values, x.cummin(0).values, my_linear(x), attended, x @ x

    report = inductor_nt.explain(lookalikes, torch.rand(2, 2, 4, 4))
    found = {finding.op for finding in report.fallbacks}
    assert found == {"aten.cummax", "aten.cummin", "test_explain.my_linear"}
