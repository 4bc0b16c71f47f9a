"""The gradient of sequences that are chosen many times. On a GPU, more than 32 copies have partial sums."""

from random import Random

import pytest
import torch
from harness.marks import full_but
from jagged.batches import Form, random
from jagged.test_eager_kernels import gpu, launched  # noqa: F401

from inductor_nt import ops

from .plain import Case, assert_generated, check, one_graph

SIZES = (3, 0, 11, 1, 5, 2, 40)
FORMS = {
    "holes": Form(SIZES, (5,), holes=True, margins=True, index_dtype=torch.int32),
    "1d": Form(SIZES, ()),
    "wide": Form(SIZES, (2, 70), margins=True),
    "all_empty": Form((0,) * 7, (4,), margins=True),
    "one": Form((6,), (4,)),
}
COUNTS = (32, 70, 33, 101, 0, 64, 1)


class Always(Case):
    """The picks wrap around, so a batch of any size will do."""

    def applies(self, form, dtype):
        return True


def chosen(counts, device, before=lambda rows: rows, after=lambda rows: rows, total=None):
    picks = [b for b, count in enumerate(counts) for _ in range(count)]
    Random(0).shuffle(picks)
    index = torch.tensor(picks, device=device, dtype=torch.int64)

    def ours(v, o, n):
        values, offsets = ops.index_select(before(v), o, index % (len(o) - 1), lengths=n, total=total)
        return after(values), offsets

    def loop(sequences):
        return [after(before(sequences[b % len(sequences)])) for b in picks]

    return {"index_select": Always(ours, loop, batch=True)}


@pytest.mark.parametrize("form", full_but(FORMS, "holes", "one"))
def test_eager_kernels(form, gpu):  # noqa: F811
    assert check(chosen(COUNTS, gpu), FORMS[form], torch.float32, gpu)


@pytest.mark.parametrize("counts", [(0,) * 7, (0, 0, 1, 0, 0, 0, 0), (1100, 0, 0, 2000, 0, 0, 0)], ids=sum)
def test_none_one_and_taller_tiles(counts, gpu):  # noqa: F811
    values = random((sum(SIZES), 3), torch.float64).to(gpu).requires_grad_()
    index = torch.arange(7).repeat_interleave(torch.tensor(counts)).flip(0).to(gpu)
    rows, _ = ops.index_select(values, Form(SIZES).layout(gpu)[0], index, total=5400)
    (rows * 2).sum().backward()
    wanted = 2.0 * torch.tensor(counts).repeat_interleave(torch.tensor(SIZES))
    assert torch.equal(values.grad.cpu(), wanted.double()[:, None].expand(-1, 3))


@pytest.mark.parametrize("batch", [2**15 - 1, 2**15, 2**15 + 1])
def test_sequence_numbers_around_16_bits(batch, device):
    values, index = torch.ones(batch, device=device, requires_grad=True), torch.tensor([-1, 0, -1, -2])
    ops.index_select(values, torch.arange(batch + 1, device=device), index.to(device))[0].sum().backward()
    assert torch.equal(values.grad.cpu(), torch.bincount(index % batch).float())


def test_half_precision_is_rounded_once(gpu):  # noqa: F811
    values = torch.ones(3, 2, dtype=torch.bfloat16, device=gpu, requires_grad=True)
    index, offsets = torch.zeros(400, dtype=torch.int64, device=gpu), torch.tensor([0, 2, 3], device=gpu)
    ops.index_select(values, offsets, index)[0].sum().backward()
    assert values.grad[:, 0].tolist() == [400, 400, 0]


@pytest.mark.parametrize("form", full_but(FORMS, "holes"))
def test_compiled_with_a_producer_and_a_consumer(form, target):
    cases = chosen(COUNTS, target.device, lambda rows: rows * 3, torch.sin)
    assert check(cases, FORMS[form], torch.float32, target.device, target.compile)
    assert_generated(target)
    if target.name in ("cuda", "xpu") and form == "holes":
        assert "tl.max(count + many)" in target.sources[-1]


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_compiled_with_symbolic_sizes(dtype, target):
    cases, compiled = chosen((3, 40, 0, 35), target.device, total=900), one_graph(target)
    for form in (FORMS["holes"], FORMS["holes"]._replace(sizes=(9, 2, 0, 7, 4), trailing=(19,))):
        assert check(cases, form, dtype, target.device, compiled)
