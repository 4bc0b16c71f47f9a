"""Every row of the op table against the per-sequence loop, values and gradients."""

import functools
import itertools
import operator
import re
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from .batches import Form, assert_matches, sequences_of
from .op_check import applies, check_rows
from .op_table import FAMILIES, ROWS, Row

FORMS = {
    "plain": Form(),
    "hinted": Form(max_seqlen=7, index_dtype=torch.int32),
    "hint_too_small": Form(max_seqlen=2),
    "holes": Form(holes=True, margins=True),
    "margins": Form(margins=True, index_dtype=torch.int32),
    "1d": Form(trailing=()),
    "3d": Form(trailing=(2, 3), holes=True),
    "transposed": Form(trailing=(2, 3), ragged_dim=2, margins=True),
    "ragged_last": Form(ragged_dim=2, holes=True),
    "all_empty": Form(sizes=(0, 0, 0)),
    "one_sequence": Form(sizes=(4,)),
    "long": Form(sizes=(2, 600, 0, 257)),
}


def ties(values):
    values.round_()


def not_finite(values):
    values[0, 0], values[4, 1], values[5, 2], values[:3, 3], values[6:8, 4] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        -torch.inf,
        torch.inf,
    )


def rows_of(family):
    return [row for row in ROWS if row.family == family]


def name(row):
    return f"{ROWS.index(row)}-{row.family}-{row.op}"


@pytest.mark.parametrize("row", ROWS, ids=name)
def test_eager(row, device):
    dtype = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
    forms = [form for form in FORMS.values() if applies(row, form, dtype)]
    assert forms
    for form in forms:
        try:
            check_rows([row], form, dtype, device)
        except Exception as error:
            raise AssertionError(f"for {form}") from error


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16], ids=str
)
def test_eager_dtypes(dtype, device):
    assert check_rows(ROWS, FORMS["holes"], dtype, device)


@pytest.mark.parametrize("edit", [ties, not_finite])
def test_eager_hard_values(edit, device):
    rows = rows_of("Reductions") + rows_of("Scans and order") + rows_of("Normalisations")[:2]
    # Where a variance or a norm is NaN, dense gradients are an accident of the formula: inf, NaN or 0.
    values_only = [
        row for row in rows if edit is not_finite and row.op in ("var", "std", "norm", "linalg.vector_norm")
    ]
    assert check_rows(
        [row for row in rows if row not in values_only], Form(), torch.float32, device, edit=edit
    )
    with torch.no_grad():
        check_rows(values_only, Form(), torch.float32, device, edit=edit)


@pytest.mark.parametrize(
    "fn",
    [
        lambda t: t.x / t.q,
        lambda t: t.q / t.x.softmax(1),
        lambda t: t.x.softmax(1) ** (t.q - 9),
        lambda t: t.x % t.q,
        lambda t: torch.xlogy(t.x + 1, t.q.abs()),
        lambda t: torch.addcdiv(t.x, t.y, t.q),
        lambda t: (t.x * 2).div_(t.q),
    ],
)
def test_a_broadcast_puts_no_nan_into_unused_rows(fn, device):
    """From there it would reach the weights of a linear layer."""
    row = Row("chain", "linear", lambda t: fn(t).tanh() @ torch.outer(t.gain, t.gain.cos()))
    assert check_rows([row], Form(margins=True), torch.float32, device)


@pytest.mark.parametrize("holes", [pytest.param(False, marks=pytest.mark.full), True])
def test_integers_are_not_divided_by_the_zeros_in_unused_rows(holes, device):
    def divisions(t):
        q, ramp = t.q.abs() + 1, (t.y.abs() + 1).cumsum(1)
        in_place = [op(t.x * 5, by) for op in (operator.ifloordiv, operator.imod) for by in (q, ramp)]
        truncated = torch.div(t.x, q, rounding_mode="trunc"), (t.x * 5).fmod_(other=ramp)
        return t.x // q, t.x % q, q // ramp, t.x % ramp, 7 // ramp, 7 % ramp, truncated, in_place

    rows, form = [Row("chain", "divisions", divisions, integers=True)], Form(holes=holes, margins=True)
    for wrap in (lambda fn: fn, functools.partial(torch.compile, fullgraph=True)):
        assert check_rows(rows, form, torch.int64, device, wrap)


@pytest.mark.parametrize("size", [0, 4])
def test_the_matrix_of_a_lone_sequence_ignores_unused_rows(size, device):
    rows = [row for row in ROWS if row.op == "x @ (B, D, E)"]
    assert check_rows(rows, Form(sizes=(size,), margins=True), torch.float32, device)


def test_activation_checkpointing(device):
    def wrap(fn):
        return functools.partial(checkpoint, fn, use_reentrant=False)

    assert check_rows(ROWS, FORMS["holes"], torch.float32, device, wrap)


@pytest.mark.full
@pytest.mark.parametrize("form", ["transposed", "1d", "all_empty"])
def test_traces_as_one_graph(form):
    """With `dynamic`, the number of the ragged dim is symbolic too."""
    torch._dynamo.reset()
    wrap = functools.partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=form == "1d")
    assert check_rows(
        [row for row in ROWS if row.rank is None or row.syncs], FORMS[form], torch.float64, "cpu", wrap
    )


# Inductor's own fallbacks for dense ops that these rows use beside our primitives.
DENSE_OPS = {
    "aten.sort.stable",
    "aten.topk.default",
    "aten.mm",
    "aten.addmm",
    "aten.scatter_reduce_.two",
    "aten.cumprod.default",
    "aten.cumsum.default",
    "aten.searchsorted.Tensor",
}
# Inductor has no kernels for these on dense tensors, nor for any op on complex values. Each gets its own graph.
LEFT_TO_ATEN = {
    "cdist": {"_cdist_forward", "_cdist_backward", "bmm"},
    "fft.rfft": {"_fft_r2c", "_fft_c2c", "view_as_real", "view_as_complex"}
    | {"copy", "full", "slice", "slice_scatter", "squeeze", "unsqueeze"},
}
# On the CPU this check runs on its own, so that its error names the sequence.
CHECKS = {"cpu": {"inductor_nt.require.default"}}


def graphs():
    """The rows that share a compilation.

    They are the same compositions of primitives on every back end, so `make test` gives each family to one. It
    takes each op's first row, and of the ops that only run a dense op on the values, every fourth.
    """
    for family, target in zip(FAMILIES, itertools.cycle(["mps", "cuda", "cpu"])):
        firsts = list({row.op: row for row in reversed(rows_of(family))}.values())[::-1]
        quick = firsts[::4] if family in ("Other dims", "Losses", "Tables and distances") else firsts
        yield pytest.param(quick, id=family, marks=pytest.mark.quick(target))
        if rest := [row for row in rows_of(family) if row not in quick and row.op not in LEFT_TO_ATEN]:
            yield pytest.param(rest, id=f"{family}, the rest", marks=pytest.mark.full)
    for op in LEFT_TO_ATEN:
        yield pytest.param([row for row in ROWS if row.op == op], id=op, marks=pytest.mark.full)


@pytest.mark.parametrize("rows", list(graphs()))
def test_compiled(rows, target):
    form = Form(sizes=(3, 0, 23, 1, 5, 2, 2), holes=True, margins=True)
    assert check_rows(rows, form, torch.float32, target.device, target.compile)
    others = set(target.fallbacks()) - DENSE_OPS - CHECKS.get(target.name, set())
    if any(row.op == "einsum" for row in rows):  # The dense op on the values is made of these.
        others -= {"aten.bmm"}
    assert {name.split(".")[1] for name in others} <= LEFT_TO_ATEN.get(rows[0].op, set())
    assert not target.host_syncs() or any(row.syncs for row in rows)
    # Padding would take a dim of B beside one of S or N.
    padded = {(len(form.sizes), width) for width in (max(form.sizes), form.total)}
    assert not [buffer for buffer in target.allocations() if buffer.shape[:2] in padded]


def test_docs_list_the_table():
    text = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    listed = {
        family: set(re.findall(r"`([^`]+)`", ops))
        for family, ops in re.findall(
            r"^\| ([\w ]+) \| (`.*?) \|", text.split("## Coverage")[1].split("\n## ")[0], re.M
        )
    }
    assert listed == {family: {row.op for row in rows_of(family)} for family in FAMILIES}


@pytest.mark.parametrize(
    "op", [torch.clamp_max, torch.ldexp, torch.special.xlog1py, torch.rsub, torch.floor_divide]
)
def test_any_binary_op_broadcasts_in_the_dims_before_the_ragged_one(op):
    form = Form(ragged_dim=2)
    values, dense = form.values(), torch.rand(len(form.sizes), 1, 1)
    x = form.njt(values, *form.layout())
    for flip in (1, -1):
        got = sequences_of(op(*(x, dense)[::flip]))
        for result, rows, one in zip(got, form.split(values), dense, strict=True):
            assert_matches(result, op(*(rows.T, one)[::flip]))
    assert_matches(op(x, x + 1).values(), op(values.T, values.T + 1))
