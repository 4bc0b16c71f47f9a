"""The Triton kernels that eager mode runs on CUDA. With no GPU they run in the interpreter, on CPU tensors."""

import re
from unittest import mock

import pytest
import torch
from harness import DeviceAssertion, full_but, is_present

from inductor_nt import ops
from inductor_nt._kernels import choice, triton_device
from inductor_nt._primitives.reduce import against

from .batches import Form
from .kernel_checks import FOLDS, check_folds, check_products, nan_infinities_and_ties, products, run_folds
from .op_check import check_rows
from .op_table import ROWS
from .test_bad_input import OPS, bad_layouts

triton_jit = pytest.importorskip("harness.triton_jit", reason="needs Triton")


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that have run in the interpreter."""
    monkeypatch.setattr(choice, "_has_kernels", lambda device: True)
    torch.use_deterministic_algorithms(True)  # New tensors hold NaN, so a row that no kernel writes shows.
    yield triton_jit.interpret_launches(monkeypatch)
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def gpu(request):
    if is_present("cuda"):
        return torch.device("cuda")
    request.getfixturevalue("launched")
    return torch.device("cpu")


@pytest.mark.parametrize(
    "form",
    [
        Form((4, 4300, 0, 6, 1), (3,), margins=True),
        pytest.param(
            Form((4, 1100, 0, 6), (2, 35), holes=True, margins=True, index_dtype=torch.int32),
            marks=pytest.mark.full,
        ),
        Form((0, 2, 9) * 4, (16,)),
        Form((5,), (), margins=True),
    ],
    ids=str,
)
def test_folds(form, gpu):
    values = form.values(device=gpu).movedim(0, -1).contiguous().movedim(-1, 0)
    check_folds(FOLDS, form, values / 4, run_folds(FOLDS))


def test_nan_infinities_and_ties(gpu):
    form, values = nan_infinities_and_ties(long=600)
    check_folds(FOLDS, form, values.to(gpu), run_folds(FOLDS))


@pytest.mark.parametrize(
    "dtype",
    full_but(
        [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64], torch.bool, torch.bfloat16
    ),
    ids=str,
)
def test_reductions_and_scans_in_each_kind_of_dtype(dtype, gpu):
    names = ("sum", "prod", "amax", "amin", "any", "cumsum", "softmax")
    rows = [row for row in ROWS if row.op in names]
    assert check_rows(rows, Form((3, 0, 7), holes=True), dtype, gpu)


@pytest.mark.parametrize(
    "dtype, heads, depth, width", [(torch.float32, (2,), 70, 37), (torch.float16, (), 1, 1)], ids=str
)
def test_products(dtype, heads, depth, width, gpu):
    form = Form((3, 0, 600, 5), holes=dtype == torch.float32, margins=True)
    check_products(products, form, dtype, gpu, heads, depth, width)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.int64], ids=str)
@pytest.mark.parametrize("columns", [slice(None), slice(1, 25), slice(2, 8), slice(0, 24, 3), 0], ids=str)
def test_moves_keep_the_bits_at_any_alignment(dtype, columns, gpu):
    form = Form((3, 0, 7, 1), (264,), holes=True, margins=True)
    layout = {"offsets": form.layout(gpu)[0], "lengths": form.layout(gpu)[1]}
    values = form.values(dtype, gpu)[:, columns]
    rows = [part.cpu().double() for part in form.split(values)]

    padded = ops.to_padded(values, width=5, padding=-2, **layout)
    want = torch.full(padded.shape, 1.0 if dtype == torch.bool else -2.0, dtype=torch.float64)
    for into, part in zip(want, rows):
        into[: len(part)] = part[:5]
    assert padded.dtype == dtype and torch.equal(padded.cpu().double(), want)

    source = form.values(dtype, gpu, (4, 264))[2:7].transpose(0, 1)[..., columns]
    source = source.double().nan_to_num().to(dtype)
    got = ops.from_padded(source, total=form.total, **layout).cpu().double()
    zeros = torch.zeros(2, *source.shape[2:])
    parts = [torch.cat([part, zeros])[:size] for part, size in zip(source.cpu().double(), form.sizes)]
    assert torch.equal(got, form.join(parts, got))
    got = ops.broadcast(source[:, 1], total=form.total, **layout).cpu().double()
    assert torch.equal(got, form.join(source[:, 1].cpu().double(), got))


@pytest.mark.parametrize("name", ["var", "amin"])
def test_a_gradient_in_one_kernel_is_the_differentiable_one(name, gpu):
    form = Form((3, 0, 290, 2), (2, 33), holes=True, margins=True)
    x = form.values(device=gpu).round().transpose(1, 2)  # With ties.
    x[form.starts[2] + 7, 0] = torch.nan
    offsets, lengths = form.layout(gpu)
    result = getattr(ops, name)(x.requires_grad_(), offsets, lengths=lengths)
    seed = torch.randn_like(result)
    with mock.patch.object(against, "eager_row_ids", wraps=against.eager_row_ids) as launching:
        (got,) = torch.autograd.grad(result, x, seed, retain_graph=True)
    assert launching.called and not got[~form.inside()].any()
    (want,) = torch.autograd.grad(result, x, seed, create_graph=True)
    torch.testing.assert_close(got, want, equal_nan=True)


def test_one_kernel_reads_all_tiles_of_a_variance_and_checks_the_offsets(launched):
    x = torch.randn(400, 64, dtype=torch.float16)
    got = ops.var(x, torch.tensor([0, 101, 400]))
    torch.testing.assert_close(got, torch.stack([rows.float().var(0) for rows in x.split([101, 299])]).half())
    assert launched == ["inductor_nt_fold_all_tiles", "inductor_nt_merge_tiles"]
    for offsets in ([0, 300, 100], [0, 100, 4000], [-1, 100, 400]):
        with pytest.raises(DeviceAssertion, match="offsets"):
            ops.var(x, torch.tensor(offsets))


@pytest.mark.parametrize("name", [name for name in OPS if name != "flip"])
def test_bad_offsets_trip_a_device_assertion(name, launched):
    for _, offsets, lengths in bad_layouts():
        with pytest.raises(DeviceAssertion, match="offsets"):
            OPS[name](torch.randn(12, 4), offsets, lengths)
    assert launched


@pytest.mark.parametrize("width", [32, 33, 100])
def test_padding_in_blocks_within_and_across_sequences(width, gpu):
    form = Form((70, 0, 120, 32, 1), (64,), holes=True, margins=True)  # A block has 32 rows.
    values, (offsets, lengths) = form.values(device=gpu), form.layout(gpu)
    want = torch.full((5, width, 64), -2.0)
    for into, part in zip(want, form.split(values.cpu())):
        into[: len(part)] = part[:width]
    assert torch.equal(ops.to_padded(values, offsets, width, padding=-2, lengths=lengths).cpu(), want)


def test_padding_whole_blocks_checks_the_offsets(launched):
    with pytest.raises(DeviceAssertion, match="offsets"):
        ops.to_padded(torch.ones(12, 64), torch.tensor([0, 5, 13]), 64)


@pytest.mark.parametrize(
    "dtype, width", [(torch.bfloat16, 128), pytest.param(torch.float32, 1, marks=pytest.mark.full)], ids=str
)
def test_kernels_compile_for_a_gpu(dtype, width, monkeypatch):
    monkeypatch.setattr(choice, "_has_kernels", lambda device: True)
    built = triton_jit.compile_launches(monkeypatch, capability=90)
    values, offsets = torch.ones(200, width, dtype=dtype), torch.tensor([0, 200])
    for op in (ops.amax, ops.softmax, ops.cumsum):
        op(values, offsets)
    ops.from_padded(ops.to_padded(values, offsets, 3), offsets, 200)
    ops.matmul(values, ops.contract(values, values, offsets), offsets)
    templates = "fold_tiles fold_sequences softmax cumsum pad row_ids take contract matmul"
    assert list(built) == [f"inductor_nt_{name}" for name in templates.split()]
    if width == 128:
        wide = re.compile(r"cp\.async|ld\.global\S*\.(v4\.b32|v2\.b64)")
        narrow = {name for name, kernel in built.items() if not wide.search(kernel.asm["ptx"])}
        assert narrow <= {"inductor_nt_row_ids", "inductor_nt_cumsum"}  # A scan has 8 bytes to a thread.


@pytest.mark.gpu
def test_without_a_working_triton_aten_ops_run(monkeypatch):
    monkeypatch.setattr(triton_device, "works_on", lambda device: False)
    monkeypatch.setattr(choice, "eager_launcher", None)
    form = Form(holes=True)
    check_folds(FOLDS, form, form.values(device="cuda"), run_folds(FOLDS))
    form, values = nan_infinities_and_ties(long=600)
    check_folds(FOLDS, form, values.cuda(), run_folds(FOLDS))
