"""Runs rows of the op table on NJTs, and compares values and gradients with the per-sequence loop."""

import warnings
from collections import namedtuple

import torch
from torch.utils._pytree import tree_leaves

from .batches import assert_matches, exact, random, sequences_of

JAGGED = ("x", "y")
Operands = namedtuple("Operands", "x y labels q w table gain j")


def applies(row, form, dtype):
    fits = row.rank is None or (row.rank == len(form.trailing) + 2 and form.ragged_dim == 1)
    return fits and (dtype.is_floating_point or row.integers)


def form_for(row, form):
    """Where the loop raises for an empty sequence so do we, so such a row gets none."""
    return form._replace(sizes=tuple(size or 2 for size in form.sizes)) if row.needs_rows else form


def make_inputs(form, dtype, device, edit=None):
    batch, trailing = len(form.sizes), form.trailing

    def dense(count, width):
        return random((count, width, *trailing), dtype, device).movedim(1, form.ragged_dim)

    inputs = {name: form.values(dtype, device) for name in JAGGED}
    if edit:
        edit(inputs["x"])
    inputs |= {"q": dense(batch, 1), "table": dense(1, max(form.sizes, default=0) + 2)}
    inputs |= {
        "w": random((batch, *trailing[-1:], 5), dtype, device),
        "gain": random(trailing[-1:], dtype, device),
    }
    inputs = {name: tensor.clone().requires_grad_(dtype.is_floating_point) for name, tensor in inputs.items()}
    labels = torch.randint(4, (form.total,)).masked_fill(~form.inside(), 99)
    return inputs | {"labels": labels.to(device)}


def on_njts(row, form, inputs, offsets, lengths):
    """Builds the NJTs too, so that a compiled function has to."""
    jagged = {name: form.njt(inputs[name], offsets, lengths) for name in JAGGED}
    labels = torch.nested.nested_tensor_from_jagged(inputs["labels"], offsets, lengths)
    return row.fn(Operands(**{**inputs, **jagged, "labels": labels, "j": form.ragged_dim}))


def _loop(row, form, inputs, dtype, outputs):
    """For each sequence, its outputs."""
    rows = {name: form.split(inputs[name]) for name in (*JAGGED, "labels")}
    if row.whole:
        rows = {name: [torch.cat([inputs[name][:0], *parts])] for name, parts in rows.items()}
    results = []
    for b in range(len(rows["x"])):
        one = {name: rows[name][b][None].movedim(1, form.ragged_dim) for name in JAGGED}
        one |= {"labels": rows["labels"][b][None], "q": inputs["q"][b : b + 1], "w": inputs["w"][b : b + 1]}
        if row.empty and not len(rows["x"][b]):
            fills = zip(outputs, row.empty(dtype))
            results.append([torch.full(output.shape[1:], fill, dtype=output.dtype) for output, fill in fills])
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About the variance of one number.
            result = (row.loop or row.fn)(Operands(**{**inputs, **one, "j": form.ragged_dim}))
        results.append([part if row.whole else part[0] for part in tree_leaves(result)])
    return results


class Comparison:
    """Checks the values at once. `loss` is for the backward pass, after which `check_gradients` can run."""

    def __init__(self, row, form, inputs, result):
        self.row, self.form, self.inputs = row, form, inputs
        self.dtype = inputs["x"].dtype
        self.label = f"{row.family}: {row.op}"
        self.references = {name: exact(tensor) for name, tensor in inputs.items()}
        outputs = tree_leaves(result)
        got = [[output] if row.whole else sequences_of(output) for output in outputs]
        wanted = _loop(row, form, self.references, self.dtype, outputs)
        assert all(len(parts) == len(wanted) for parts in got), self.label
        self.loss, self.wanted_loss = [], []
        for b, parts in enumerate(wanted):
            assert len(parts) == len(got), self.label
            for pieces, want in zip(got, parts):
                self._compare(pieces[b], want)

    def _compare(self, got, want):
        if want.dtype == torch.float64:
            assert got.dtype == self.dtype, self.label
        else:
            assert got.dtype == want.dtype, self.label
        precision = max(got.dtype, self.dtype, key=_coarseness) if got.is_floating_point() else None
        assert_matches(got, want, precision, self.label)
        if want.requires_grad and torch.is_grad_enabled():
            seed = random(want.shape, got.dtype)
            self.loss.append((got * seed.to(got.device)).sum())
            self.wanted_loss.append((want * seed).sum())
            self.precision = precision

    def check_gradients(self):
        if not self.loss:
            return
        torch.autograd.backward(self.wanted_loss)
        for name, tensor in self.inputs.items():
            got, want = (
                torch.zeros_like(t) if t.grad is None else t.grad for t in (tensor, self.references[name])
            )
            assert_matches(got, want, self.precision, f"{self.label}: gradient of {name}")


def _coarseness(dtype):
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0


def check_rows(rows, form, dtype, device, wrap=lambda fn: fn, edit=None):
    """All rows go through one call of the wrapped function, each with inputs of its own."""
    rows = [row for row in rows if applies(row, form, dtype)]
    forms = [form_for(row, form) for row in rows]
    inputs = [make_inputs(own, dtype, device, edit) for own in forms]
    layouts = {own: own.layout(device) for own in forms}

    def run(inputs, layouts):
        return [
            on_njts(row, own, given, *layout) for row, own, given, layout in zip(rows, forms, inputs, layouts)
        ]

    results = wrap(run)(inputs, [layouts[own] for own in forms])
    comparisons = [Comparison(*parts) for parts in zip(rows, forms, inputs, results)]
    if losses := [loss for comparison in comparisons for loss in comparison.loss]:
        torch.autograd.backward(losses)
    for comparison in comparisons:
        comparison.check_gradients()
    return len(rows)
