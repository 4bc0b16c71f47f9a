"""What the op table cannot say: shared layouts, modules with state, the last resort, and export."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import full_but
from jagged.batches import Form, sequences_of
from torch import nn
from torch.testing import assert_close

from inductor_nt import ops

HOLES = Form(holes=True, margins=True)
traced = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
both_modes = pytest.mark.parametrize("wrap", [lambda fn: fn, traced], ids=["eager", "traced"])


def batch(form, device="cpu"):
    values = form.values(device=device).requires_grad_()
    return values, form.njt(values, *form.layout(device))


def assert_same(got, want, leaves):
    assert_close(got, want, atol=1e-4, rtol=1e-4)
    gradients = (
        torch.autograd.grad(sum(part.sin().sum() for part in parts), leaves) for parts in (got, want)
    )
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_slices_of_one_layout_are_one_pass_with_one_sync(target):
    form = Form(trailing=(32,))
    values = form.values(device=target.device)
    got = target.compile(lambda x: (x[:, 1:] - x[:, :-1]).values())(
        form.njt(values, *form.layout(target.device))
    )
    assert_close(got, torch.cat([rows.diff(dim=0) for rows in form.split(values)]))
    assert len(target.host_syncs()) == 1
    assert [buffer.shape for buffer in target.allocations() if buffer.dtype.is_floating_point] == [got.shape]
    assert len(target.kernels()) <= 6


def test_a_causal_convolution_keeps_its_layout_with_no_sync(target):
    form, layer = Form(max_seqlen=7), nn.Conv1d(6, 6, 4, padding=3, groups=6, device=target.device)
    values = form.values(device=target.device)
    x = form.njt(values, *form.layout(target.device))

    def block(x):
        return x + layer(x.mT)[..., :-3].mT

    with torch.no_grad():
        for got in (block(x), target.compile(block)(x)):
            assert got.shape == x.shape
            assert_close(
                got.values(), torch.cat([block(rows[None])[0] for rows in form.split(values) if len(rows)])
            )
    assert not target.host_syncs()


@both_modes
def test_a_layout_is_not_shared_across_a_write_to_its_mask(wrap):
    def select_twice(x):
        mask = x > 3
        first = x[mask].values()
        mask.logical_not_()
        return first, x[mask].values()

    got = wrap(select_twice)(
        torch.nested.nested_tensor_from_jagged(torch.arange(6.0), torch.tensor([0, 2, 6]))
    )
    assert [rows.tolist() for rows in got] == [[4, 5], [0, 1, 2, 3]]


def test_slices_from_before_and_after_a_write_do_not_pair_up():
    offsets = torch.tensor([0, 2, 6])
    x = torch.nested.nested_tensor_from_jagged(torch.arange(6.0), offsets)
    linked, before = x[:, 1:], x[:, 1:].clone()
    offsets[1] = 4
    with pytest.raises(RuntimeError, match="or to the offsets"):
        linked + x[:, 1:]
    with pytest.raises(RuntimeError, match="same lengths"):
        before + x[:, 1:]


@both_modes
def test_two_masks_do_not_share_a_layout(wrap):
    x = torch.nested.nested_tensor_from_jagged(torch.arange(6.0), torch.tensor([0, 2, 6]))
    add = wrap(lambda x, a, b: (x[a] + x[b]).values())
    assert add(x, x % 2 == 0, x % 2 == 1).tolist() == [1, 5, 9]
    with pytest.raises(RuntimeError, match="same lengths"):
        add(x, x < 3, x >= 3)


@both_modes
def test_nested_masked_select_of_a_dense_batch(wrap):
    dense, mask = torch.randn(3, 5, requires_grad=True), torch.arange(5) < torch.tensor([[2], [0], [4]])
    got = wrap(lambda dense, mask: torch.nested.masked_select(dense, mask))(dense, mask)
    assert_same(sequences_of(got), [row[kept] for row, kept in zip(dense, mask)], dense)


def test_questions_about_a_whole_njt():
    values, x = batch(HOLES)
    packed = torch.nested.as_nested_tensor(sequences := HOLES.split(values), layout=torch.jagged)
    assert x.tolist() == [rows.tolist() for rows in sequences]
    assert torch.equal(x, packed) and torch.allclose(x, packed + 1e-9)
    assert not torch.equal(x, packed + 1) and not x.allclose(packed + 1)
    assert not torch.equal(x, x[:, 1:]) and not torch.equal(x, x[1:])
    assert_close(
        (x.median(), x.quantile(0.2)), (torch.cat(sequences).median(), torch.cat(sequences).quantile(0.2))
    )


@both_modes
@pytest.mark.parametrize(
    "kind", [nn.BatchNorm1d, functools.partial(nn.InstanceNorm1d, track_running_stats=True)]
)
def test_running_statistics_count_only_real_rows(kind, wrap):
    torch._dynamo.reset()
    form, layer = HOLES._replace(sizes=(4, 0, 4, 4)), kind(6, affine=True)
    (values, x), dense = batch(form), copy.deepcopy(layer)
    run = wrap(lambda x: layer(x.mT))
    for training in (True, False):
        layer.train(training), dense.train(training)
        want = dense(torch.stack([rows.T for rows in form.split(values) if len(rows)]))
        assert_same([rows for rows in sequences_of(run(x)) if rows.numel()], list(want), values)
        assert_close(layer.state_dict(), dense.state_dict())


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_updating_statistics_spoils_no_earlier_dense_call(backend):
    torch._dynamo.reset()
    (values, x), layer = batch(HOLES), nn.BatchNorm1d(6)
    dense, rows = copy.deepcopy(layer), torch.cat(HOLES.split(values))

    def run(x):
        return layer(x.mT)

    earlier, want = layer(rows), dense(rows)
    (torch.compile(run, backend=backend, fullgraph=True) if backend else run)(x)
    dense(rows)
    assert_close(layer.state_dict(), dense.state_dict())
    assert_close(*(torch.autograd.grad(y.sin().sum(), rows) for y in (earlier, want)))


@pytest.fixture
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
@pytest.mark.parametrize("sizes", [HOLES.sizes, (0, 0)], ids=str)
def test_recurrent_layers(kind, sizes, device, without_tf32):
    form, layer = (
        HOLES._replace(sizes=sizes),
        kind(6, 4, 2, batch_first=True, bidirectional=True, device=device),
    )
    values, x = batch(form, device)
    first = torch.randn(2 if kind is nn.LSTM else 1, 4, len(sizes), 4, device=device, requires_grad=True)

    def run(x, states):
        output, last = layer(x, tuple(states) if kind is nn.LSTM else states[0])
        return output, torch.stack(last) if kind is nn.LSTM else last[None]

    output, last = run(x, first)
    alone = [
        run(rows[None], first[:, :, b : b + 1].contiguous())
        if len(rows)
        else (rows.new_zeros(1, 0, 8), first[:, :, b : b + 1])
        for b, rows in enumerate(form.split(values))
    ]
    want = [*(one[0] for one, _ in alone), torch.cat([state for _, state in alone], 2)]
    assert_same(
        [*sequences_of(output), last], want, [first, *([values, layer.weight_hh_l1] if any(sizes) else [])]
    )


def test_a_recurrent_layer_breaks_the_graph_and_gives_the_same():
    layer, (_, x) = nn.GRU(6, 4, batch_first=True), batch(HOLES)

    def model(x):
        return layer(x.sin())[0].sum(1)

    assert_close(torch.compile(model, backend="aot_eager")(x), model(x))


KERNEL = torch.arange(36.0).view(6, 2, 3).sin()
LAST_RESORT = {
    "rfft": lambda x: torch.fft.rfft(x, dim=1).abs(),
    "interpolate": lambda x: F.interpolate(x.mT, scale_factor=2, mode="linear"),
    "to a fixed size": lambda x: F.interpolate(x.mT, size=5),
    "conv_transpose1d": lambda x: F.conv_transpose1d(x.mT, KERNEL, stride=2),
    "tril": lambda x: x.tril(),
    "mode": lambda x: x.mode(1).values,
    "scatter_": lambda x: (x * 2).scatter_(1, x.argsort(1), x),
}


@pytest.mark.parametrize("name", LAST_RESORT)
@pytest.mark.parametrize("sizes", [(3, 2, 7, 1, 5, 4), (5, 5)], ids=str)
def test_other_ops_run_on_each_sequence_with_one_warning(name, sizes):
    form, op = HOLES._replace(sizes=sizes), LAST_RESORT[name]
    values, x = batch(form)
    with pytest.warns(UserWarning, match="runs on each sequence in turn") as caught:
        got = op(x)
    assert len(caught) == 1
    assert got.is_nested == (name not in ("to a fixed size", "mode"))
    assert_same(sequences_of(got), [op(rows[None])[0] for rows in form.split(values)], values)


@pytest.mark.filterwarnings("ignore:.*runs on each sequence in turn")
@pytest.mark.parametrize("name", full_but(LAST_RESORT, "conv_transpose1d", "to a fixed size"))
def test_the_last_resort_is_one_node_of_a_graph(name):
    torch._dynamo.reset()
    op = LAST_RESORT[name]
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    for sizes in ((3, 2, 7, 1), (4, 4, 4), (2, 5, 3, 6, 2)):
        form = HOLES._replace(sizes=sizes)
        values, x = batch(form)
        got = compiled(x)
        assert got.is_nested == (name not in ("to a fixed size", "mode"))
        assert_same(sequences_of(got), [op(rows[None])[0] for rows in form.split(values)], values)


@pytest.mark.filterwarnings("ignore:.*runs on each sequence in turn")
def test_the_last_resort_gives_gradients_in_inference_mode():
    form, op = HOLES._replace(sizes=(3, 2, 4)), LAST_RESORT["conv_transpose1d"]
    values, x = batch(form)
    compiled = torch.compile(lambda x: op(x).sum(), fullgraph=True, backend="aot_eager")
    losses = compiled(x), sum(op(rows[None]).sum() for rows in form.split(values))
    with torch.inference_mode():
        torch.testing.assert_close(*(torch.autograd.grad(loss, values) for loss in losses))


@pytest.mark.filterwarnings("ignore:.*runs on each sequence in turn")
def test_a_split_is_in_the_graph_if_its_number_of_parts_is_fixed():
    def last_part(sizes, **options):
        torch._dynamo.reset()
        return torch.compile(lambda x: x.split(sizes, 1)[-1] * 2, backend="aot_eager", **options)(x)

    form = HOLES._replace(sizes=(5, 5, 5))
    values, x = batch(form)
    for got in (last_part([3, 2], fullgraph=True), last_part(3)):
        assert_same(sequences_of(got), [rows[3:] * 2 for rows in form.split(values)], values)
    with pytest.raises(Exception, match=r"split along the ragged dim.*as chunk and tensor_split do"):
        last_part(3, fullgraph=True)


@pytest.mark.full
@pytest.mark.targets("cpu", "cuda")
@pytest.mark.filterwarnings("ignore:.*runs on each sequence in turn")
def test_the_last_resort_between_kernels(target):
    def model(x, kernel):
        return F.conv_transpose1d(x.sin().mT, kernel, stride=2).cos().sum(2)

    form = HOLES._replace(sizes=(3, 2, 4))
    values = form.values(torch.float64, target.device).requires_grad_()
    kernel = KERNEL.to(values).requires_grad_()
    got = target.compile(model)(form.njt(values, *form.layout(target.device)), kernel)
    assert_same(list(got), [model(rows[None], kernel)[0] for rows in form.split(values)], [values, kernel])


FORMULAS = {
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.sin(), dim=1),
    "cosine_similarity with a constant": lambda x: F.cosine_similarity(x, KERNEL[:, 0, 1], dim=1),
    "pairwise_distance": lambda x: F.pairwise_distance(x.mT, x.mT.sin(), p=3),
    "vecdot": lambda x: torch.linalg.vecdot(x, x.sin(), dim=1),
}


@pytest.mark.filterwarnings("error:.*runs on each sequence in turn")
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("traced", full_but([False, True], False))
def test_ops_that_are_a_formula_need_no_loop(name, traced):
    torch._dynamo.reset()
    op, (values, x) = FORMULAS[name], batch(HOLES)
    got = (torch.compile(op, fullgraph=True, backend="aot_eager") if traced else op)(x)
    assert_same(list(got), [op(rows[None])[0] for rows in HOLES.split(values)], values)


@pytest.mark.parametrize("hard", [False, True])
def test_gumbel_softmax_draws_each_row_by_its_weight(hard):
    torch._dynamo.reset()
    weights = torch.tensor([0.25, 0.75, 0.1, 0.3, 0.6])
    x = torch.nested.nested_tensor_from_jagged(
        weights.log()[:, None].repeat(1, 4000), torch.tensor([0, 2, 5])
    )
    draw = torch.compile(lambda x: F.gumbel_softmax(x, hard=hard, dim=1), fullgraph=True, backend="aot_eager")
    for sequence, wanted in zip(sequences_of(draw(x)), weights.split([2, 3])):
        assert_close(sequence.sum(0), torch.ones(4000))
        assert hard == bool(((sequence - sequence.round()).abs() < 1e-6).all())
        assert_close(sequence.argmax(0).bincount() / 4000, wanted, atol=0.04, rtol=0)


def test_the_last_resort_breaks_a_graph_that_may_be_broken_and_names_a_bad_sequence():
    form, op = HOLES._replace(sizes=(3, 2, 4)), LAST_RESORT["rfft"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        x = batch(form)[1]
        assert_close(torch.compile(lambda x: op(x).sum(1), backend="aot_eager")(x), op(x).sum(1))
        with pytest.raises(RuntimeError, match=r"number of data points.*\(sequence 1\)"):
            op(batch(HOLES)[1])


class BuildsAnNjt(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(6, 6), nn.Conv1d(6, 6, 3, padding=1, groups=6)

    def forward(self, values, offsets):
        x = self.conv(self.linear(torch.nested.nested_tensor_from_jagged(values, offsets)).mT).mT
        return x.softmax(1).amax(1) + (x[:, 1:] * x[:, :-1]).sum(1), x.sort(1).values.values()


@pytest.mark.parametrize("strict", [False, True])
def test_export_of_a_module_that_builds_an_njt(strict, tmp_path):
    model, free = BuildsAnNjt(), {0: torch.export.Dim.DYNAMIC}
    first, second = ((form.values(), form.layout()[0]) for form in (Form(), Form(sizes=(2, 9, 0, 4))))
    program = torch.export.export(model, first, dynamic_shapes=(free, free), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    for loaded in (program, torch.export.load(tmp_path / "model.pt2"), program.run_decompositions()):
        for inputs in (first, second):
            assert_close(loaded.module()(*inputs), model(*inputs))


def test_autocast_follows_the_dense_layers():
    values, offsets = Form().values(), Form().layout()[0]
    with torch.autocast("cpu", torch.bfloat16):
        for weight, groups in ((torch.ones(6, 1, 3), 6), (torch.ones(2, 6, 3), 1)):
            assert ops.conv1d(values, offsets, weight, padding=1, groups=groups)[0].dtype == torch.bfloat16
