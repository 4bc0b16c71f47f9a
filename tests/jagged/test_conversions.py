"""Jagged to padded and back: ATen's two ops, to_padded_tensor and from_padded."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from harness import full_but
from torch._dynamo.testing import CompileCounterWithBackend

import inductor_nt
from inductor_nt import ops

from .batches import Form, assert_matches, exact, random, sequences_of

to_dense = torch.ops.aten._jagged_to_padded_dense_forward
to_jagged = torch.ops.aten._padded_dense_to_jagged_forward

PADDINGS = {
    torch.bool: True,
    torch.uint8: 255,
    torch.int8: -128,
    torch.int16: -1,
    torch.int32: 2**24 + 1,
    torch.int64: 2**53 + 1,
    torch.float16: 0.1,
    torch.bfloat16: -torch.inf,
    torch.float32: -0.0,
    torch.float64: 0.1,
    torch.float8_e4m3fn: 1.5,
    torch.float8_e5m2: -2.0,
}
EAGER_ONLY = {torch.complex64: 1 + 2j, torch.uint16: 65535, torch.uint64: 2**53 + 1}


def padded_by_loop(form, values, width, padding):
    padded = torch.tensor(padding, dtype=values.dtype).repeat(len(form.sizes), width, *values.shape[1:])
    for b, rows in enumerate(form.split(values.cpu())):
        padded[b, : len(rows)] = rows[:width]
    return padded


def jagged_by_loop(form, padded):
    values = torch.zeros(form.total, *padded.shape[2:], dtype=padded.dtype)
    for rows, source in zip(form.split(values), padded.cpu()):
        rows[: len(source)] = source[: len(rows)]
    return values


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert torch.equal(got.cpu().contiguous().view(torch.uint8), want.contiguous().view(torch.uint8)), (
        got.dtype
    )


def check_round_trip(form, paddings, device, wrap, width=5):
    layout = form.layout(device)
    jagged = [form.values(dtype, device) for dtype in paddings]
    dense = [random((len(form.sizes), width, *form.trailing), dtype, device) for dtype in paddings]

    def convert(jagged, dense, offsets, lengths):
        pairs = zip(jagged, paddings.values())
        padded = [ops.to_padded(values, offsets, width, fill, lengths=lengths) for values, fill in pairs]
        return padded, [ops.from_padded(p, offsets, jagged[0].shape[0], lengths=lengths) for p in dense]

    padded, packed = wrap(convert)(jagged, dense, *layout)
    for got, values, fill in zip(padded, jagged, paddings.values(), strict=True):
        assert_same_bits(got, padded_by_loop(form, values, width, fill))
    for got, source in zip(packed, dense, strict=True):
        assert_same_bits(got, jagged_by_loop(form, source))


def test_every_dtype_eager(device):
    paddings = {
        dtype: fill
        for dtype, fill in (PADDINGS | EAGER_ONLY).items()
        if inductor_nt._layout.dtypes.has_dtype(device, dtype)
    }
    check_round_trip(Form(holes=True, margins=True), paddings, device, lambda fn: fn)


def test_every_dtype_compiled(target):
    paddings = {dtype: fill for dtype, fill in PADDINGS.items() if target.has_dtype(dtype)}
    check_round_trip(Form(trailing=(18,), index_dtype=torch.int32), paddings, target.device, target.compile)
    assert target.fallbacks() == []


@pytest.mark.full
@pytest.mark.targets("cpu")
def test_every_dtype_compiled_with_a_consumer(target):
    """Alone, a conversion on the CPU is a kernel of another kind."""

    def wrap(convert):
        def flipped(*args):
            return [[result.flip(0) for result in results] for results in convert(*args)]

        def restored(*args):
            results = target.compile(flipped)(*args)
            return [
                [inductor_nt._layout.rows.as_bits(r).flip(0).view(r.dtype) for r in part] for part in results
            ]

        return restored

    check_round_trip(Form(trailing=(18,), holes=True, margins=True), PADDINGS, target.device, wrap)
    assert target.fallbacks() == []


@torch._functorch.config.patch(enable_autograd_cache=False)  # A cached graph is not lowered, so cannot warn.
@torch._inductor.config.patch(fx_graph_cache=False)
def test_complex_values_take_the_eager_kernel():
    from torch._inductor import lowering

    lowering._warn_complex_not_supported.cache_clear()
    with pytest.warns(UserWarning, match="complex"):
        check_round_trip(Form(), {torch.complex64: 1.5}, "cpu", torch.compile)


SHAPES = {
    "no trailing dim": Form(trailing=(), holes=True),
    "three trailing dims": Form(trailing=(2, 1, 3), margins=True),
    "no sequences": Form(sizes=()),
    "no rows": Form(sizes=(0, 0)),
    "rows but no sequences": Form(sizes=(), margins=True),
    "empty rows": Form(trailing=(0,)),
}


@pytest.mark.quick("mps")
def test_odd_shapes(target):
    for form in SHAPES.values():
        torch._dynamo.reset()
        check_round_trip(form, {torch.float32: 7.0}, target.device, target.compile)
    assert target.fallbacks() == []


@pytest.mark.parametrize("form", SHAPES.values(), ids=list(SHAPES))
@pytest.mark.parametrize("width", [0, 1, 9])
def test_odd_shapes_eager(form, width, device):
    check_round_trip(form, {torch.float32: 7.0}, device, lambda fn: fn, width)


@pytest.mark.quick("cpu", "cuda")
def test_strided_inputs(target):
    form = Form(trailing=(4,))
    values = random((8, form.total), torch.float32, target.device).t()[:, ::2]
    padded = random((4, 9, 5), torch.float32, target.device).permute(2, 1, 0)[:, 1:]
    offsets = form.layout(target.device)[0].repeat_interleave(2)[::2]

    def convert(values, padded, offsets):
        return to_dense(values, [offsets], [8], 1.0), to_jagged(padded, [offsets], form.total)

    for fn in (convert, target.compile(convert)):
        dense, jagged = fn(values, padded, offsets)
        assert_same_bits(dense, padded_by_loop(form, values, 8, 1.0))
        assert_same_bits(jagged, jagged_by_loop(form, padded))


@pytest.mark.quick("cpu", "cuda")
def test_padding_is_rounded_before_a_fused_consumer_sees_it(target):
    offsets = torch.tensor([0, 0, 1], device=target.device)
    values = torch.ones(1, 2, dtype=torch.bfloat16, device=target.device)
    got = target.compile(lambda v: ops.to_padded(v, offsets, 1, 0.1).float())(values)
    assert got[0, 0, 0].item() == torch.tensor(0.1, dtype=torch.bfloat16).item()


@pytest.mark.parametrize(
    "dtype, padding, expected",
    [
        (torch.int32, torch.inf, 2**31 - 1),
        (torch.int64, -torch.inf, -(2**63)),
        (torch.uint8, -1, 255),
        (torch.int8, 1.7, 1),
    ],
)
def test_integer_padding_follows_aten(dtype, padding, expected):
    assert to_dense(torch.zeros(0, 1, dtype=dtype), [torch.tensor([0, 0])], [1], padding).item() == expected


def nested_lists(depth):
    """Offsets for `depth` jagged dims, and the index in the padded tensor of each row of the values."""
    offsets, places = [], [(b,) for b in range(2)]
    for _ in range(depth):
        sizes = [(2, 3, 0, 1)[i % 4] for i in range(len(places))]
        offsets.append(torch.tensor(list(itertools.accumulate(sizes, initial=0))))
        places = [(*place, i) for place, size in zip(places, sizes) for i in range(size)]
    return offsets, places


@pytest.mark.quick("mps")
@pytest.mark.parametrize("depth", full_but([2, 5], 2))
def test_several_jagged_dims(depth, target):
    offsets, places = nested_lists(depth)
    offsets, widths = [level.to(target.device) for level in offsets], [2, *[3] * (depth - 1)]

    def convert(values, offsets):
        dense = to_dense(values, offsets, widths, -1.0)
        return dense, to_jagged(dense * 2, offsets, values.shape[0])

    for fn in (convert, target.compile(convert)):
        values = torch.randn(len(places), 3, device=target.device, requires_grad=True)
        reference = exact(values)
        want = torch.full((2, *widths, 3), -1.0, dtype=torch.float64)
        for place, row in zip(places, reference):
            if place[1] < 2:
                want[place] = row
        want_back = 2 * reference * torch.tensor([place[1] < 2 for place in places])[:, None]
        dense, back = fn(values, offsets)
        assert_matches(dense, want)
        assert_matches(back, want_back)
        (dense.square().sum() + back.sum()).backward()
        (want.square().sum() + want_back.sum()).backward()
        assert_matches(values.grad, reference.grad)
    assert target.fallbacks() == []


@pytest.mark.quick("cuda")
def test_sizes_that_were_not_given_are_read_from_the_offsets(target):
    form = Form()

    def convert(values, offsets):
        padded = form.njt(values, offsets, None).to_padded_tensor(0.0)
        return padded, to_jagged(padded.sin(), [offsets])

    for fn in (convert, target.compile(convert)):
        values = form.values(device=target.device).requires_grad_()
        padded, back = fn(values, form.layout(target.device)[0])
        assert_same_bits(padded.detach(), padded_by_loop(form, values.detach(), 7, 0.0))
        assert_matches(back, values.cpu().sin())
        back.sum().backward()
        assert_matches(values.grad, values.cpu().cos())


@pytest.mark.quick("mps")
def test_aten_conversions_compile_under_inference_mode(target):
    form = Form(trailing=(2, 2))
    with torch.inference_mode():
        values, offsets = form.values(torch.int64, target.device), form.layout(target.device)[0]
        got = target.compile(lambda v, o: to_jagged(to_dense(v, [o], [7], 0.0), [o], form.total))(
            values, offsets
        )
    assert_same_bits(got, values.cpu())
    assert target.fallbacks() == []


@pytest.mark.parametrize("output_size", [(5, 7, 6), (5, 3, 6), (7, 9, 8), (2, 8, 4)], ids=str)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_output_size(output_size, backend):
    form = Form(holes=True)
    values = form.values().requires_grad_()

    def pad(x):
        return x.to_padded_tensor(3.0, output_size)

    got = (torch.compile(pad, backend=backend, fullgraph=True) if backend else pad)(
        form.njt(values, *form.layout())
    )
    reference = exact(values)
    want = torch.full(output_size, 3.0, dtype=torch.float64)
    for b, rows in enumerate(form.split(reference)[: output_size[0]]):
        part = rows[: output_size[1], : output_size[2]]
        want[b, : part.shape[0], : part.shape[1]] = part
    assert_matches(got, want)
    got.square().sum().backward()
    want.square().sum().backward()
    assert_matches(values.grad, reference.grad)


def test_padding_a_transposed_njt_keeps_its_dims_in_place():
    form = Form(trailing=(2, 3), ragged_dim=2, max_seqlen=7)
    values = form.values()
    assert_same_bits(
        form.njt(values, *form.layout()).to_padded_tensor(1.0),
        padded_by_loop(form, values, 7, 1.0).movedim(1, 2),
    )


def test_producers_and_consumers_fuse_into_one_kernel(target):
    form = Form()
    values, (offsets, _) = form.values(device=target.device), form.layout(target.device)
    got = target.compile(lambda v, o: to_dense(v.sin(), [o], [8], 1.0).to(torch.float16) * 2)(values, offsets)
    assert_matches(got, padded_by_loop(form, values.sin(), 8, 1.0) * 2)
    moving_data = [
        kernel for kernel in target.kernels() if "out_ptr" in kernel
    ]  # The CPU checks offsets apart.
    assert len(moving_data) == 1
    assert len(target.kernels()) == 1 + (target.name == "cpu")
    assert [buffer.shape for buffer in target.allocations()] == [(5, 8, 6)]


def test_a_new_batch_does_not_recompile():
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor")

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def round_trip(x):
        return to_jagged(x.to_padded_tensor(0.0) * 2, [x.offsets()], x.values().shape[0])

    for sizes in [(3, 0, 9), (4, 4, 1, 12, 2), (2,) * 30 + (40,)]:
        form = Form(sizes=sizes, max_seqlen=max(sizes))
        values = form.values()
        assert_same_bits(round_trip(form.njt(values, *form.layout())), values * 2)
    assert counter.frame_count == 1


@pytest.mark.parametrize("by", ["lengths", "mask", "scattered mask", "narrow"])
@pytest.mark.parametrize("compiled", [False, True])
def test_packing_a_padded_batch(by, compiled):
    lengths = torch.tensor([3, 0, 7, 1])
    mask = torch.rand(4, 7) < 0.5 if by == "scattered mask" else torch.arange(7) < lengths[:, None]

    def pack(padded, lengths, mask):
        if by == "narrow":
            return torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged).contiguous()
        return (
            inductor_nt.from_padded(padded, lengths)
            if by == "lengths"
            else inductor_nt.from_padded(padded, mask=mask)
        )

    torch._dynamo.reset()
    padded = torch.randn(4, 7, 2, requires_grad=True)
    got = (torch.compile(pack, fullgraph=True) if compiled else pack)(padded, lengths, mask.int())
    assert got.lengths() is None
    assert_same_bits(got.values().detach(), padded.detach()[mask])
    assert got.offsets().tolist() == F.pad(mask.sum(1).cumsum(0), (1, 0)).tolist()
    got.values().sum().backward()
    assert torch.equal(padded.grad, mask[..., None].expand(4, 7, 2).float())


@pytest.mark.quick("cuda")
def test_from_padded_with_a_total_does_not_sync(target):
    padded, lengths = (
        torch.randn(3, 4, 2, device=target.device),
        torch.tensor([4, 0, 2], device=target.device),
    )
    got = target.compile(lambda p, n: inductor_nt.from_padded(p, n, total=6).to_padded_tensor(0.0))(
        padded, lengths
    )
    assert_matches(got, padded.cpu() * (torch.arange(4) < lengths.cpu()[:, None])[..., None])
    assert target.host_syncs() == []


def test_narrow_keeps_a_hole_that_stock_overlooks():
    padded = torch.randn(2, 7)
    x = torch.nested.narrow(padded, 1, torch.tensor([0, 2]), torch.tensor([7, 3]), layout=torch.jagged)
    assert [part.tolist() for part in sequences_of(x)] == [padded[0].tolist(), padded[1, 2:5].tolist()]


def test_unbind_with_margins():
    form = Form(margins=True)
    values = form.values()
    parts = form.njt(values, *form.layout()).unbind()
    assert [part.tolist() for part in parts] == [part.tolist() for part in form.split(values)]


@pytest.mark.targets("cuda")
def test_triton_learns_that_symbolic_sizes_are_multiples_of_16(target):
    """Or each element would load the offsets for itself."""
    values, offsets = (
        torch.randn(50, 32, device=target.device),
        torch.tensor([0, 3, 20, 50], device=target.device),
    )
    padded = target.compile(lambda v, o, width: ops.to_padded(v, o, width), dynamic=True)(values, offsets, 31)
    assert torch.equal(padded[1, :17], values[3:20])
    (source,) = target.sources
    arguments = re.search(r"def triton_poi\w+\((.*?)\)", source)[1].split(", ")
    assert f"({arguments.index('xnumel')},): [['tt.divisibility', 16]]" in source


def test_unpadding_a_few_long_sequences(device):
    padded, offsets = torch.randn(3, 9000, 2, 100, device=device), torch.tensor([0, 9000, 9000, 9005])
    got = ops.from_padded(padded, offsets.to(device), 9005)
    assert torch.equal(got, torch.cat([padded[0], padded[2, :5]]))
