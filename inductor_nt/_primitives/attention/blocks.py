"""Attention on one dense batch of shape (sequences, heads, length, width), a bounded block of scores at a time.

PyTorch's CPU flash kernel takes a block whose mods only add to the scores or mask them. Any other is matrix
products.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._layout.dtypes import accumulator
from . import dropout
from .call import Backward
from .masks import Block, Masks
from .mods.evaluate import Evaluator
from .mods.formula import FAULT

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

_SCORES_PER_BLOCK = 1 << 19
_BIAS_PER_BLOCK = 1 << 23
_QUERIES_IN_A_WINDOW = 192  # With more to a block, too many of its scores lie outside.


class Batch:
    def __init__(self, masks: Masks, longest: Masks, starts: Tensor, *inputs: Tensor) -> None:
        """`longest` is for the longest of all sequences. Dropout depends on `starts`, each one's first query row."""
        self.call, self.formula, self.masks, self.longest, self.starts = (
            masks.call,
            masks.formula,
            masks,
            longest,
            starts,
        )
        self.inputs = query, key, _ = [x if x.stride(3) == 1 else x.contiguous() for x in inputs]
        self.wide, self.heads = accumulator(query.dtype), query.shape[1]
        self.has_flash = (
            query.is_cpu and self.call.is_plain and masks.addends is not None and key.shape[2] > 0
        )
        self.is_causal = masks.highest < key.shape[2] - 1
        is_unmasked = masks.lowest <= 1 - query.shape[2] and (masks.highest == 0 or not self.is_causal)
        self.is_one_call = self.has_flash and self.formula is None and is_unmasked

    def forward(self) -> tuple[Tensor, Tensor]:
        call = self.call
        if self.is_one_call:
            return _flash(*self.inputs, 0.0, self.is_causal, scale=call.factor)
        query, key, value = self.inputs if self.has_flash else self._widened()
        out = self.inputs[0].new_zeros((*query.shape[:3], value.shape[3]))
        lse = query.new_full(query.shape[:3], -torch.inf if call.softmax else 0, dtype=self.wide)
        for block in self._blocks(self.has_flash):
            q, k, v = block.of_queries(query), block.of_keys(key), block.of_keys(value)
            if self.has_flash:
                bias = self._bias(block)
                result, log_total = _flash(q, k, v, attn_mask=bias, scale=call.factor)
                if (log_total == 0).any():  # What it gives for a query that sees nothing.
                    log_total.masked_fill_(bias.amax(-1) == -torch.inf, -torch.inf)
            else:
                weights, log_total = self._weights(block, self._scores(block, q, k)[0])
                result = weights @ v
            block.of_queries(out).copy_(result)
            block.of_queries(lse).copy_(log_total)
        return out, lse

    def _weights(self, block: Block, scores: Tensor) -> tuple[Tensor, Tensor]:
        top = scores.amax(-1, keepdim=True)
        if self.call.softmax:
            weights = (scores - top.masked_fill_(top == -torch.inf, 0)).exp_()
            total = weights.sum(-1, keepdim=True)
            weights, log_total = weights.div_(total.clamp(min=1)), total.log_().add_(top)
        else:
            weights, log_total = scores, top.masked_fill_(top != FAULT, 0)
        return weights * self._kept(block) if self.call.dropout_p else weights, log_total[..., 0]

    def backward(self, given: Backward, targets: dict[int, Tensor]) -> tuple[Tensor, ...]:
        """Adds the gradients of captured tensors to `targets`."""
        has_flash = self.has_flash and given.grad_lse is None and not targets
        if has_flash and self.is_one_call:
            results = given.out, given.lse, 0.0, self.is_causal
            return _flash_backward(given.grad_out, *self.inputs, *results, scale=self.call.factor)
        query, key, value = inputs = self.inputs if has_flash else self._widened()
        grads = [x.new_zeros(x.shape, dtype=self.wide) for x in inputs]
        lse = given.lse.masked_fill(given.lse == -torch.inf, 0)
        for block in self._blocks(has_flash):
            q, k, v = block.of_queries(query), block.of_keys(key), block.of_keys(value)
            g, out, log_total = (block.of_queries(x) for x in (given.grad_out, given.out, lse))
            if has_flash:
                options = {"attn_mask": self._bias(block), "scale": self.call.factor}
                parts = _flash_backward(g, q, k, v, out, log_total, 0.0, False, **options)
            else:
                g = g.to(self.wide)
                mean = (g * out).sum(-1)
                if given.grad_lse is not None:
                    mean -= block.of_queries(given.grad_lse)
                parts = self._gradients(block, q, k, v, g, log_total[..., None], mean[..., None], targets)
            for part, into in zip(parts, (block.of_queries(grads[0]), *map(block.of_keys, grads[1:]))):
                into += part
        if key.shape[1] != self.inputs[1].shape[1]:
            grads[1:] = (x.unflatten(1, (self.inputs[1].shape[1], -1)).sum(2) for x in grads[1:])
        return tuple(x.to(self.inputs[0].dtype) for x in grads)

    def _gradients(
        self,
        block: Block,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        log_total: Tensor,
        mean: Tensor,
        targets: dict[int, Tensor],
    ) -> tuple[Tensor, Tensor, Tensor]:
        scores, seen, evaluate = self._scores(block, q, k)
        weights = used = (scores - log_total).exp_() if self.call.softmax else scores
        grad = g @ v.mT
        if self.call.dropout_p:
            kept = self._kept(block)
            grad, used = grad.mul_(kept), kept.mul_(weights)
        if self.call.softmax:
            grad = grad.sub_(mean).mul_(weights)

        def where_seen(x: Tensor) -> Tensor:
            return (x if seen is None else torch.where(seen, x, 0)).expand_as(scores)

        if self.formula is not None:
            evaluate.variables["grad"] = grad
            for load, part in self.formula.contributions:
                if load.value in targets:
                    evaluate.add_to(targets[load.value], load, where_seen(evaluate(part)))
            grad = evaluate(self.formula.grad_score)
        # A weight of 0 has already made the gradient 0.
        grad = grad if self.call.softmax and self.masks.addends is not None else where_seen(grad)
        return (grad @ k).mul_(self.call.factor), (grad.mT @ q).mul_(self.call.factor), used.mT @ g

    def _widened(self) -> list[Tensor]:
        """The inputs in the accumulator's dtype, with one key and value head per query head."""
        return [x.to(self.wide).repeat_interleave(self.heads // x.shape[1], 1) for x in self.inputs]

    def _blocks(self, for_flash: bool) -> Iterator[Block]:
        """Each with the keys that its queries can see, if there are any."""
        (sequences, _, queries, _), keys = self.inputs[0].shape, self.inputs[1].shape[2]
        most = (_BIAS_PER_BLOCK if for_flash else _SCORES_PER_BLOCK) // self.heads
        span = max(min(keys, self.masks.highest - self.masks.lowest + _QUERIES_IN_A_WINDOW), 1)
        rows = min(queries, max(most // span, 16), _QUERIES_IN_A_WINDOW if self.masks.has_window else queries)
        batch = max(most // (span * rows), 1)
        for first in range(0, sequences, batch):
            for row in range(0, queries, rows):
                end = min(row + rows, queries)
                seen = slice(max(row + self.masks.lowest, 0), min(end + self.masks.highest, keys))
                if seen.start < seen.stop:
                    yield Block(slice(first, first + batch), slice(row, end), seen)

    def _bias(self, block: Block) -> Tensor:
        shared = self.longest.shared_bias
        return self.masks.bias(block) if shared is None else shared[:, :, block.queries, block.keys]

    def _scores(self, block: Block, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | None, Evaluator]:
        """Modified and masked."""
        evaluate = self.masks.evaluator(block)
        scores = evaluate.variables["score"] = (q * self.call.factor) @ k.mT
        if self.formula is not None:
            scores = evaluate(self.formula.score).expand_as(scores)
        if (seen := self.masks.seen(block, evaluate)) is not None:
            scores = torch.where(seen, scores, -torch.inf if self.call.softmax else 0)
        return scores, seen, evaluate

    def _kept(self, block: Block) -> Tensor:
        assert self.call.seed is not None
        positions = torch.arange(block.queries.start, block.queries.stop, device=self.starts.device)
        rows = self.starts[block.sequences, None] + positions
        return dropout.weights(
            self.call.seed,
            self.call.dropout_p,
            rows,
            self.heads,
            block.keys.stop,
            self.wide,
            block.keys.start,
        )
