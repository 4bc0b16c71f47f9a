"""One causal layer, with room for a test's own code before and after it."""

import torch
import torch.nn.functional as F
from torch import nn

D = 16


class Decoder(nn.Module):
    def __init__(self, before=None, after=None, classes=50):
        super().__init__()
        self.words, self.projection, self.other = nn.Embedding(50, D), nn.Linear(D, 3 * D), nn.Linear(D, D)
        self.head, self.before, self.after = nn.Linear(D, classes), before, after
        self.register_buffer("by_position", torch.randn(20, classes))

    def forward(self, ids, attention_mask, labels, extra=None):
        x = self.before(self, self.words(ids), extra) if self.before else self.words(ids)
        at = torch.arange(ids.shape[1], device=ids.device)
        seen = attention_mask.bool()[:, None, None] & (at[:, None] >= at)
        x = x + F.scaled_dot_product_attention(*self.projection(x)[:, None].chunk(3, -1), seen)[:, 0]
        return (
            self.after(self, x, labels) if self.after else (self.head(x) * attention_mask[..., None]).sum(1)
        )


def batch(common=0, **more):
    """The first `common` tokens of all rows are the same."""
    mask = (torch.arange(20) < torch.tensor([14, 20, 17, 12, 19])[:, None]).long()
    ids = torch.randint(1, 50, mask.shape)
    ids[:, :common] = ids[0, :common]
    return {
        "ids": ids * mask,
        "attention_mask": mask,
        "labels": ids.where(mask.cumsum(1) * mask > 6, -100),
    } | more


def loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Clipped(torch.autograd.Function):
    """Its gradient is not linear in the one that it is given."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.005, 0.005)
