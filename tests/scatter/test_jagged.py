"""Jagged sources and destinations, against a loop over the sequences."""

import pytest
import torch
from torch.nested import nested_tensor_from_jagged

from inductor_nt import ops

from .compare import copy_to, same_bits

TOTAL, WIDTH = 14, 30
STARTS = torch.tensor([3, 30, 0, 25])
# Offsets and lengths.
LAYOUTS = {
    "packed": (torch.tensor([0, 4, 4, 9, 14]), None),
    "holes": (torch.tensor([2, 6, 7, 9, 13], dtype=torch.int32), torch.tensor([3, 0, 2, 1])),
    "no rows": (torch.tensor([2, 6, 7, 9, 13], dtype=torch.int32), torch.tensor([0, 0, 0, 0])),
}


def windows(offsets, lengths, starts):
    sizes = offsets.diff() if lengths is None else lengths
    for b, (first, size, start) in enumerate(zip(offsets.tolist(), sizes.tolist(), starts.tolist())):
        yield slice(first, first + size), (b, slice(start, start + size))


def loop_to(padded, values, offsets, starts, lengths):
    for rows, window in windows(offsets, lengths, starts):
        padded[window] = values[rows]
    return padded


def loop_from(values, padded, offsets, starts, lengths):
    for rows, window in windows(offsets, lengths, starts):
        values[rows] = padded[window]
    return values


def round_trip(copy_to_, copy_from_):
    def run(cache, values, back, offsets, lengths, starts):
        for layer in range(2):
            copy_to_(cache[layer].transpose(1, 2), values * (layer + 1), offsets, starts, lengths=lengths)
        copy_from_(back, cache[1].transpose(1, 2), offsets, starts, lengths=lengths)
        starts += 1

    return run


def check_round_trip(function, device, dtype):
    for offsets, lengths in LAYOUTS.values():
        cache, values = torch.randn(2, 4, 3, WIDTH, 20).to(dtype), torch.randn(TOTAL, 3, 20)
        expected = (cache, values, torch.randn(TOTAL, 3, 20).half(), offsets, lengths, STARTS.clone())
        actual = copy_to(device, expected)
        function(*actual)
        round_trip(loop_to, loop_from)(*expected)
        assert all(same_bits(a, b) for a, b in zip(actual, expected) if a is not None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool])
def test_eager(device, dtype):
    if device.type == "mps" and dtype == torch.float8_e4m3fn:
        pytest.skip("Metal has no float8")
    check_round_trip(round_trip(ops.copy_to_padded_, ops.copy_from_padded_), device, dtype)


@pytest.mark.quick("cuda", "mps")
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.full)])
def test_compiled_in_place(target, dynamic):
    dtype = torch.bfloat16 if dynamic or target.name == "mps" else torch.float8_e4m3fn
    compiled = target.compile(round_trip(ops.copy_to_padded_, ops.copy_from_padded_), dynamic=dynamic)
    check_round_trip(compiled, target.device, dtype)
    assert target.fallbacks() == []
    assert max(allocation.numel for allocation in target.allocations()) <= TOTAL


@pytest.mark.quick("mps")
def test_gradients(target):
    def run(copy_to_, copy_from_, padded, values, other, offsets, lengths, starts):
        written = copy_to_(padded.clone(), values, offsets, starts, lengths=lengths)
        return written, copy_from_(other.clone(), written * 2, offsets, starts, lengths=lengths)

    def results(function, *arguments):
        outputs = function(*arguments)
        seeds = [torch.arange(y.numel(), device=y.device).view(y.shape) % 7 for y in outputs]
        return *outputs, *torch.autograd.grad(outputs, arguments[2:5], seeds)

    leaves = [torch.randn(4, WIDTH, 5).bfloat16(), torch.randn(TOTAL, 5), torch.randn(TOTAL, 5)]
    given = (*(leaf.requires_grad_() for leaf in leaves), *LAYOUTS["holes"], STARTS)
    expected = results(run, loop_to, loop_from, *given)
    for function in (run, target.compile(run)):
        actual = results(function, ops.copy_to_padded_, ops.copy_from_padded_, *copy_to(target.device, given))
        assert all(map(same_bits, actual, expected))


@pytest.mark.targets("cpu")
def test_a_sequence_that_does_not_fit_raises_and_writes_nothing(target):
    padded, values, (offsets, _) = torch.zeros(4, WIDTH, 5), torch.ones(TOTAL, 5), LAYOUTS["packed"]
    for function in (ops.copy_to_padded_, target.compile(ops.copy_to_padded_, options={"cpp.threads": 2})):
        for starts in ([0, 0, 0, 26], [-1, 0, 0, 0], [0, 0, 2**63 - 1, 0]):
            with pytest.raises(IndexError, match="does not fit"):
                function(padded, values, offsets, torch.tensor(starts))
        with pytest.raises(RuntimeError, match="offsets"):
            function(padded, values, offsets.flip(0), torch.zeros(4, dtype=torch.int64))
        assert not padded.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"starts": STARTS.float()}, TypeError, "starts of dtype int32 or int64, but got torch.float32"),
        ({"starts": STARTS[:3]}, ValueError, "4 sequences, but starts has batch size 3"),
        ({"starts": STARTS[0]}, ValueError, "1-D starts"),
        ({"padded": torch.zeros(1, WIDTH, 5)}, ValueError, "4 sequences, but padded has batch size 1"),
        (
            {"padded": torch.zeros(4, WIDTH, 6)},
            ValueError,
            r"shape \(5,\), but those of padded have shape \(6,\)",
        ),
        ({"padded": torch.zeros(4, 0, 5)}, ValueError, "width of 0"),
    ],
)
def test_bad_arguments(change, error, message):
    given = {"padded": torch.zeros(4, WIDTH, 5), "values": torch.ones(TOTAL, 5), "starts": STARTS, **change}
    for function in (ops.copy_to_padded_, ops.copy_from_padded_):
        with pytest.raises(error, match=message):
            function(offsets=LAYOUTS["packed"][0], **given)


@pytest.mark.quick("cuda")
def test_njt_destinations(target):
    def run(same, sliced, holes, source):
        same.copy_(source)
        sliced.values()[2:9, ::2] = source.values()[:7, :3]
        holes.copy_(source)

    offsets = LAYOUTS["packed"][0]
    for function in (run, target.compile(run)):
        values = torch.randn(TOTAL, 6)
        expected = [torch.randn(rows, 6).bfloat16() for rows in (TOTAL, TOTAL, 4 * WIDTH)]
        buffers, shared = copy_to(target.device, expected), offsets.to(target.device)
        apart = torch.tensor([3, 40, 60, 100, 120], device=target.device)
        function(
            nested_tensor_from_jagged(buffers[0], shared),
            nested_tensor_from_jagged(buffers[1], shared),
            nested_tensor_from_jagged(buffers[2], apart, shared.diff()),
            nested_tensor_from_jagged(values.to(target.device), shared),
        )
        expected[0].copy_(values)
        expected[1][2:9, ::2] = values[:7, :3]
        loop_to(expected[2].view(4, WIDTH, 6), values, offsets, torch.tensor([3, 10, 0, 10]), None)
        assert all(map(same_bits, buffers, expected))
    assert max(allocation.numel for allocation in target.allocations()) <= TOTAL


def test_njt_copy_with_other_lengths_raises():
    destination = nested_tensor_from_jagged(torch.zeros(5, 2), torch.tensor([0, 2, 5]))
    with pytest.raises(IndexError, match="two lengths differ"):
        destination.copy_(nested_tensor_from_jagged(torch.ones(5, 2), torch.tensor([0, 3, 5])))
    assert not destination.values().any()
