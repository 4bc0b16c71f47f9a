"""Attention as a loop over sequences in float64, and inputs for it."""

import dataclasses
import itertools

import torch
from torch.testing import assert_close

# Results are of size 1 or so. In 16 bits the weights and the result are each rounded once.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclasses.dataclass
class Layout:
    """Sequences of these lengths, with `before` rows ahead of them, `gap` after each, and `after` more."""

    sizes: list
    before: int = 0
    gap: int = 0
    after: int = 0
    dtype: torch.dtype = torch.int64

    @property
    def starts(self):
        return list(itertools.accumulate((size + self.gap for size in self.sizes), initial=self.before))

    @property
    def slices(self):
        return [slice(start, start + size) for start, size in zip(self.starts, self.sizes)]

    def tensors(self, device):
        lengths = torch.tensor(self.sizes, dtype=self.dtype, device=device) if self.gap else None
        return torch.tensor(self.starts, dtype=self.dtype, device=device), lengths

    def values(self, *shape, dtype=torch.float32, device="cpu"):
        """Random rows, and NaN outside the sequences."""
        values = torch.randn(self.starts[-1] + self.after, *shape, dtype=torch.float64)
        inside = torch.zeros(len(values), dtype=torch.bool)
        for rows in self.slices:
            inside[rows] = True
        values[~inside] = torch.nan
        return values.to(dtype).to(device).requires_grad_()


def loop(query, key, value, queries, keys, is_causal=False, scale=None, kept=None):
    """`kept(rows, count)` gives dropout's factors, (heads, rows, count), for a slice of query rows."""
    query, key, value = (x.cpu().double() for x in (query, key, value))
    scale = query.shape[2] ** -0.5 if scale is None else scale
    shared = torch.arange(query.shape[1]) // (query.shape[1] // key.shape[1])
    out = query.new_zeros(*query.shape[:2], value.shape[2]) + sum(x[:0].sum() for x in (query, key, value))
    for rows, columns in zip(queries.slices, keys.slices, strict=True):
        scores = torch.einsum("ihd,jhd->hij", query[rows], key[columns][:, shared]) * scale
        if is_causal:
            scores = scores.masked_fill(torch.ones(scores.shape[1:], dtype=torch.bool).triu(1), -torch.inf)
        weights = scores.softmax(-1)
        if kept is not None:
            weights = weights * kept(rows, scores.shape[2])
        out[rows] = torch.einsum("hij,jhd->ihd", weights, value[columns][:, shared])
    return out


def assert_same(got, want, leaves, grad_out=None, tolerance=None):
    """Compare two results, and their gradients."""
    tolerance = tolerance or TOLERANCE[got.dtype]
    grad_out = torch.randn_like(got) if grad_out is None else grad_out.detach()
    results = [got, *torch.autograd.grad(got, leaves, grad_out)]
    expected = [want, *torch.autograd.grad(want, leaves, grad_out.cpu().to(want.dtype))]
    assert_close(
        [x.cpu().double() for x in results],
        [x.cpu().double() for x in expected],
        atol=tolerance,
        rtol=tolerance,
    )
