"""Runs functions of `ops`, and compares values and gradients with the per-sequence loop."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jagged.batches import Form, assert_matches, exact, random
from torch.utils._pytree import tree_leaves

HOLES = Form(sizes=(3, 0, 7, 1, 5), trailing=(4,), holes=True, margins=True)
FORMS = {
    "plain": Form(trailing=(4,)),
    "holes": HOLES,
    "margins": Form(trailing=(4,), margins=True, index_dtype=torch.int32),
    "1d": Form(trailing=(), holes=True),
    "3d": Form(trailing=(2, 3)),
    "all_empty": Form(sizes=(0, 0, 0), trailing=(4,)),
    "no_sequences": Form(sizes=(), trailing=(4,)),
    "long": Form(sizes=(2, 600, 0, 257), trailing=(4,)),
}


class Case(NamedTuple):
    fn: Callable  # (values, offsets, lengths) -> its results
    loop: Callable  # One sequence -> its results. With `batch`, the list of them -> a list.
    result: str = "packed"  # Or "rows", in the layout of the input, or "dense", with one entry per sequence.
    least: int = 0  # Shorter sequences are lengthened.
    batch: bool = False
    rank: int | None = None  # Of the values, if only one will do.
    integers: bool = True

    def form(self, form):
        return form._replace(sizes=tuple(max(size, self.least) for size in form.sizes))

    def applies(self, form, dtype):
        fits = self.rank in (None, 1 + len(form.trailing)) and (len(form.sizes) >= 3 or not self.batch)
        return fits and (self.integers or dtype.is_floating_point)


def pattern(like, *shape):
    """Numbers from -1 to 1, with the same bits on every device."""
    ramp = torch.arange(torch.Size(shape).numel(), device=like.device).view(shape)
    return ((ramp * 7 % 17 - 8) / 8).to(like.dtype)


def _parts(case, form, result):
    """For each output, its part for each sequence."""
    if case.result == "dense":
        return [list(output) for output in tree_leaves(result)]
    if case.result == "rows":
        assert not any(output.cpu()[~form.inside()].any() for output in tree_leaves(result))
        return [form.split(output) for output in tree_leaves(result)]
    values, offsets = result
    assert not values[: offsets[0]].any() and not values[offsets[-1] :].any()
    return [values[offsets[0] : offsets[-1]].split(offsets.diff().tolist())]


def check(cases, form, dtype, device, wrap=lambda fn: fn, edit=None):
    """All cases go through one call of the wrapped function. Returns how many applied."""
    cases = {name: case for name, case in cases.items() if case.applies(form, dtype)}
    forms = [case.form(form) for case in cases.values()]
    inputs = [own.values(dtype, device) for own in forms]
    for values in inputs:
        if edit:
            edit(values)
        values.requires_grad_(dtype.is_floating_point)
    layouts = {own: own.layout(device) for own in forms}
    functions = [case.fn for case in cases.values()]

    def run(inputs, layouts):
        return [fn(values, *layout) for fn, values, layout in zip(functions, inputs, layouts)]

    results, losses, references = wrap(run)(inputs, [layouts[own] for own in forms]), [], []
    for (name, case), own, values, result in zip(cases.items(), forms, inputs, results):
        references.append(reference := exact(values))
        sequences = own.split(reference)
        wanted = case.loop(sequences) if case.batch else map(case.loop, sequences)
        for b, (*got, want) in enumerate(zip(*_parts(case, own, result), wanted, strict=True)):
            for ours, theirs in zip(got, tree_leaves(want), strict=True):
                assert ours.dtype == (dtype if theirs.dtype == torch.float64 else theirs.dtype), name
                assert_matches(ours, theirs, label=f"{name}, sequence {b} of {own}")
                if theirs.requires_grad and torch.is_grad_enabled():
                    seed = random(theirs.shape, dtype)
                    losses += [(ours * seed.to(device)).sum(), (theirs * seed).sum()]
    if losses:
        torch.autograd.backward(losses)
    for name, values, reference in zip(cases, inputs, references):
        if reference.grad is not None:
            assert_matches(values.grad, reference.grad, label=f"gradient of {name} for {form}")
    return len(cases)


def one_graph(target):
    """A `wrap` for several checks of the same cases, which then share code with symbolic sizes."""
    made = []

    def wrap(function):
        made.append(target.compile(function, dynamic=True))
        return made[0]

    return wrap


def assert_generated(target, allowed=()):
    """Nothing ran outside generated kernels but these dense ops, and on the CPU the checks."""
    dense = {"aten.sort.stable", "aten.cumsum.default", "aten.searchsorted.Tensor", *allowed}
    dense |= {"inductor_nt.require.default"} if target.name == "cpu" else set()
    assert {op for op in target.fallbacks() if not op.startswith("aten.scatter")} <= dense
