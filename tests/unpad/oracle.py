"""An unpadded model against the padded one."""

import copy
import warnings
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

import inductor_nt
from inductor_nt._unpad.api import unpadded_in

LENGTHS = (3, 11, 6, 2, 4)


def make_mask(side, lengths=LENGTHS, width=None):
    mask = torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]
    if side == "gaps":
        mask = mask[:, torch.randperm(mask.shape[1], generator=torch.Generator().manual_seed(0))]
    return (mask.flip(1) if side == "left" else mask).long()


def cases(every, quick):
    """Parameters of which only the `quick` ones are in `make test`."""
    return [
        pytest.param(case, marks=[] if case in quick else pytest.mark.full, id=str(case)) for case in every
    ]


class Outcome(NamedTuple):
    share: float  # Of the padded model's matmul work, what ran packed.
    reasons: list[str]


class Pair:
    """A model and its unpadded copy."""

    def __init__(self, model, mask="attention_mask", tolerance=1e-4, **options):
        self.padded, self.tolerance = model, tolerance
        self.ours = inductor_nt.unpad(copy.deepcopy(model), mask, **{"backend": "eager"} | options)
        self.runner = unpadded_in(self.ours).runner(unpadded_in(self.ours).options)

    def check(self, args, kwargs, real):
        """`real` picks, from what the model returns, all that must match. Gradients must match too."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            want = tree_leaves(real(self.padded(*args, **kwargs)))
            result, call = self.runner.observe(args, kwargs)
        got = tree_leaves(real(result))
        assert all(type(x) is torch.Tensor and x.isfinite().all() for x in got)
        self._assert_close(got, want)
        if any(x.requires_grad for x in want):
            inputs = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
            self._assert_close(_gradients(self.ours, inputs, got), _gradients(self.padded, inputs, want))
        return Outcome(call.packed_share(), [note.reason for note in call.notes])

    def _assert_close(self, got, want):
        assert len(got) == len(want) > 0
        scale = max([1.0, *(float(x.detach().abs().max()) for x in want if x.numel())])
        for ours, theirs in zip(got, want):
            torch.testing.assert_close(ours, theirs, rtol=self.tolerance, atol=self.tolerance * scale / 10)


def _gradients(model, inputs, results):
    generator = torch.Generator().manual_seed(0)
    loss = sum(
        (x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in results if x.requires_grad
    )
    leaves = [*inputs, *(weight for weight in model.parameters() if weight.requires_grad)]
    return torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
