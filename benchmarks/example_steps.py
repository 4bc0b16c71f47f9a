"""One step of each example model, as jagged code and as padded code."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Step(NamedTuple):
    run: Callable[[], Tensor]
    expected: Callable[
        [], Tensor
    ]  # What the first run returns, from uncompiled code and one sequence at a time.


def transformer(device: torch.device, padded: bool) -> Step:
    from examples import transformer as example

    size, width = (256, 512) if device.type == "cuda" else (32, 128)
    paragraphs = example.read_paragraphs(None, "utf-8", 1024)
    batches = list(itertools.islice(example.shuffled_batches(paragraphs, size, size), 4))
    model = example.Transformer(width, width // 64, 2, 1024).to(device)
    trainer = example.Trainer(model, device)
    ready = itertools.cycle([example.collate(batch, device, padded) for batch in batches])

    def expected() -> Tensor:
        inputs = [(text[None], targets, torch.tensor([part])) for text, targets, part in batches[0]]
        sums = torch.stack([model(*(x.to(device) for x in one)) for one in inputs]).sum(0)
        return sums[0] / example.count_bytes(batches[0]) + sums[1] / size

    return Step(lambda: trainer.step(next(ready)), expected)


def target_attention(device: torch.device, padded: bool) -> Step:
    from examples import target_attention as example

    class Padded(example.TargetAttention):
        def forward(self, history: Tensor, candidate: Tensor) -> Tensor:
            seen, query, keep = (
                self.items(history.clamp(min=0)),
                self.items(candidate),
                history[..., None] >= 0,
            )
            weights = (seen * query[:, None]).sum(-1, keepdim=True).masked_fill(~keep, -1e30).softmax(1)
            interest = (seen * weights * keep).sum(1)
            return self.head(torch.cat([interest, query, interest * query], -1)).squeeze(-1)

    model = (Padded if padded else example.TargetAttention)().to(device)
    untrained, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, dynamic=True)
    optimiser = torch.optim.Adam(model.parameters(), lr=2e-2)
    batches = [example.draw_batch(device) for _ in range(4)]
    rows = [batch.history.unbind() for batch in batches]
    if padded:
        pad = torch.nn.utils.rnn.pad_sequence
        batches = [batch._replace(history=pad(own, True, -1)) for batch, own in zip(batches, rows)]
    ready = itertools.cycle(batches)

    def run() -> Tensor:
        batch = next(ready)
        logits = compiled(batch.history, batch.candidate)
        optimiser.zero_grad()
        F.binary_cross_entropy_with_logits(logits, batch.clicked).backward()
        optimiser.step()
        return logits.detach()

    users = zip(rows[0], batches[0].candidate)
    return Step(run, lambda: torch.cat([untrained(items[None], item[None]) for items, item in users]))


def sentence_embeddings(device: torch.device, padded: bool) -> Step:
    """The shape of all-MiniLM-L6-v2, with random weights and tokens, so that nothing is downloaded."""
    from transformers import BertConfig, BertModel

    import inductor_nt
    from examples import sentence_embeddings as example

    bert = (
        BertModel(BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)).eval().to(device)
    )
    lengths = torch.empty(256 if device.type == "cuda" else 32).log_normal_(3.3, 0.6).clamp(2, 256).long()
    rows = [torch.randint(1000, (length,)) for length in lengths.tolist()]
    model, plain = example.Encoder(bert).eval(), example.Encoder(bert).eval()
    compiled = torch.compile(model, dynamic=True) if padded else inductor_nt.unpad(model, mask="mask")
    inputs = example.collate(rows, device)
    return Step(
        torch.no_grad()(lambda: compiled(*inputs)),
        lambda: torch.cat([plain(*example.collate([row], device)) for row in rows]),
    )


def kv_cache(device: torch.device, padded: bool) -> Step:
    from examples import kv_cache as example

    capacity, dtype = (65536, torch.float8_e4m3fn) if device.type == "cuda" else (2048, torch.bfloat16)
    head = example.HEADS, example.HEAD_SIZE
    cache = torch.zeros(example.LAYERS, 2, example.BATCH, capacity, *head, dtype=dtype, device=device)
    offsets = torch.arange(example.BATCH + 1, device=device) * 2
    qkv = torch.randn(example.LAYERS, 3, 2 * example.BATCH, *head, device=device)
    compiled = torch.compile(example.step, fullgraph=True)

    def step(function: Callable[..., Tensor], cache: Tensor) -> Tensor:
        return function(example.append_with_indexing, cache, offsets[1:].clone(), qkv, offsets)

    return Step(lambda: step(compiled, cache), lambda: step(example.step, torch.zeros_like(cache)))
