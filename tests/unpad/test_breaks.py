"""Graph breaks: whatever runs after one may read the padded positions of a packed graph's result."""

import logging
import sys

import pytest
import torch

from .oracle import Pair, cases, make_mask
from .test_rules import D, Model, run, written_out

eagerly = torch.compiler.disable


def after_break(rest, backend="eager"):
    def broken(m, h, mask):
        h = written_out(m, h, mask)
        m.calls.append(None)
        torch._dynamo.graph_break()
        return rest(m, h, mask)

    model = Model(broken)
    model.calls = []
    return Pair(model, backend=backend)


@pytest.mark.parametrize("backend", cases(["eager", "aot_eager"], ["eager"]))
def test_both_graphs_are_packed(backend):
    assert run(None, "left", after_break(written_out, backend)) == (1, [])


def test_layers_in_a_loop_that_runs_eagerly():
    def loop(m, h, mask):
        for _ in range(2):
            h = h + written_out(m, h, mask)
            torch._dynamo.graph_break()
        return m.second(h)

    assert run(loop, "right") == (1, [])


def test_a_graph_that_the_mask_does_not_reach_is_reported():
    class Apart(Model):
        def forward(self, x, attention_mask):
            h = written_out(self, x, attention_mask)
            rows = eagerly(lambda: x.flatten(0, 1).clone())()
            return h, self.first(rows)

    mask = make_mask("right")
    inputs = torch.randn(*mask.shape, D), mask
    outcome = Pair(Apart(None)).check(inputs, {}, lambda y: (y[0][mask.bool()], y[1]))
    assert 0.5 < outcome.share < 1
    assert "dims the mask describes" in outcome.reasons[0]


READERS = {
    "a later graph": lambda m, h, mask: h.mean(1),
    "eager code": eagerly(lambda m, h, mask: (2 * m.second(h)).mean(1)),
    "a write": eagerly(lambda m, h, mask: (h.add_(h.flip(1)), h)[1]),
    "tolist": lambda m, h, mask: h.new_tensor(h.tolist()).sum(1),
    "a graph that cannot be rewritten": lambda m, h, mask: torch.vmap(torch.sum, randomness="same")(h),
}


@pytest.mark.parametrize("name", cases(READERS, ("a later graph", "eager code")))
def test_a_later_reader_gets_the_padded_value_and_nothing_runs_twice(name):
    pair = after_break(READERS[name])
    for calls in (1, 2):
        assert any("after a graph break" in reason for reason in run(None, "right", pair).reasons)
        assert len(pair.ours.calls) == calls


def test_a_later_graph_whose_check_fails():
    pair = after_break(lambda m, h, mask: h[:, 1])
    assert run(None, "right", pair) == (1, [])
    assert run(None, "left", pair).reasons


def test_a_graph_whose_input_has_changed_since_is_run_again_from_a_copy():
    def rest(m, h, mask):
        scale = eagerly(torch.ones)(())
        h = m.second(h * scale.clone())
        return eagerly(lambda: (scale.add_(1), h.mean(1))[1])()

    assert "after a graph break" in run(rest, "right").reasons[0]


def test_rows_cross_a_break_packed_and_with_no_second_sync(monkeypatch):
    sizes, syncs = [], []

    def note_sync():  # The CPU's attention reads its offsets, which costs nothing there.
        syncs.extend([1] * ("_unpad" in sys._getframe(2).f_globals["__name__"]))

    def backend(graph, inputs):
        def compiled(*args):
            sizes.extend(tuple(x.shape) for x in args if getattr(x, "ndim", 0) == 3)
            return graph(*args)

        return compiled

    def broken(m, h, mask):
        h = written_out(m, h, mask)
        torch._dynamo.graph_break()
        return (written_out(m, h, mask) * mask[..., None]).sum(1)

    pair = Pair(Model(broken), backend=backend)
    assert run(None, "right", pair) == (1, [])
    for name in ("tolist", "item", "__bool__"):
        stock = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, stock=stock: (note_sync(), stock(x))[1])
    sizes.clear()
    pair.observe((torch.randn(3, 7, D, requires_grad=True), make_mask("left", (2, 7, 4))), {})
    assert (sizes[0], set(sizes[1:]), len(syncs)) == ((3, 7, D), {(1, 13, D)}, 1)


def test_a_custom_gradient_is_kept():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad.flip(1)

    assert "autograd.Function" in run(lambda m, h, mask: Reversed.apply(h), "right").reasons[0]


LOGGER = logging.getLogger(__name__)


class Logs(torch.nn.Linear):
    def forward(self, x, attention_mask):
        y = super().forward(x)
        LOGGER.warning("%d features", self.out_features)
        return y[:, 0]


def test_a_logger_breaks_no_graph_and_logs_in_every_call(caplog):
    pair, inputs = Pair(Logs(4, 3), fullgraph=True), (torch.randn(5, 11, 4), make_mask("left"))
    for _ in range(2):
        assert pair.check(inputs, {}, lambda y: y) == (1, [])
    assert caplog.messages.count("3 features") == 4  # The padded model logs too.
    with pytest.raises(torch._dynamo.exc.Unsupported, match="Logger"):
        torch.compile(pair.padded, backend="eager", fullgraph=True)(*inputs)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_warning_gives_the_cause_the_line_a_remedy_and_any_break(breaks):
    def rest(m, h, mask):
        if breaks:
            print(end="")
        return m.second(h).mean(1)

    mask = make_mask("right")
    with pytest.warns(UserWarning, match="inductor_nt.unpad") as caught:
        Pair(Model(rest)).ours(torch.randn(*mask.shape, D), mask)
    (message,) = (str(one.message) for one in caught if "inductor_nt.unpad" in str(one.message))
    assert "test_breaks.py" in message
    assert "mask" in message
    assert ("print" in message.partition("Dynamo broke the graph")[2]) == breaks
