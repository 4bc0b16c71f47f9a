"""Compiled, the producer of ``attn_mask`` becomes part of the kernels."""

import pytest
import torch
import torch._inductor.compile_fx  # It installs the pass.
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import decomposition
from torch._inductor.fx_passes.joint_graph import joint_graph_passes
from torch._inductor.virtualized import V

from inductor_nt import ops

from .oracle import Layout, assert_same, loop


def band(length, bias, keep, columns):
    at = torch.arange(length, device=bias.device)
    return (at[:, None] - at).abs() <= length // 3


def causal_and_padding(length, bias, keep, columns):
    """As transformers builds it, wider than needed and then cut."""
    lowest = torch.finfo(bias.dtype).min
    future = torch.full((length, length + 1), lowest, device=bias.device).triu(1)[None, None, :, :length]
    return future.expand(len(keep), 1, -1, -1).masked_fill(~keep[:, None, None, :], lowest)


def gathered(length, bias, keep, columns):
    whole = band(length, bias, keep, columns) & keep[:, None, :]
    batch = torch.arange(len(keep), device=bias.device)[:, None, None]
    return whole[batch, columns[:, :, None], columns[:, None, :]][:, None]


def learned(length, bias, keep, columns):
    return (bias[:, :, None] * bias[:, None, :]).masked_fill(~band(length, bias, keep, columns), -torch.inf)


PRODUCERS = [band, causal_and_padding, gathered, learned]


def check(function, producer, sizes, device="cpu"):
    layout, length = Layout(sizes), max(sizes) + 1
    x, bias = layout.values(2, 16, device=device), torch.randn(2, length, device=device, requires_grad=True)
    keep = (torch.rand(len(sizes), length, device=device) > 0.3).index_fill(
        1, torch.tensor(0, device=device), True
    )
    inputs = bias, keep, torch.randint(length, keep.shape, device=device)
    want = loop(x, x, x, layout, layout, attn_mask=producer(length, *inputs))
    assert_same(function(producer, x, layout.tensors(device)[0], *inputs), want, [x, bias])


def attend(producer, x, offsets, bias, *others):
    return ops.attention(x, x, x, offsets, attn_mask=producer(bias.shape[1], bias, *others))


def with_joint_passes(captured):
    """A back end that runs Inductor's passes on the joint graph, and then no code generator."""

    def partition(graph, inputs, **options):
        with V.set_fake_mode(
            torch._guards.detect_fake_mode([node.meta.get("val") for node in graph.graph.nodes])
        ):
            joint_graph_passes(graph)
        (node,) = graph.graph.find_nodes(
            op="call_function", target=torch.ops.inductor_nt.programmable_attention.default
        )
        captured.extend(x.meta["val"] for x in node.args[8])
        return min_cut_rematerialization_partition(graph, inputs, **options)

    table = decomposition.select_decomp_table()
    return aot_autograd(
        fw_compiler=lambda graph, _: graph,
        partition_fn=partition,
        decompositions=table,
        keep_inference_input_mutations=True,
    )


@pytest.mark.parametrize("producer", PRODUCERS)
def test_no_matrix_is_left_to_read(producer):
    torch._dynamo.reset()
    function = torch.compile(attend, backend=with_joint_passes(captured := []), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in ([21, 3, 12], [5, 30, 1, 9, 9]):
            check(function, producer, sizes)
    assert [
        x.shape for x in captured if getattr(x.numel(), "node", None) and x.numel().node.hint >= 22 * 22
    ] == []


def test_a_mask_made_from_an_input_that_is_then_overwritten():
    def function(producer, x, offsets, bias, keep, columns):
        out = attend(producer, x, offsets, bias, keep, columns)
        keep.logical_not_()
        return out

    torch._dynamo.reset()
    check(torch.compile(function, backend=with_joint_passes([]), fullgraph=True), gathered, [21, 3, 12])


@pytest.mark.full
@pytest.mark.parametrize("producer", PRODUCERS)
def test_the_mask_is_never_stored(target, producer):
    """Only its gradient is, where it has one."""
    check(target.compile(attend, dynamic=True), producer, [70, 3, 12], target.device)
    matrices = [x for x in target.allocations() if x.shape[-2:] == (71, 71)]
    assert bool(matrices) == (producer is learned)
    assert target.fallbacks() == []
