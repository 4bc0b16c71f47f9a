"""Train a generative recommender of the HSTU kind on jagged histories, with programmable attention.

Each user is one sequence: the items of their history, and then some candidates to rank. Weights are the SiLU of
the scores, with no softmax, and the scores get a learned bias for the distance in positions and for the gap in
time. History is causal. A candidate sees the whole history and itself, but no other candidate.

The data is made up: a user clicks a candidate of the genre that they have been looking at in the last hour.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from inductor_nt import ops

ITEMS, GENRES, CANDIDATES = 256, 8, 8
DISTANCES, GAPS = 64, 32  # The sizes of the two tables of biases.
TYPICAL_LENGTH = 32  # Sums of weights are divided by this. A batch's longest would tie its users together.


class Batch(NamedTuple):
    items: Tensor  # (N,)
    times: Tensor  # (N,), in seconds
    offsets: Tensor  # (B + 1,)
    history: Tensor  # (B,): how many of each user's rows come before the candidates
    clicked: Tensor  # (B, CANDIDATES)


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm, self.inner_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.out = nn.Linear(width, 4 * width), nn.Linear(width, width)
        self.by_distance = nn.Parameter(0.02 * torch.randn(heads, DISTANCES))
        self.by_gap = nn.Parameter(0.02 * torch.randn(heads, GAPS))

    def weight(self, score: Tensor, head: Tensor, distance: Tensor, gap: Tensor) -> Tensor:
        """It takes scalars for the kernel, and whole matrices for the padded formula."""
        bucket = torch.log2(gap.abs() + 1.5).int().clamp(0, GAPS - 1)
        bias = self.by_distance[head, distance.clamp(0, DISTANCES - 1)] + self.by_gap[head, bucket]
        return F.silu(score + bias) / TYPICAL_LENGTH

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            start = batch.offsets[b]
            return self.weight(score, h, i - j, batch.times[start + i] - batch.times[start + j])

        def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (j < batch.history[b]) | (i == j)

        return ops.attention(
            q, k, v, batch.offsets, is_causal=True, softmax=False, score_mod=score_mod, mask_mod=mask_mod
        )

    def attend_padded(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """On (B, S, heads, D), with `batch.times` padded too."""
        at = torch.arange(q.shape[1], device=q.device)
        distance, gap = at[:, None] - at, batch.times[:, None, :, None] - batch.times[:, None, None, :]
        scores = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
        weights = self.weight(scores, torch.arange(self.heads, device=q.device)[:, None, None], distance, gap)
        seen = (distance >= 0) & ((at < batch.history[:, None, None, None]) | (distance == 0))
        return torch.einsum("bhij,bjhd->bihd", weights * seen, v)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        gate, *qkv = F.silu(self.project(self.norm(x))).chunk(4, -1)
        attend = self.attend if x.dim() == 2 else self.attend_padded
        attended = attend(*(part.unflatten(-1, (self.heads, -1)) for part in qkv), batch)  # type: ignore[call-arg]
        return x + self.out(gate * self.inner_norm(attended.flatten(-2)))


class Recommender(nn.Module):
    def __init__(self, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.items = nn.Embedding(ITEMS, width)
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(layers))
        self.head = nn.Linear(width, 1)

    def forward(self, batch: Batch) -> Tensor:
        """The loss, of a jagged batch or a padded one."""
        x = self.items(batch.items)
        for layer in self.layers:
            x = layer(x, batch)
        places = batch.history[:, None] + torch.arange(CANDIDATES, device=x.device)
        scores = self.head(x).squeeze(-1)
        logits = scores[batch.offsets[:-1, None] + places] if x.dim() == 2 else scores.gather(1, places)
        return F.binary_cross_entropy_with_logits(logits, batch.clicked)


def draw_batch(users: int, longest: int, device: torch.device) -> Batch:
    history = torch.empty(users).log_normal_(0, 0.9).mul(longest / 8).long().clamp(1, longest)
    offsets = F.pad((history + CANDIDATES).cumsum(0), (1, 0))
    user, position = ops.row_ids(offsets), ops.positions(offsets)
    age = (history[user] - position).clamp(min=0)  # 0 for a candidate.
    # The last session is a few items a minute apart, and all before it lies days back.
    is_recent = age <= torch.randint(2, 9, (users,))[user]
    times = 1_700_000_000 - age * torch.where(is_recent, 60, 86_400)
    favourite = torch.randint(GENRES, (users,))[user]
    follows = is_recent & ((age > 0) | (torch.rand(len(user)) < 0.4))
    genre = torch.where(follows, favourite, torch.randint(GENRES, user.shape))
    items = genre + GENRES * torch.randint(ITEMS // GENRES, user.shape)
    clicked = (genre == favourite)[age == 0].view(users, CANDIDATES).float()
    return Batch(*(x.to(device) for x in (items, times.int(), offsets, history, clicked)))


def padded(batch: Batch) -> Batch:
    items, times = (ops.to_padded(x, batch.offsets) for x in (batch.items, batch.times))
    return batch._replace(items=items, times=times)


def check_against_padded(model: nn.Module, compiled: nn.Module, batch: Batch) -> float:
    """The largest error in any gradient, relative to that gradient's largest entry."""
    losses = compiled(batch), model(padded(batch))
    torch.testing.assert_close(*losses)
    pairs = zip(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))
    error = max(float((got - want).abs().max() / want.abs().max()) for got, want in pairs)
    if not error < 1e-3:
        raise SystemExit(f"the gradients differ from the padded formula's by {error:.1e}")
    return error


def measure(step: Callable[[], Any], device: torch.device) -> str:
    """The time of one step, and the most memory that it holds."""
    step()
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(3):
        step()
    synchronize()
    seconds = (time.perf_counter() - start) / 3
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        step()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return f"{seconds * 1e3:8.1f} ms a step  {int(changes.cumsum(0).max()) / 2**20:8.1f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "steps": 200,
        "users": 64,
        "longest": 256,
        "width": 64,
        "heads": 2,
        "layers": 2,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--device", type=torch.device, default=torch.accelerator.current_accelerator(True) or "cpu"
    )
    parser.add_argument("--eager-padded", action="store_true", help="do not compile the padded model")
    options = parser.parse_args()

    def draw() -> Batch:
        batch = draw_batch(options.users, options.longest, options.device)
        for rows in (batch.items, batch.times):
            torch._dynamo.maybe_mark_dynamic(rows, 0)
        return batch

    torch.manual_seed(0)
    model = Recommender(options.width, options.heads, options.layers).to(options.device)
    compiled = torch.compile(model, fullgraph=True)
    print(f"Compiling for {options.device} ...", flush=True)
    error = check_against_padded(model, compiled, draw())
    print(f"Loss and gradients match the padded formula (largest error {error:.1e}).")

    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(1, options.steps + 1):
        loss = compiled(draw())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step in (1, options.steps) or step % 25 == 0:
            print(f"step {step:4d}  loss {loss:.3f}", flush=True)

    batch = draw()
    dense = padded(batch)
    other = model if options.eager_padded else torch.compile(model, fullgraph=True, dynamic=False)
    print(
        f"Forward and backward, with {batch.items.numel() / dense.items.numel():.0%} of the padded rows real:"
    )
    print("  jagged", measure(lambda: compiled(batch).backward(), options.device), flush=True)
    print("  padded", measure(lambda: other(dense).backward(), options.device))


if __name__ == "__main__":
    main()
