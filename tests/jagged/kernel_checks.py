"""Each kind of segment kernel against the per-sequence loop, for eager and compiled tests alike."""

import torch

from inductor_nt import ops

from .batches import Form, assert_matches, exact, random
from .op_table import highest

reverse_cumsum = torch.ops.inductor_nt.segment_cumsum

# name -> (the op, the same on one sequence, whether its result has a row per row)
FOLDS = {
    "sum": (ops.sum, lambda s: s.sum(0), False),
    "amin": (ops.amin, lambda s: s.amin(0) if len(s) else None, False),
    "argmax": (ops.argmax, lambda s: s.argmax(0) if len(s) else s.sum(0).long(), False),
    "logsumexp": (ops.logsumexp, lambda s: s.logsumexp(0), False),
    "softmax": (ops.softmax, lambda s: s.softmax(0), True),
    "log_softmax": (ops.log_softmax, lambda s: s.log_softmax(0), True),
    "cumsum": (ops.cumsum, lambda s: s.cumsum(0), True),
    "reverse cumsum": (
        lambda v, o, lengths: reverse_cumsum(v, o, lengths, True),
        lambda s: s.flip(0).cumsum(0).flip(0),
        True,
    ),
    "row ids": (
        lambda v, o, lengths: ops.positions(o, v.shape[0], lengths=lengths),
        lambda s: torch.arange(len(s)),
        True,
    ),
}


def check_folds(names, form, values, compiled):
    results = compiled(values, *form.layout(values.device))
    for name, got in zip(names, results, strict=True):
        _, one, per_row = FOLDS[name]
        parts = [one(rows) for rows in form.split(exact(values))]
        if per_row:
            want = form.join(parts, parts[0])
        else:
            empty = torch.full(got.shape[1:], highest(values.dtype), dtype=exact(values).dtype)
            want = torch.stack([empty if part is None else part for part in parts])
        assert_matches(got, want, values.dtype if got.is_floating_point() else None, f"{name} of {form}")


def run_folds(names):
    return lambda values, offsets, lengths: [
        FOLDS[name][0](values, offsets, lengths=lengths) for name in names
    ]


def nan_infinities_and_ties(long):
    form = Form(sizes=(3, 0, long, 2), trailing=(9,))
    values = form.values().round()
    values[0, 0], values[long - 10, 0], values[[5, long - 20], 1], values[7, 2] = (
        torch.nan,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    values[:, 3], values[3 : long - 20, 4], values[:, 5], values[6, 1] = (
        -torch.inf,
        -torch.inf,
        -1e9,
        torch.nan,
    )
    return form, values


def products(x, w, y, offsets, lengths):
    return ops.matmul(x, w, offsets, lengths=lengths), ops.contract(x, y, offsets, lengths=lengths)


def check_products(run, form, dtype, device, heads, depth, width):
    x, y = (form.values(dtype, device, (*heads, size)) / 4 for size in (depth, width))
    w = random((len(form.sizes), *heads, width, depth), dtype, device).mT
    product, contraction = run(x, w, y, *form.layout(device))
    lefts, rights = form.split(exact(x)), form.split(exact(y))
    parts = [torch.einsum("n...k,...ke->n...e", rows, matrix) for rows, matrix in zip(lefts, exact(w))]
    assert_matches(product, form.join(parts, parts[0]))
    assert_matches(
        contraction,
        torch.stack([torch.einsum("n...k,n...e->...ke", *pair) for pair in zip(lefts, rights)]),
    )
