"""Compiled code against the same code in eager mode on the CPU, where it runs ATen's kernels."""

import contextlib
import logging

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_nt._plugin import decisions

REPLACED = ("segment_reduce", "embedding_bag", "repeat_interleave", "bag_sum")


def stock_calls(target):
    return [name for name in target.fallbacks() if any(op in name for op in REPLACED)]


def check(target, cases, run=None, tolerance=1e-5, **options):
    """`cases` maps a name to (function, *operands). They share one graph, which is quicker to build."""

    def run_all(operands):
        return [function(*given) for (function, *_), given in zip(cases.values(), operands)]

    def placed(device, dtype=None):
        def move(x):
            moved = x.detach().to(device, dtype if x.is_floating_point() else None, copy=True)
            return moved.requires_grad_(x.requires_grad)

        return tree_map_only(torch.Tensor, move, [given for _, *given in cases.values()])

    ours, theirs = placed(target.device), placed("cpu", torch.float64)
    run = run or target.compile(run_all, **options)
    results = run(ours), run_all(theirs)
    pairs = [(name, got, want) for name, got, want in zip(cases, *results)]
    if trained := [(got, want) for _, got, want in pairs if want.requires_grad]:
        seeds = [torch.randn(want.shape).to(got.dtype) for got, want in trained]
        for side in zip(*trained):
            torch.autograd.backward(side, [seed.to(x) for seed, x in zip(seeds, side)])
        for name, *operands in zip(cases, ours, theirs):
            leaves = zip(*map(tree_leaves, operands))
            pairs += [
                (f"{name}, gradient", a.grad, b.grad)
                for a, b in leaves
                if getattr(b, "grad", None) is not None
            ]
    for name, got, want in pairs:
        assert_close(
            got.cpu(),
            want.to(got.dtype) if want.is_floating_point() else want,
            atol=tolerance,
            rtol=tolerance,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    return run


@contextlib.contextmanager
def declined():
    """Collects the reason for each op that stays on stock."""
    reasons, handler, level = [], logging.Handler(), decisions.log.level
    handler.emit = lambda record: record.decision.lowered or reasons.append(record.decision.reason)
    decisions.log.addHandler(handler)
    decisions.log.setLevel(logging.INFO)
    try:
        yield reasons
    finally:
        decisions.log.removeHandler(handler)
        decisions.log.setLevel(level)


def trained(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()
