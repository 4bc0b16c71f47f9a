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


def loop(query, key, value, queries, keys, scale=None, kept=None, softmax=True, return_lse=False, **options):
    """`kept(rows, count)` gives dropout's factors, (heads, rows, count), for a slice of query rows."""
    query, key, value = (x.cpu().double() for x in (query, key, value))
    scale = query.shape[2] ** -0.5 if scale is None else scale
    shared = torch.arange(query.shape[1]) // (query.shape[1] // key.shape[1])
    nothing = sum(x[:0].sum() for x in (query, key, value))
    out, lse = query.new_zeros(*query.shape[:2], value.shape[2]) + nothing, query.new_zeros(query.shape[:2])
    for b, (rows, columns) in enumerate(zip(queries.slices, keys.slices, strict=True)):
        scores = torch.einsum("ihd,jhd->hij", query[rows], key[columns][:, shared]) * scale
        scores, seen = modified(scores, b, **options)
        weights = scores.masked_fill(~seen, 0)
        if softmax:
            is_blind = ~(seen & (scores != -torch.inf)).any(-1, keepdim=True)
            scores = scores.masked_fill(~seen, -torch.inf).masked_fill(is_blind, 0)
            weights = scores.softmax(-1).masked_fill(is_blind, 0)
            lse[rows] = scores.logsumexp(-1).masked_fill(is_blind[..., 0], -torch.inf).T
        if kept is not None:
            weights = weights * kept(rows, scores.shape[2])
        out[rows] = torch.einsum("hij,jhd->ihd", weights, value[columns][:, shared])
    return (out, lse) if return_lse else out


def modified(
    scores,
    b,
    is_causal=False,
    attn_mask=None,
    score_mod=None,
    mask_mod=None,
    window=(None, None),
    align="start",
):
    """One sequence's (heads, queries, keys) scores, and which are seen. Mods get whole grids of positions."""
    h, i, j = torch.meshgrid(*(torch.arange(size, dtype=torch.int32) for size in scores.shape), indexing="ij")
    ahead = j - i - (scores.shape[2] - scores.shape[1] if align == "end" else 0)
    seen = ahead <= 0 if is_causal else torch.ones_like(scores, dtype=torch.bool)
    if window[0] is not None:
        seen = seen & (ahead.long() >= -window[0])
    if window[1] is not None:
        seen = seen & (ahead.long() <= window[1])
    if mask_mod is not None:
        seen = seen & mask_mod(torch.full_like(h, b), h, i, j)
    if score_mod is not None:  # Only where a key is seen: elsewhere it may index out of range.
        changed = score_mod(scores[seen], torch.full_like(h, b)[seen], h[seen], i[seen], j[seen])
        scores = scores.masked_scatter(seen, changed + scores[seen] * 0)
    if attn_mask is not None:
        mask = attn_mask.cpu()[(None,) * (4 - attn_mask.dim())]
        mask = mask[b % len(mask), :, : scores.shape[1], : scores.shape[2]]
        seen = seen & (mask if mask.dtype == torch.bool else mask != -torch.inf)
        scores = scores if mask.dtype == torch.bool else scores + mask
    return scores, seen


def assert_same(got, want, leaves, grad_out=None, tolerance=None):
    """Compare two results, or two pairs of a result and an lse, and their gradients."""
    got, want = ([x] if isinstance(x, torch.Tensor) else x for x in (got, want))
    tolerance = tolerance or TOLERANCE[got[0].dtype]
    seeds = [torch.randn_like(x) for x in got]
    seeds[0] = seeds[0] if grad_out is None else grad_out.detach()

    def with_gradients(results):
        pairs = [(x, seed.to(x)) for x, seed in zip(results, seeds) if x.requires_grad]
        grads = torch.autograd.grad(
            [x for x, _ in pairs], leaves, [x for _, x in pairs], materialize_grads=True
        )
        return [x.cpu().double() for x in (*results, *grads)]

    for number, (a, b) in enumerate(zip(with_gradients(got), with_gradients(want), strict=True)):
        # Weights that are not normalised, and the gradients of small tables, are sums of many terms.
        size = max(float(b.detach().nan_to_num(0, 0, 0).square().mean().sqrt()), 1) if b.numel() else 1
        assert_close(
            a, b, atol=tolerance * size, rtol=tolerance, msg=lambda text, n=number: f"tensor {n}: {text}"
        )
