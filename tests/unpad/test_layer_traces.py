"""Dynamo traces only the first layers of a stack. Whatever makes a later one differ must still show."""

import copy

import pytest
import torch
from torch import nn

import inductor_nt

from . import zoo
from .oracle import Pair, cases, make_mask
from .test_compiling import STACKS, checkpointed, decoder, with_lora

DEPTH, D = 6, 4


@pytest.fixture
def copies(monkeypatch):
    """The layers that got a copy of a trace."""
    import inductor_nt._unpad.run.runner  # noqa: F401
    from inductor_nt._compat._traces import Trace

    found, stock = [], Trace.copied_for
    monkeypatch.setattr(
        Trace, "copied_for", lambda trace, layer: (stock(trace, layer), found.append(layer))[0]
    )
    return found


DEEP = {
    "encoder": (STACKS["encoder"][0], 3),
    "decoder": (lambda: decoder(num_hidden_layers=6, use_cache=False), 3),
    "LoRA": (lambda: with_lora(decoder(num_hidden_layers=6, use_cache=False)), 3),
    "checkpoints": (lambda: checkpointed(decoder(num_hidden_layers=6)), 3),
}


@pytest.mark.parametrize("name", cases(DEEP, ["decoder"]))
def test_later_layers_are_not_traced(name, copies):
    (build, least), inputs = DEEP[name], zoo.batch("right", "ForCausalLM")
    assert Pair(build(), backend="eager").check((), inputs, zoo.real(inputs["attention_mask"])) == (1, [])
    assert len(copies) >= least


class Shared:
    pass


class Layer(nn.Module):
    def __init__(self, number, inner, shared):
        super().__init__()
        self.linear, self.number, self.scale = nn.Linear(D, D), number, 0.5
        self.inner, self.shared = inner, shared
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("spare", torch.zeros(()))

    def forward(self, x, *extra):
        return self.inner(self, (x + self.linear(x).tanh() * self.scale), *extra)

    def extra_repr(self):
        return f"number {self.number}"


class Stack(nn.Module):
    def __init__(self, inner=lambda m, x, *extra: x, before=lambda m, number, x: (), change=None):
        super().__init__()
        self.shared, self.before = Shared(), before
        self.shared.factor, self.shared.items, self.shared.seen = 1.0, [1.0], 0
        self.layers = nn.ModuleList(Layer(number, inner, self.shared) for number in range(DEPTH))
        self.shared.layers, self.shared.table = list(self.layers), {}
        self.shared.parts, self.shared.weight = {self.layers[4].linear}, self.layers[4].linear.weight
        if change:
            change(self.layers[4])

    def forward(self, x, attention_mask):
        self.shared.made, self.shared.first = [1.0], x * 2
        x = self.shared.first
        self.shared.table.update(made=[1.0], first=self.layers[0].linear(x))
        for number, layer in enumerate(self.layers):
            x = layer(x, *self.before(self, number, x))
        return x * attention_mask[..., None]


def late(change):
    """Between two layers, once traces are being copied."""
    return lambda m, number, x: (change(m) if number == 4 else None, ())[1]


def counted(m, x):
    m.shared.seen += 1
    return x * (1 + (m.shared.seen > 4))


def appended(m, x, items):
    items.append(1.0)
    return x * (1 + (len(items) > 5))


# Each makes the fifth or sixth layer differ. With it, whether any trace can be copied.
DIFFERENCES = {
    "none": ({}, True),
    "a float": ({"change": lambda m: setattr(m, "scale", 2.0)}, True),
    "its number": ({"inner": lambda m, x: x * (1 + (m.number == 4))}, False),
    "a part": ({"change": lambda m: setattr(m, "linear", nn.Linear(D, D, bias=False))}, True),
    "a frozen weight": ({"change": lambda m: m.linear.weight.requires_grad_(False)}, True),
    "a hook": ({"change": lambda m: m.linear.register_forward_hook(lambda m, args, y: -y)}, True),
    "its mode": ({"inner": lambda m, x: x * (1 + m.training), "change": lambda m: m.eval()}, True),
    "an attribute": (
        {"inner": lambda m, x: x * (1 + hasattr(m, "new")), "change": lambda m: setattr(m, "new", 1)},
        True,
    ),
    "its identity": ({"inner": lambda m, x: x * (1 + (m is m.shared.layers[4]))}, False),
    "its text": ({"inner": lambda m, x: -x if "number 4" in str(m) else x}, False),
    "an argument": (
        {"inner": lambda m, x, a: x * a, "before": lambda m, number, x: (1 + (number == 4),)},
        True,
    ),
    "an argument's dtype": (
        {
            "inner": lambda m, x, a: x + a.element_size(),
            "before": lambda m, number, x: (x.double() if number == 4 else x + 1,),
        },
        True,
    ),
    "an assignment": (
        {
            "inner": lambda m, x: x * m.shared.factor,
            "before": late(lambda m: setattr(m.shared, "factor", 3.0)),
        },
        True,
    ),
    "an assignment to it": ({"before": late(lambda m: setattr(m.layers[5].linear, "bias", None))}, True),
    "a list": (
        {"inner": lambda m, x: x * len(m.shared.items), "before": late(lambda m: m.shared.items.append(1))},
        True,
    ),
    "a new list": (
        {"inner": lambda m, x: x * len(m.shared.made), "before": late(lambda m: m.shared.made.append(1))},
        True,
    ),
    "a tensor by two ways": ({"inner": lambda m, x: x + m.shared.first}, True),
    "a part's identity": ({"inner": lambda m, x: x * (1 + (m.linear in m.shared.parts))}, True),
    "a weight's identity": ({"inner": lambda m, x: x * (1 + (m.linear.weight is m.shared.weight))}, True),
    "a tie": (
        {
            "inner": lambda m, x: x * (1 + (m.spare is m.count)),
            "change": lambda m: setattr(m, "spare", m.count),
        },
        True,
    ),
    "a new list in a dict": ({"inner": lambda m, x: appended(m, x, m.shared.table["made"])}, False),
    "an argument in a dict": (
        {
            "inner": lambda m, x, a: x + a * m.shared.table["first"],
            "before": lambda m, number, x: (m.shared.table["first"] if number < 4 else x * 3,),
        },
        True,
    ),
    "a counter": ({"inner": counted}, False),
    "an argument that grows": ({"inner": appended, "before": lambda m, number, x: (m.shared.made,)}, False),
    "a buffer": ({"inner": lambda m, x: x + m.count.add_(1), "change": lambda m: m.count.add_(5)}, True),
    "a result that is a view": (
        {"inner": lambda m, x, a: a.mT.mT, "before": lambda m, number, x: (x + 1,)},
        False,
    ),
}


@pytest.mark.parametrize("name", cases(DIFFERENCES, ["a float", "its number", "an assignment", "a new list"]))
@pytest.mark.filterwarnings("ignore:inductor_nt.unpad")
def test_a_layer_that_differs_is_traced(name, copies):
    (options, is_copied), mask = DIFFERENCES[name], make_mask("right")
    Pair(Stack(**options), backend="eager").check((torch.randn(*mask.shape, D), mask), {}, lambda y: y)
    assert bool(copies) == is_copied


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:inductor_nt.unpad")
def test_a_layer_is_known_by_its_hash():
    model, mask = Stack(lambda m, x: -x if hash(m) == m.shared.hash else x), make_mask("right")
    model.shared.hash, x = hash(model.layers[4]), torch.randn(*mask.shape, D)
    want = model(x, mask)
    torch.testing.assert_close(inductor_nt.unpad(model, backend="eager")(x, mask), want)


class Counting(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.Tensor.tanh:
            return func(*args, **(kwargs or {}))
        self.count += 1
        return func(*args) * (1 + (self.count > 4))


@pytest.mark.full
def test_a_mode_sees_each_layer():
    stack, mask = Stack(), make_mask("right")

    def model(x, attention_mask):
        with Counting():
            return stack(x, attention_mask)

    x = torch.randn(*mask.shape, D)
    torch.testing.assert_close(inductor_nt.unpad(model, backend="eager")(x, mask), model(x, mask))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "scale", 2.0),
        lambda m: m.linear.double().float().eval(),
        lambda m: setattr(m, "linear", nn.Identity()),
    ],
)
def test_a_copied_layer_is_guarded(change, copies):
    padded, mask = Stack(lambda m, x: x * (1 + m.linear.training)), make_mask("right")
    ours, x = inductor_nt.unpad(copy.deepcopy(padded), backend="eager"), torch.randn(*mask.shape, D)
    ours(x, mask)
    assert ours.layers[4] in [layer.module for layer in copies]
    for model in (padded, ours):
        change(model.layers[4])
    torch.testing.assert_close(ours(x, mask), padded(x, mask))
