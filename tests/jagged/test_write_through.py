"""What is a view of a dense tensor behaves as one of an NJT. The oracle is the same program on each sequence."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import full_but
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from .batches import Form, assert_matches, sequences_of

FORMS = {"packed": Form((3, 2, 5), (4,)), "holes": Form((3, 2, 5), (4,), holes=True, margins=True)}

VIEWS = {
    "features": lambda x: x[..., :2],
    "sequences": lambda x: x[0:][..., 1],
    "tail": lambda x: x[:, 1:],
    "step": lambda x: x[:, ::2, 1:3],
    "column": lambda x: x[:, 0],
    "element": lambda x: x[:, -1, None, 2],
    "select": lambda x: x.select(1, 1),
    "narrow": lambda x: x.narrow(1, 1, 1),
    "transposed": lambda x: x.transpose(1, 2)[..., :-1],
    "view of a slice": lambda x: x[:, 1:].unflatten(2, (2, 2)).transpose(1, 2),
    "view of a column": lambda x: x[:, 0].t()[1:],
    "slice of a slice": lambda x: x[:, 1:][:, :1],
    "column of a slice": lambda x: x[:, 1:][:, 0],
    "real rows": lambda x: x.flatten(0, 1),
    "flat": lambda x: x.view(-1),
    "rows of a slice": lambda x: x[:, 1:].values() if x.is_nested else x[0, 1:],
}


def scale(x, view):
    y = view(x)
    y *= 2
    return (x + 0,)


def write_both_sides(x, view):
    y = view(x)
    x.add_(1)
    seen = y * 1
    F.relu(y, inplace=True)
    x.mul_(3)
    return x + 0, seen, y


def overlap(x, view):
    first, second = view(x), x[:, -2:]
    first.add_(1)
    second.mul_(2)
    return first + 0, second + 0


def across_breaks(x, view):
    y = view(x)
    torch._dynamo.graph_break()
    y.sub_(1)
    seen = x * 1
    torch._dynamo.graph_break()
    x.mul_(2)
    torch._dynamo.graph_break()
    return seen, y * 1


def compiled(**options):
    torch._dynamo.reset()
    return lambda fn: torch.compile(fn, backend="aot_eager", **options)


def flat(result):
    """In the order of its elements, so that it does not matter which dims a view has merged or moved."""
    parts = sequences_of(result) if result.is_nested else [result]
    return torch.cat([part.flatten() for part in parts])


def joined(parts, like):
    if like.is_nested:
        return torch.cat([part.flatten() for part in parts])
    dim = int(like.dim() == 2 and like.shape[1] == len(parts))
    return torch.cat(parts, dim).flatten()


def check(program, form, wrap=lambda fn: fn, train=False, device="cpu"):
    values = form.values(device=device).requires_grad_(train)
    rows = values.detach().cpu().double().requires_grad_(train)
    own, looped = values.clone(), rows.clone()
    given = form.njt(own, *form.layout(device))
    got = wrap(lambda x: program(x.clone() if train else x))(given)
    each = zip(*(program(s[None].clone() if train else s[None]) for s in form.split(looped)))
    want = [joined(parts, like) for parts, like in zip(each, got, strict=True)]
    for a, b in zip([*map(flat, got), own], [*want, looped]):
        assert_matches(a, b)
    if train:
        sum(flat(result).square().sum() for result in got).backward()
        sum(result.square().sum() for result in want).backward()
        assert_matches(values.grad, rows.grad)


@pytest.mark.parametrize("mode", ["plain", "train", "inference"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("view", VIEWS)
def test_eager(view, form, mode, device):
    for program in (scale, write_both_sides, overlap):
        if mode == "train" and program is write_both_sides:
            program = lambda x, view: write_both_sides(x, lambda x: view(x))[1:2]  # noqa: E731
        with torch.inference_mode(mode == "inference"):
            check(lambda x: program(x, VIEWS[view]), FORMS[form], train=mode == "train", device=device)  # noqa: B023


@pytest.mark.parametrize("mode", ["plain", *full_but(["train", "inference"])])
@pytest.mark.parametrize("program", full_but([write_both_sides, overlap], write_both_sides))
@pytest.mark.parametrize("view", full_but(VIEWS, "tail", "view of a column", "real rows"))
def test_in_one_graph(view, program, mode):
    count = slice(1, 2) if mode == "train" else slice(None)  # The later write spoils what `relu_` saved.
    with torch.inference_mode(mode == "inference"):
        check(
            lambda x: program(x, VIEWS[view])[count],
            FORMS["holes"],
            compiled(fullgraph=True),
            mode == "train",
        )


@pytest.mark.parametrize("mode", ["plain", *full_but(["train", "inference"])])
@pytest.mark.parametrize("view", full_but(VIEWS, "tail", "column"))
def test_across_graph_breaks(view, mode):
    with torch.inference_mode(mode == "inference"):
        check(lambda x: across_breaks(x, VIEWS[view]), FORMS["packed"], compiled(), mode == "train")


@pytest.mark.parametrize("is_early", [False, True], ids=["view afterwards", "view within"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_read_after_inference_mode(view, is_early):
    form, values = FORMS["packed"], FORMS["packed"].values()
    with torch.inference_mode():
        x = form.njt(values.clone(), *form.layout("cpu"))
    with torch.inference_mode(is_early):
        y = VIEWS[view](x)
    want = [VIEWS[view](s[None]) * 2 for s in form.split(values.double())]
    assert_matches(flat(y * 2), joined(want, y))
    assert_matches((y.values() if y.is_nested else y).sum() * 2, joined(want, y).sum())


@pytest.mark.parametrize("train", full_but([False, True], False))
@pytest.mark.parametrize("view", full_but(VIEWS, "tail", "view of a column"))
def test_a_view_that_leaves_or_enters_a_graph(view, train):
    wrap = compiled(fullgraph=True)
    take, write = wrap(VIEWS[view]), wrap(lambda y: y.mul_(3))

    def program(x):
        y = (take if x.is_nested else VIEWS[view])(x)
        y.add_(1)
        (write if x.is_nested else lambda y: y.mul_(3))(y)
        return (x + 0,)

    check(program, FORMS["packed"], train=train)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.mT, lambda x: x.values()])
def test_a_written_argument_comes_back_as_a_view_of_itself(view):
    values, x = ones()
    compiled(fullgraph=True)(lambda x: view(x.mul_(2)))(x).add_(1)
    assert (values == 3).all()


def test_a_copy_into_a_slice_whose_size_the_graph_reads():
    def shift(x):
        x[:, 1:].copy_(x[:, 1:].cumsum(1)[:, 0:] * 2)
        x[:, :1].copy_(x[:, -1:])
        return (x + 0,)

    check(shift, FORMS["holes"], compiled(fullgraph=True))


def test_only_a_write_between_relatives_of_an_njt_leaves_the_compiled_code():
    calls = []

    def backend(gm, inputs):
        return lambda *args: calls.append(1) or gm(*args)

    def step(x, written, read):
        written.add_(x.sum())
        return read * 1

    torch._dynamo.reset()
    compiled, (values, x), cache = (
        torch.compile(step, backend=backend, fullgraph=True),
        ones(),
        torch.zeros(2, 3),
    )
    values.mul_(1)
    for arguments in ((x, *cache), (x[:, 1:], cache[0], x[:, 0])):
        compiled(*arguments)
    assert len(calls) == 2
    assert compiled(x, x[:, 0], values)[:, 0].tolist() == [13, 1] * 3
    assert len(calls) == 2


def test_two_slices_that_leave_without_their_source():
    def ends(x):
        hidden = x * 2
        return hidden[:, :2], hidden[:, 1]

    def program(x):
        head, second = (compiled(fullgraph=True)(ends) if x.is_nested else ends)(x)
        second.zero_()
        return (head,)

    check(program, FORMS["packed"])


@pytest.mark.quick("cuda")
def test_generated_code(target):
    def program(x):
        x[:, 0].zero_()
        tail = x[:, 1:]
        tail *= 2
        x[:, -1] += 1
        return (tail.sum(1),)

    check(program, FORMS["holes"], target.compile, device=target.device)


def test_inside_a_checkpoint():
    def block(x):
        y = x.sin()
        y[:, 0].mul_(2)
        return y.cos()

    check(lambda x: (checkpoint(block, x, use_reentrant=False),), FORMS["packed"], train=True)
    check(
        lambda x: (checkpoint(block, x, use_reentrant=False),),
        FORMS["packed"],
        compiled(fullgraph=True),
        True,
    )


@pytest.mark.parametrize("strict", [False, True])
def test_exported(strict):
    class Module(torch.nn.Module):
        def forward(self, values, offsets):
            x = torch.nested.nested_tensor_from_jagged(values.clone(), offsets)
            first, last = x[:, 0], x[:, -1]
            first.zero_()
            x.add_(1)
            return x.sum(1), last

    inputs = torch.ones(3, 1), torch.tensor([0, 1, 3])
    sums, last = torch.export.export(Module(), inputs, strict=strict).module()(*inputs)
    assert (sums.tolist(), last.tolist()) == ([[1], [3]], [[1], [2]])


def ones(requires_grad=False):
    values = torch.ones(6, 2, requires_grad=requires_grad)
    return values, torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 4, 6]))


@pytest.mark.filterwarnings("ignore:.*runs on each sequence in turn")
@pytest.mark.parametrize(
    "write, zeros",
    [
        (lambda x: x[::2].zero_(), [0, 1, 4, 5]),
        (lambda x: x[1:, 1:].zero_(), [3, 5]),
        (lambda x: x.chunk(2, 1)[1].zero_(), [1, 3, 5]),
        (lambda x: x[:, 1:].unbind()[2].zero_(), [5]),
        (lambda x: x[:, 1:][1].zero_(), [3]),
        (lambda x: x[:, torch.tensor(0)].data.zero_(), [0, 2, 4]),
        (lambda x: torch.zeros(3, 2, out=x[:, 0]), [0, 2, 4]),
        (lambda x: torch.nn.init.constant_(x[:, 0], 0), [0, 2, 4]),
        (lambda x: torch._foreach_zero_([x[:, 0], x[:, 1][:1]]), [0, 1, 2, 4]),
        (lambda x: torch.ops.aten.zero_.default(x[:, 0]), [0, 2, 4]),
        (lambda x: x[:, [0]].zero_(), []),
        (lambda x: x[[0, 1], 1:].zero_(), []),
        (lambda x: x[:, 1:].clone().zero_(), []),
        (lambda x: x.narrow_copy(1, 0, 1).zero_(), []),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_each_way_to_write(write, zeros, inference):
    with torch.inference_mode(inference):
        values, x = ones()
        write(x)
    assert values[:, 0].tolist() == [float(row not in zeros) for row in range(6)]


def test_a_write_to_the_dense_values_is_seen_and_never_undone():
    values, x = ones()
    column = x[:, 0]
    values.add_(1)
    assert column.sum() == 12
    with torch.inference_mode():
        values, x = ones()
        column = x[:, 0]
        values.add_(1)
        column.mul_(2)
    assert values[:, 0].tolist() == [4, 2] * 3


def test_a_leaf_is_written_to_only_outside_autograd():
    values, x = ones(requires_grad=True)
    x[:, 0].detach().mul_(2)
    with torch.no_grad():
        x[:, 1].mul_(3)
    assert values[:, 0].tolist() == [2, 3] * 3
    with pytest.raises(RuntimeError, match="leaf Variable"):
        x[:, 0].mul_(2)


def test_a_column_is_stored_as_a_plain_tensor_and_frees_its_source():
    _, x = ones()
    column, file = x[:, 0], io.BytesIO()
    torch.save(column, file)
    for other in (column + 0, copy.deepcopy(column), torch.load(io.BytesIO(file.getvalue()))):
        assert type(other) is torch.Tensor
        assert_close(other, column)
    view, source = column.detach()[1:], weakref.ref(x)
    gc.disable()
    try:
        del x, column
        assert source() is not None
        del view
        assert source() is None
    finally:
        gc.enable()
