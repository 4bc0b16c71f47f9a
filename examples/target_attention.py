"""Train a recommender that attends over each user's history, in stock PyTorch plus one import.

The model scores every item of a history against the candidate, takes a softmax over the history, and pools
it. The data is made up: a user clicks a candidate when their history holds an item of its genre. Averaging
the history would drown that one item, so the model has to learn where to look.
"""

from __future__ import annotations

import argparse
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.utils import counters

import inductor_nt  # noqa: F401

ITEMS, GENRES, LONGEST = 512, 32, 400


class TargetAttention(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.items = nn.Embedding(ITEMS, width)
        nn.init.normal_(self.items.weight, std=0.3)
        self.head = nn.Sequential(nn.Linear(3 * width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, history: Tensor, candidate: Tensor) -> Tensor:
        """`history` is (B, j) and jagged. The same code takes one user's history as a dense (1, length)."""
        seen, query = self.items(history), self.items(candidate)
        weights = (seen * query[:, None]).sum(-1, keepdim=True).softmax(1)
        interest = (seen * weights).sum(1)
        return self.head(torch.cat([interest, query, interest * query], -1)).squeeze(-1)


class Batch(NamedTuple):
    history: Tensor
    candidate: Tensor
    clicked: Tensor


def draw_batch(device: torch.device) -> Batch:
    """Batches differ in size and in their shortest history, which may be empty."""
    users, shortest = int(torch.randint(384, 640, ())), int(torch.randint(4, ()))
    lengths = torch.empty(users).log_normal_(2.7, 1.0).long().clamp(shortest, LONGEST)
    items, candidate = torch.randint(ITEMS, (int(lengths.sum()),)), torch.randint(ITEMS, (users,))
    user = torch.repeat_interleave(lengths)
    clicked = torch.zeros(users).index_fill_(0, user[items % GENRES == candidate[user] % GENRES], 1)
    history = torch.nested.nested_tensor(
        list(items.split(lengths.tolist())), layout=torch.jagged, device=device
    )
    return Batch(history, candidate.to(device), clicked.to(device))


def check_against_loop(model: nn.Module, compiled: nn.Module, batch: Batch) -> float:
    """The largest error in any gradient, relative to that gradient's largest entry."""
    parameters = list(model.parameters())
    one_by_one = [
        model(items[None], item[None]) for items, item in zip(batch.history.unbind(), batch.candidate)
    ]
    losses = [
        F.binary_cross_entropy_with_logits(logits, batch.clicked)
        for logits in (compiled(batch.history, batch.candidate), torch.cat(one_by_one))
    ]
    torch.testing.assert_close(*losses)
    pairs = zip(*(torch.autograd.grad(loss, parameters) for loss in losses))
    error = max(float((got - want).abs().max() / want.abs().max()) for got, want in pairs)
    if not error < 1e-3:
        raise SystemExit(f"the gradients differ from the per-user loop by {error:.1e}")
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument(
        "--device", type=torch.device, default=torch.accelerator.current_accelerator(True) or "cpu"
    )
    options = parser.parse_args()

    torch.manual_seed(0)
    model = TargetAttention().to(options.device)
    compiled = torch.compile(model, fullgraph=True)
    optimiser = torch.optim.Adam(model.parameters(), lr=2e-2)
    print(f"Compiling for {options.device} ...", flush=True)
    error = check_against_loop(model, compiled, draw_batch(options.device))
    print(f"Loss and gradients match the per-user loop (largest error {error:.1e}).")

    start = time.perf_counter()
    for step in range(1, options.steps + 1):
        batch = draw_batch(options.device)
        logits = compiled(batch.history, batch.candidate)
        loss = F.binary_cross_entropy_with_logits(logits, batch.clicked)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step in (1, options.steps) or step % 50 == 0:
            accuracy = ((logits > 0) == batch.clicked).float().mean()
            print(
                f"step {step:4d}  loss {loss:.3f}  accuracy {accuracy:.0%}  {time.perf_counter() - start:.0f} s",
                flush=True,
            )
    print(f"Compilations: {counters['stats']['unique_graphs']}")


if __name__ == "__main__":
    main()
