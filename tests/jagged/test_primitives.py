"""Each primitive's registration, and its first and second derivatives."""

import pytest
import torch

from inductor_nt import _primitives as primitives
from inductor_nt import ops

from .batches import Form, random

FORM = Form(sizes=(3, 0, 4), trailing=(2,), holes=True, margins=True)
LAYOUT = FORM.layout()
ROWS = (FORM.total, 2)

# name -> (the shapes of its leading float arguments, its other arguments)
SAMPLES = {
    "row_ids": ([], (*LAYOUT, FORM.total)),
    "to_padded": ([ROWS], (*LAYOUT, 3, 1.5)),
    "from_padded": ([(3, 3, 2)], (*LAYOUT, FORM.total)),
    "broadcast": ([(3, 2)], (*LAYOUT, FORM.total)),
    "repack": ([ROWS], (LAYOUT[0], torch.tensor([0, 3, 3, 7]), LAYOUT[1], 8, True)),
    **{
        f"segment_reduce {name}": ([ROWS], (*LAYOUT, name, torch.float64))
        for name in ("sum", "prod", "amax", "amin", "logsumexp")
    },
    "segment_ties": ([ROWS], (*LAYOUT, True)),
    "segment_shares": ([ROWS], (*LAYOUT, False)),
    "running_totals": ([], (LAYOUT[1],)),
    "row_positions": ([], (LAYOUT[0][:-1], FORM.total)),
    "sum_copies": ([(8, 2)], (*LAYOUT, torch.tensor([2, 1, 2]), torch.tensor([0, 4, 4, 8]), FORM.total)),
    "sum_groups": (
        [(8, 2)],
        (*LAYOUT, *map(torch.tensor, ([0, 0, 1, 3], [4, 0, 4], [0, 0, 0, 4])), 1, FORM.total),
    ),
    "segment_softmax": ([ROWS], (*LAYOUT, False)),
    "segment_softmax log": ([ROWS], (*LAYOUT, True)),
    "segment_cumsum": ([ROWS], (*LAYOUT, True)),
    "matmul": ([ROWS, (3, 2, 3)], LAYOUT),
    "contract": ([ROWS, (FORM.total, 3)], LAYOUT),
}
CONSTANT = ("row_ids", "segment_ties", "segment_shares", "running_totals", "row_positions", "sum_groups")


def sample(name, dtype=torch.float64):
    shapes, rest = SAMPLES[name]
    differentiable = name not in CONSTANT
    return (
        getattr(primitives, name.split()[0]),
        [random(shape, dtype).requires_grad_(differentiable) for shape in shapes],
        rest,
    )


@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name):
    op, tensors, rest = sample(name)
    assert set(torch.library.opcheck(op, (*tensors, *rest)).values()) == {"SUCCESS"}


def assert_derivatives(op, tensors, rest):
    def nonlinear(*tensors):  # Or the second derivative of a linear op would have nothing to check.
        return (
            op(*tensors, *rest).clamp(-1e3, 1e3).sin()
            if tensors[0].is_floating_point()
            else op(*tensors, *rest) ** 2
        )

    assert torch.autograd.gradcheck(nonlinear, tensors)
    assert torch.autograd.gradgradcheck(nonlinear, tensors)


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in CONSTANT])
def test_first_and_second_derivatives(name):
    assert_derivatives(*sample(name))


@pytest.mark.parametrize("name", ["matmul", "contract", "segment_cumsum", "from_padded"])
def test_complex_derivatives(name):
    assert_derivatives(*sample(name, torch.complex128))


def test_derivatives_of_repeated_sequences():
    def repeated(values):
        index = torch.tensor([2, 0, 1, 2, 2])
        return ops.index_select(values, LAYOUT[0], index, lengths=LAYOUT[1], total=17)[0]

    assert_derivatives(repeated, [random(ROWS, torch.float64).requires_grad_()], ())


def test_derivatives_of_a_product_with_zeros():
    op, (values,), rest = sample("segment_reduce prod")
    with torch.no_grad():
        values[2, 0] = values[2:4, 1] = values[6:9, 0] = 0
    assert_derivatives(op, [values], rest)
