"""Each row of `rows.py` against the per-sequence loop, values and gradients."""

import functools
import itertools
import re
from pathlib import Path

import pytest
import torch
from jagged.batches import Form
from jagged.op_check import applies, check_rows
from jagged.test_op_table import FORMS
from torch.utils.checkpoint import checkpoint

from .plain import assert_generated
from .rows import FAMILIES, ROWS


def check(rows, form, *args):
    long = form._replace(sizes=tuple(max(size, 3) for size in form.sizes))
    groups = (
        ([row for row in rows if row.needs_rows == needs], own)
        for needs, own in ((False, form), (True, long))
    )
    return sum(check_rows(group, own, *args) for group, own in groups if group)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{ROWS.index(row)}-{row.op}")
def test_eager(row, device):
    dtype = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
    for name, form in FORMS.items():
        if applies(row, form, dtype) and name not in ("hinted", "long"):
            try:
                check([row], form, dtype, device)
            except Exception as error:
                raise AssertionError(f"for {name}") from error


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32], ids=str)
def test_eager_dtypes(dtype, device):
    assert check(ROWS, FORMS["holes"], dtype, device)


def test_activation_checkpointing(device):
    def wrap(fn):
        return functools.partial(checkpoint, fn, use_reentrant=False)

    assert check(ROWS, FORMS["holes"], torch.float32, device, wrap)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "form",
    ["margins", *(pytest.param(name, marks=pytest.mark.full) for name in ("transposed", "1d", "all_empty"))],
)
def test_traces_as_one_graph(form, family):
    torch._dynamo.reset()
    wrap = functools.partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=form == "1d")
    check([row for row in ROWS if row.family == family], FORMS[form], torch.float64, "cpu", wrap)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_compiled(family, target):
    form = Form(sizes=(3, 0, 23, 1, 5, 2, 2), holes=True, margins=True)
    rows = [row for row in ROWS if row.family == family]
    assert check(rows, form, torch.float32, target.device, target.compile)
    assert_generated(target, {"aten.mm", "aten.addmm", "aten.bmm", "aten.index_put_"})
    assert not target.host_syncs() or any(row.syncs for row in rows)
    padded = set(itertools.product([len(form.sizes)], (max(form.sizes), form.total)))
    assert not [buffer for buffer in target.allocations() if buffer.shape[:2] in padded]


def test_docs_list_the_table():
    text = (Path(__file__).parents[2] / "docs" / "sequence-ops.md").read_text()
    listed = {
        name: set(re.findall(r"`([^`]+)`", ops))
        for name, ops in re.findall(r"^\| ([\w ]+) \| (`.*?) \|", text, re.M)
    }
    for family in FAMILIES:
        assert listed[family] == {row.op for row in ROWS if row.family == family}
