"""Random chains of ops with writes, hooks, grad modes and checkpointing, against the loop and against stock."""

import functools
import itertools
import os
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness import disabled
from torch.utils.checkpoint import checkpoint

from .batches import Form, assert_matches, sequences_of

WIDTH = 4


def frozen(x, t):
    with torch.no_grad():
        y = F.layer_norm(x, (WIDTH,))
    y += x * t.gain
    return y


def inferred(x, t):
    with torch.inference_mode():
        y = torch.stack([x, x.sin()], -1).sum(-1)
    return x + y.clone()


def through_view(x, t):
    x[..., :2].mul_(t.gain[:2].detach())
    return x


def view_then_base(x, t):
    view = x.transpose(1, 2)
    x.mul_(0.5)
    return view.transpose(1, 2) + x


def residual(x, t):
    x += x.softmax(-1)
    return x


def hook(x, t):
    if x.requires_grad:
        x.register_hook(lambda grad: grad * -2)
    return x


def late_hook(x, t):
    y = x * 2
    return y + hook(x, t)


def retained(x, t):
    y = x * 3
    if x.requires_grad:
        x.retain_grad()
        t.retained.append(x)
    return y - x


def checkpointed(x, t):
    return checkpoint(lambda x: F.linear(x.softmax(1), t.w).sin(), x, use_reentrant=False)


# (x, t) -> a tensor of the same shape, for an NJT and for a dense batch of one sequence alike.
STEPS = {
    "linear": lambda x, t: F.linear(x, t.w, t.gain),
    "layer_norm": lambda x, t: F.layer_norm(x, (WIDTH,), t.gain),
    "gain": lambda x, t: x * t.gain,
    "leaky_relu": lambda x, t: F.leaky_relu(x),
    "log": lambda x, t: x.softmax(1).log(),
    "softmax": lambda x, t: x.softmax(-1),
    "centre": lambda x, t: x - x.mean(1, keepdim=True),
    "pair": lambda x, t: x * t.y,
    "bmm": lambda x, t: torch.bmm(x, t.matrices),
    "heads": lambda x, t: x.unflatten(-1, (2, 2)).transpose(1, 2).cumsum(-1).transpose(1, 2).flatten(2) * 1,
    "roll": lambda x, t: x.roll(1, -1),
    "relu_": lambda x, t: x.relu_(),
    "sin_": lambda x, t: x.sin_(),
    "mul_": lambda x, t: x.mul_(t.gain),
    "add_": lambda x, t: x.add_(t.y),
    **{
        step.__name__: step
        for step in (
            frozen,
            inferred,
            through_view,
            view_then_base,
            residual,
            hook,
            late_hook,
            retained,
            checkpointed,
        )
    },
}
EAGER_ONLY = (
    "hook",
    "late_hook",
    "retained",
    "inferred",
)  # Dynamo traces none of them, on dense tensors either.


def draw(number):
    rng = random.Random(int(os.environ.get("INDUCTOR_NT_SEED", 0)) * 10**6 + number)
    kind = rng.choice([{}, {"margins": True}, {"holes": True, "margins": True}])
    forms = [
        Form(tuple(rng.choice([0, 1, 2, 5]) + (b == 1) * 2 for b in range(3)), (WIDTH,), **kind)
        for _ in range(2)
    ]
    return rng.choices(list(STEPS), k=rng.randint(2, 4)), forms


def run_steps(names, x, t):
    for name in names:
        x = STEPS[name](x, t)
        if not x.is_nested and name in ("linear", "bmm"):
            x = x.clone()  # The dense op may return a view of a temporary, which loses its hooks on a write.
    return x


def run_on_copy(names, x, t):
    return run_steps(names, x * 1, t)


def leaves_for(form):
    torch.manual_seed(0)
    shapes = {"w": (WIDTH, WIDTH), "gain": (WIDTH,), "matrices": (len(form.sizes), WIDTH, WIDTH)}
    leaves = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    leaves |= {name: form.values(torch.float64) for name in ("x", "y")}
    return {name: leaf.requires_grad_() for name, leaf in leaves.items()}, form.values(torch.float64)


def gradients(leaves):
    return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves.values()]


def by_loop(names, form):
    """The sequences of the result, the gradient of each leaf, and those of the retained tensors by sequence."""
    leaves, seed = leaves_for(form)
    results, kept = [], []
    for b, (x, y) in enumerate(zip(form.split(leaves["x"]), form.split(leaves["y"]))):
        t = SimpleNamespace(**leaves | {"y": y[None], "matrices": leaves["matrices"][b : b + 1]}, retained=[])
        results.append(run_steps(names, x[None].clone(), t))
        kept.append(t.retained)
    torch.autograd.backward(results, [part[None] for part in form.split(seed)])
    return (
        [result[0] for result in results],
        gradients(leaves),
        [[x.grad[0] for x in xs] for xs in zip(*kept)],
    )


def on_njts(regions, form):
    """The same, and the result itself. Unused rows are NaN in the inputs and in the result's gradient."""
    leaves, seed = leaves_for(form)
    layout = form.layout()
    t = SimpleNamespace(**leaves | {"y": form.njt(leaves["y"], *layout)}, retained=[])
    x = form.njt(leaves["x"], *layout) * 1
    for region in regions:
        x = region(x, t)
    x.backward(form.njt(seed, *layout))
    return (sequences_of(x), gradients(leaves), [sequences_of(kept.grad) for kept in t.retained]), x


def assert_all_match(got, want, label):
    for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (got, want)), strict=True):
        assert_matches(ours, theirs, label=label)


def traits(x):
    return x.requires_grad, x.values().stride(), x._is_view()


def count(default):
    return range(int(os.environ.get("INDUCTOR_NT_PROGRAMS", default)))


def test_eager():
    outcomes = {"refused": 0, "right": 0, "as stock": 0}
    for names, (form, _) in map(draw, count(300)):
        label, regions = f"{names} on {form}", [functools.partial(run_steps, names)]
        try:
            got, result = on_njts(regions, form)
        except RuntimeError as error:
            assert "inplace" in str(error), label
            with pytest.raises(RuntimeError, match="inplace"):  # It overwrote what a gradient needs.
                by_loop(names, form)
                pytest.fail(f"{label}: {error}")
            outcomes["refused"] += 1
            continue
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            want = by_loop(names, form)
        assert_all_match(got, want, label)
        outcomes["right"] += 1
        with disabled():
            try:
                theirs, stock_result = on_njts(regions, form)
                assert_all_match(theirs, want, label)
            except Exception:
                continue
            stock_traits = traits(stock_result)
        assert traits(result) == stock_traits, label
        outcomes["as stock"] += 1
    assert min(outcomes.values()) > 0


@pytest.mark.parametrize(
    "backend, numbers",
    [
        ("aot_eager", count(6)),
        pytest.param("inductor", [100 + number for number in count(8)], marks=pytest.mark.full),
    ],
    ids=["traced", "compiled"],
)
def test_each_graph_serves_other_offsets_too(backend, numbers):
    ran = 0
    for names, forms in map(draw, numbers):
        try:
            wanted = [by_loop(names, form) for form in forms]
        except RuntimeError:
            continue
        torch._dynamo.reset()
        regions = []
        for is_eager, group in itertools.groupby(names, EAGER_ONLY.__contains__):
            # Inductor may save an input that the graph then overwrites, and autograd raises. So it does for dense ones.
            steps = run_on_copy if backend == "inductor" else run_steps
            region = functools.partial(run_steps if is_eager else steps, list(group))
            regions.append(region if is_eager else torch.compile(region, fullgraph=True, backend=backend))
        for form, want in zip(forms, wanted):
            assert_all_match(on_njts(regions, form)[0], want, f"{names} on {form}")
        ran += 1
    assert ran


def test_a_compiled_training_graph_writes_to_its_input():
    names, form = ["relu_", "linear"], Form((2, 0, 5), (WIDTH,), holes=True, margins=True)
    region = torch.compile(functools.partial(run_steps, names), fullgraph=True)
    assert_all_match(on_njts([region], form)[0], by_loop(names, form), str(names))


def test_a_branch_on_a_symbolic_batch_size():
    torch._dynamo.reset()
    options = {"backend": "aot_eager", "fullgraph": True, "dynamic": True}
    compiled = torch.compile(lambda x: x * 2 if x.size(0) % 2 else x * 3, **options)
    for batch, factor in [(5, 2), (7, 2), (4, 3), (9, 2)]:
        x = torch.nested.nested_tensor([torch.ones(3, 11)] * batch, layout=torch.jagged)
        assert compiled(x).values().unique().tolist() == [factor]
