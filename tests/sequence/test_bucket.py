"""Rounding the sizes of a batch changes no result, and lets CUDA graphs replay."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from jagged.batches import Form, sequences_of
from torch import nn
from torch.testing import assert_close

import inductor_nt
from inductor_nt import ops
from inductor_nt._bucket import bucket
from inductor_nt._ops.layouts import bucket_size


def test_sizes_are_few_and_waste_little():
    totals = [*range(5000), *range(5000, 2**21, 997)]
    assert all(total <= bucket_size(total) <= max(total + 512, total * 1.25) for total in totals)
    assert all(bucket_size(bucket_size(total)) == bucket_size(total) for total in totals)
    assert len({bucket_size(total) for total in range(2**16 + 1, 2**17 + 1)}) == 4


@pytest.mark.parametrize(
    "form",
    [
        Form(max_seqlen=7),
        Form(holes=True, margins=True, index_dtype=torch.int32),
        Form(trailing=(2, 3), ragged_dim=2),
        Form(sizes=()),
    ],
    ids=str,
)
def test_the_sequences_stay(form, device):
    values = form.values(device=device).requires_grad_()
    x = form.njt(values, *form.layout(device))
    y, batch = bucket(x, batch_multiple=4), len(form.sizes)
    assert (y.values().shape[form.ragged_dim - 1], y.shape[0]) == (512, -(-batch // 4) * 4)
    assert y._maybe_max_seqlen is None and y._maybe_min_seqlen is None
    assert_close(sequences_of(y)[:batch], sequences_of(x))
    assert not any(rows.numel() for rows in sequences_of(y)[batch:])
    y.sum().backward()
    assert torch.equal(values.grad.cpu().flatten(1)[:, 0], form.inside().float())


def test_bad_input():
    values, offsets = torch.ones(3), torch.tensor([0, 4])
    with pytest.raises(RuntimeError, match="pass the end of the values"):
        ops.bucket(values, offsets)
    with pytest.raises(ValueError, match="batch_multiple of 1 or more"):
        ops.bucket(values, offsets, batch_multiple=0)
    with pytest.raises(TypeError, match=r"layout torch\.jagged"):
        bucket(values)


class Model(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.tokens, self.places = nn.Embedding(100, width), nn.Embedding(256, width)
        self.norm, self.qkv, self.head = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, 4)

    def forward(self, ids, labels):
        x = self.tokens(ids) + self.places(inductor_nt.positions(ids))
        heads = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(-2)
        return F.cross_entropy(self.head((x * x.softmax(1)).sum(1)), labels)


def batches(device, batch):
    while True:
        lengths = torch.empty(batch).log_normal_(3.8, 0.9).clamp(2, 256).long()
        ids, offsets = torch.randint(100, (int(lengths.sum()),)), ops.offsets_from_lengths(lengths)
        x = torch.nested.nested_tensor_from_jagged(
            ids.to(device), offsets.to(device), max_seqlen=int(lengths.max())
        )
        yield x, torch.randint(4, (batch,), device=device)


def assert_step_matches(model, loss, x, labels):
    reference = copy.deepcopy(model)
    reference.zero_grad()
    wanted = reference(x, labels)
    wanted.backward()
    assert_close(loss, wanted, atol=1e-4, rtol=1e-3)
    assert_close(*([p.grad for p in each.parameters()] for each in (model, reference)), atol=1e-4, rtol=1e-3)


def test_a_graph_sees_only_the_rounded_size():
    """Inductor records a CUDA graph for each value of a graph's integer arguments."""
    seen = set()

    def backend(graph, inputs):
        def run(*args):
            seen.update(arg for arg in args if type(arg) is int)
            return graph(*args)

        return run

    torch._dynamo.reset()
    model = Model()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for x, labels in itertools.islice(batches("cpu", 8), 6):
        model.zero_grad()
        loss = compiled(bucket(x), labels)
        loss.backward()
        assert_step_matches(model, loss, x, labels)
    assert seen == {512, 1024}


@pytest.mark.gpu
def test_a_thousand_steps_under_cuda_graphs(monkeypatch):
    from torch._inductor.cudagraph_trees import CUDAGraphNode

    recordings, record = [], CUDAGraphNode._record
    monkeypatch.setattr(CUDAGraphNode, "_record", lambda *args: recordings.append(None) or record(*args))
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    model = Model().cuda()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    optimiser, memory, sizes = torch.optim.SGD(model.parameters(), 0.01), [], set()
    for step, (x, labels) in enumerate(itertools.islice(batches("cuda", 32), 1000)):
        torch.compiler.cudagraph_mark_step_begin()
        rounded = bucket(x)
        sizes.add(rounded.values().shape[0])
        loss = compiled(rounded, labels)
        loss.backward()
        if step % 50 == 7:
            assert_step_matches(model, loss, x, labels)
        optimiser.step()
        optimiser.zero_grad()
        memory.append(torch.cuda.memory_reserved())
    print(
        f"{len(recordings)} recordings of {len(sizes)} sizes; MB {[size >> 20 for size in memory[99::100]]}"
    )
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert 2 <= len(recordings) <= 12  # Forward and backward each count.
    assert memory[-1] <= memory[500] + 2**22  # A size that is rare may be recorded late.
