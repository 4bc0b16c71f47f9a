"""Moves of whole sequences with nothing to fuse, which have C++ kernels of their own."""

import pytest
import torch
from harness.marks import full_but
from jagged.batches import Form, random

from inductor_nt import _primitives, ops

from .plain import FORMS, HOLES, Case, assert_generated, check, one_graph

pytestmark = pytest.mark.targets("cpu")
# One sequence has several tiles, and there is enough work for several threads.
TALL = Form(sizes=(2, 9000, 0, 257, 40), trailing=(35,), holes=True, margins=True)
PICKS = [1, 4, 1, 2, 1, 0]


def chosen(edit=lambda rows: rows):
    def ours(v, o, n):
        values, offsets = ops.index_select(v, o, torch.tensor(PICKS) % (len(o) - 1), lengths=n)
        return edit(values), offsets

    return Case(ours, lambda all: [edit(all[b % len(all)]) for b in PICKS], batch=True)


def packed(v, o, n):
    sizes = o.diff() if n is None else n
    target = ops.offsets_from_lengths(sizes)
    return _primitives.repack(v, o, target, sizes, len(v), False), target


CASES = {"index_select": chosen(), "repack": Case(packed, lambda s: s)}


def calls(target, text):
    return sum(source.count(text) for source in target.sources)


@pytest.mark.parametrize("form", full_but([*FORMS, "tall"], "tall"))
def test_forms(form, target):
    assert check(CASES, FORMS.get(form, TALL), torch.float32, "cpu", target.compile)
    assert_generated(target)
    if form == "tall":
        assert calls(target, "copy_as(from +") and calls(target, "heads[")
        assert not calls(target, "Ids(span.sequence)"), "no row looks up its sequence"


@pytest.mark.parametrize(
    "dtype", full_but([torch.bool, torch.int64, torch.bfloat16], torch.bfloat16), ids=str
)
def test_dtypes_with_symbolic_sizes(dtype, target):
    compiled = one_graph(target)
    for form in (HOLES, HOLES._replace(sizes=(0, 300, 2, 2, 9, 0, 1), trailing=(19,))):
        assert check(CASES, form, dtype, "cpu", compiled)


def test_the_sum_of_copies_takes_its_producer(target):
    assert check({"sin": chosen(torch.sin)}, TALL, torch.float64, "cpu", target.compile)
    assert calls(target, "heads[") and not calls(target, "copy_as(from +")


@pytest.mark.parametrize("form", full_but(["holes", "1d", "margins", "tall"], "tall"))
def test_broadcast(form, target):
    form = FORMS.get(form, TALL)
    dense = random((len(form.sizes), *form.trailing), torch.float16)
    got = target.compile(lambda *given: _primitives.broadcast(*given, form.total))(dense, *form.layout())
    assert torch.equal(got, form.join(dense, dense))
    assert calls(target, "copy_as(from +")


def test_bad_layouts_raise(target):
    values, offsets, index = torch.arange(6.0), torch.tensor([0, 3, 4, 6]), torch.tensor([0, 2])
    select = target.compile(lambda *given: ops.index_select(*given, total=5)[0])
    assert select(values, offsets, index).tolist() == [0, 1, 2, 4, 5]
    assert select(values, offsets, index * 0 + 1).tolist() == [3, 3, 0, 0, 0]
    with pytest.raises(RuntimeError, match="pass the end"):
        select(values, offsets, index * 0)
    with pytest.raises(RuntimeError, match="pass the end"):
        select(values, offsets + 1, index)
    with pytest.raises(IndexError, match="out of range"):
        select(values, offsets, index + 1)
