"""A write that torch does not count never leaves a slice and its NJT different in silence."""

from unittest import mock

import numpy as np
import pytest
import torch

from inductor_nt._njt.core import layouts, unseen

from .batches import Form
from .test_write_through import VIEWS, compiled, ones

COPIES = ["tail", "column", "select", "transposed", "view of a column", "column of a slice"]
WRITES = {"numpy": lambda values: values.numpy().fill(2), "data": lambda values: values.data.add_(1)}
DIFFERS = "no longer equals its source"


def batch():
    form = Form((3, 2, 5), (4,), holes=True)
    values = form.values()
    return values, form.njt(values, *form.layout())


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("view", COPIES)
def test_a_hidden_write_to_the_values_is_an_error(view, write):
    values, x = batch()
    part = VIEWS[view](x)
    WRITES[write](values)
    for use in (lambda: part * 1, lambda: part.mul_(2)):
        with pytest.raises(RuntimeError, match=DIFFERS):
            use()
    assert (VIEWS[view](x) * 1).sum() == VIEWS[view](x.clone()).sum()


@pytest.mark.parametrize("view", COPIES)
def test_so_is_one_under_inference_mode(view):
    with torch.inference_mode():
        values, x = batch()
        part = VIEWS[view](x)
        values.add_(1)
        with pytest.raises(RuntimeError, match=DIFFERS):
            part.sum()


@pytest.mark.parametrize("view", ["tail", "column"])
def test_at_the_edges_of_a_graph(view):
    values, x = ones()
    wrap = compiled(fullgraph=True)
    part, total = wrap(VIEWS[view])(x), wrap(lambda y: y.sum())
    assert total(part) == 6
    values.data.add_(1)
    with pytest.raises(RuntimeError, match=DIFFERS):
        total(part)


def test_a_slice_that_a_graph_rounded_otherwise_takes_the_values_of_its_source():
    def backend(gm, inputs):
        return lambda *args: [y if y.is_nested else y.detach() + 1e-6 for y in gm(*args)]

    def both(x):
        hidden = x * 2
        return hidden, hidden[:, 0]

    torch._dynamo.reset()
    _, column = torch.compile(both, backend=backend, fullgraph=True)(ones()[1])
    assert column.tolist() == [[2, 2]] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_nan_and_writes_elsewhere_are_no_error(dtype):
    values = torch.full((4, 2), torch.nan, dtype=dtype)
    x = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 4]))
    tail, last = x[:, 1:], x[:, -1]
    values.data[0] = 1
    assert tail.isnan().values().all() and last.isnan().all()


def test_the_check_reads_no_size():
    tail = ones()[1][:, 1:]
    with mock.patch.object(layouts, "with_total", wraps=layouts.with_total) as sized:
        doubled = tail * 2
    assert [call.args[2] for call in sized.call_args_list] == [3]  # None would be read from the offsets.
    assert doubled.tolist() == [[[2, 2]]] * 3


@pytest.mark.parametrize("convert", [lambda y: y.numpy(), lambda y: y.detach()[:].cpu().numpy(), np.asarray])
def test_numpy_cannot_write_to_a_slice(convert):
    array = convert(ones()[1][:, 0])
    assert array.tolist() == [[1, 1]] * 3
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 0


def test_nor_can_dlpack():
    column = ones()[1][:, 0]
    with pytest.raises(BufferError, match="Clone the slice"):
        np.from_dlpack(column)
    assert np.from_dlpack(column.clone()).tolist() == [[1, 1]] * 3


def test_the_message_fits_an_assertion_on_cuda():
    assert len(unseen._DIFFERS) < 255
