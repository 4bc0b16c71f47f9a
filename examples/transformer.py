"""Train a causal transformer on paragraphs of text without padding, and compare it with the padded model.

    python examples/transformer.py [--text FILE]
    torchrun --nproc-per-node 2 examples/transformer.py

The model reads bytes. It predicts each next byte and, from the mean over a paragraph, which part of the text
the paragraph comes from. Apart from one import, everything here is stock PyTorch.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import inductor_nt  # noqa: F401

PADDING = 0  # No text holds this byte.
PARTS = 8


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        projections = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (h.unflatten(-1, (self.heads, -1)).transpose(1, 2) for h in projections)
        # Padding comes last, so the causal mask hides it too: the padded model keeps its fastest kernel.
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(h.transpose(1, 2).flatten(-2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """Takes (B, j) jagged tensors or (B, S) padded ones."""

    def __init__(self, width: int, heads: int, layers: int, max_length: int) -> None:
        super().__init__()
        self.byte = nn.Embedding(256, width, padding_idx=PADDING)
        self.position = nn.Embedding(max_length, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width))
        self.next_byte = nn.Linear(width, 256)
        self.part = nn.Linear(width, PARTS)

    def forward(self, text: Tensor, targets: Tensor, parts: Tensor) -> Tensor:
        """The loss summed over the bytes, and the loss summed over the paragraphs."""
        positions = torch.ones_like(text if text.is_nested else text[:1]).cumsum(1) - 1
        x = self.blocks(self.byte(text) + self.position(positions))
        if x.is_nested:
            rows, pooled = x.values(), x.mean(1)
        else:
            keep = (text != PADDING).unsqueeze(-1)
            rows, pooled = x.flatten(0, 1), (x * keep).sum(1) / keep.sum(1)
        byte_loss = F.cross_entropy(self.next_byte(rows), targets, ignore_index=PADDING, reduction="sum")
        return torch.stack([byte_loss, F.cross_entropy(self.part(pooled), parts, reduction="sum")])


class Paragraph(NamedTuple):
    text: Tensor
    targets: Tensor
    part: int


class Batch(NamedTuple):
    inputs: list[Tensor]  # This process's share of the paragraphs.
    weights: Tensor  # Turns the model's two sums into means over all processes.


def collate(paragraphs: list[Paragraph], device: torch.device, padded: bool) -> Batch:
    rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    text, targets, parts = map(list, zip(*paragraphs[rank::processes]))
    if padded:
        inputs = pad_sequence(text, True, PADDING), pad_sequence(targets, True, PADDING).flatten().clone()
    else:
        inputs = torch.nested.nested_tensor(text, layout=torch.jagged, device=device), torch.cat(targets)
    # DistributedDataParallel averages over processes, which hold different numbers of bytes.
    weights = torch.tensor([processes / count_bytes(paragraphs), processes / len(paragraphs)], device=device)
    return Batch([x.to(device) for x in (*inputs, torch.tensor(parts))], weights)


def count_bytes(paragraphs: list[Paragraph]) -> int:
    return sum(len(paragraph.text) for paragraph in paragraphs)


def read_paragraphs(path: Path | None, encoding: str, max_length: int) -> list[Paragraph]:
    """Blank lines separate paragraphs. In a text that has none, each line is one."""
    if path is None:
        from pydoc_data.topics import topics

        text = "\n\n".join(topics.values())
    else:
        try:
            text = path.read_text(encoding).removeprefix("\ufeff").strip()
        except (OSError, LookupError) as error:
            sys.exit(f"cannot read {path}: {error}")
        except UnicodeError as error:
            sys.exit(f"{path} is not {encoding} text ({error}); name its encoding with --encoding")
        if "\0" in text:
            sys.exit(f"{path} holds NUL characters; if it is UTF-16 text, name its encoding with --encoding")
    pieces = re.split(r"\n\s*\n", text)
    pieces = text.split("\n") if len(pieces) == 1 else pieces
    encoded = [" ".join(piece.split()).encode() for piece in pieces if piece.strip()]
    paragraphs = []
    for index, piece in enumerate(encoded):
        data = torch.tensor(list((piece + b"\n")[: max_length + 1]))
        paragraphs.append(Paragraph(data[:-1], data[1:], index * PARTS // len(encoded)))
    return paragraphs


def shuffled_batches(paragraphs: list[Paragraph], size: int, smallest: int) -> Iterator[list[Paragraph]]:
    generator = torch.Generator().manual_seed(0)
    while True:
        for indices in torch.randperm(len(paragraphs), generator=generator).split(size):
            if len(indices) >= smallest:
                yield [paragraphs[index] for index in indices.tolist()]


class Trainer:
    """A compiled copy of a model, and its optimizer."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.device = device
        self.half = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.model = copy.deepcopy(model).to(device)
        self.run: Callable[..., Tensor] = torch.compile(self.model, fullgraph=True, dynamic=True)
        if dist.is_initialized():
            self.run = nn.parallel.DistributedDataParallel(self.run)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3, fused=True)

    def backward(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.half):
            sums = self.run(*batch.inputs)
        loss = (sums * batch.weights).sum()
        loss.backward()
        return loss.detach()

    def step(self, batch: Batch) -> Tensor:
        loss = self.backward(batch)
        self.optimizer.step()
        return loss


def mean_over_processes(loss: Tensor) -> float:
    if not dist.is_initialized():
        return loss.item()
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


def check(trainer: Trainer, paragraphs: list[Paragraph]) -> None:
    """Compare with one process that runs the uncompiled model in float64 on one paragraph at a time."""
    loss = mean_over_processes(trainer.backward(collate(paragraphs, trainer.device, padded=False)))
    device = trainer.device if trainer.device.type == "cuda" else torch.device("cpu")
    reference = copy.deepcopy(trainer.model).to(device).double()
    reference.zero_grad()
    weights = 1 / torch.tensor([count_bytes(paragraphs), len(paragraphs)], dtype=torch.float64, device=device)
    expected = 0.0
    for text, targets, part in paragraphs:
        inputs = text[None], targets, torch.tensor([part])
        term = reference(*(x.to(device) for x in inputs)) @ weights
        term.backward()
        expected += term.item()

    got, want = (
        torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).cpu().double()  # type: ignore[union-attr]
        for model in (trainer.model, reference)
    )
    errors = abs(loss - expected) / expected, float((got - want).norm() / want.norm())
    tolerance = 2e-2 if trainer.half else 1e-5
    report(f"relative error against a per-sequence loop: loss {errors[0]:.1e}, gradients {errors[1]:.1e}")
    if not all(error < tolerance for error in errors):
        sys.exit(f"the error should be below {tolerance}")


def measure(trainer: Trainer, batches: list[list[Paragraph]], padded: bool) -> tuple[float, int]:
    """Real bytes per second, and the most memory that a training step allocates."""
    ready = [collate(paragraphs, trainer.device, padded) for paragraphs in batches]
    seconds = float("inf")
    # The fastest pass counts. The first compiles, and on a GPU one garbage collection outweighs several steps.
    for _ in range(2 if trainer.device.type == "cpu" else 8):
        start = time.perf_counter()
        losses = [trainer.step(batch) for batch in ready]
        losses[-1].item()
        seconds = min(seconds, time.perf_counter() - start)

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # The profiler sees allocations on every device, the CPU included.
    trainer.optimizer.zero_grad()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        trainer.step(max(ready, key=lambda batch: len(batch.inputs[1]))).item()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())  # type: ignore[union-attr]
    sizes = (event.nbytes() for event in events if event.device_type().name.lower() == trainer.device.type)
    return sum(map(count_bytes, batches)) / seconds, max(itertools.accumulate(sizes, initial=0))


def report(message: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(message, flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="the text to learn (default: Python's own documentation)")
    add("--encoding", default="utf-8", help="the encoding of FILE (default: utf-8)")
    add("--device", choices=["cpu", "cuda", "xpu", "mps"], help="default: the best that is present")
    add("--steps", type=positive, default=50, help="default: 50")
    add("--batch", type=positive, help="paragraphs per step and process (default: 256 on CUDA, else 32)")
    add("--width", type=positive, help="default: 512 on CUDA, else 128")
    add("--heads", type=positive, help="default: one per 64 of the width")
    add("--layers", type=positive, default=2, help="default: 2")
    add("--max-length", type=positive, default=1024, help="longer paragraphs are cut (default: 1024)")
    add("--no-comparison", action="store_true", help="leave out the timing against the padded model")
    args = parser.parse_args()
    best = torch.accelerator.current_accelerator(check_available=True)
    args.device = args.device or ("cpu" if best is None else best.type)
    if not torch.get_device_module(args.device).is_available():
        parser.error(f"there is no {args.device} device")
    args.batch = args.batch or (256 if args.device == "cuda" else 32)
    args.width = args.width or (512 if args.device == "cuda" else 128)
    args.heads = args.heads or max(args.width // 64, 1)
    if args.width % args.heads:
        parser.error(f"--heads ({args.heads}) must divide --width ({args.width})")
    return args


def main() -> None:
    args = parse_arguments()
    device, processes = torch.device(args.device), int(os.environ.get("WORLD_SIZE", 1))
    paragraphs = read_paragraphs(args.text, args.encoding, args.max_length)
    # A batch of one would be compiled apart, so an epoch's last batch is dropped if it is that small.
    smallest = min(args.batch, 2) * processes
    if len(paragraphs) < smallest:
        sys.exit(f"the text has {len(paragraphs)} paragraphs, and training needs {smallest} or more")
    if dist.is_available() and dist.is_torchelastic_launched():
        if device.type in ("cuda", "xpu"):
            torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(dist.get_default_backend_for_device(device))

    batches = list(
        itertools.islice(shuffled_batches(paragraphs, args.batch * processes, smallest), args.steps)
    )
    report(f"{len(paragraphs)} paragraphs, {count_bytes(paragraphs)} bytes; {processes} x {device}")
    if cut := sum(len(paragraph.text) == args.max_length for paragraph in paragraphs):
        report(f"{cut} of them reach --max-length, and are cut at {args.max_length} bytes")
    torch.manual_seed(0)
    model = Transformer(args.width, args.heads, args.layers, args.max_length)
    trainer = Trainer(model, device)
    report("compiling the jagged model")
    check(trainer, batches[0])
    for step, batch in enumerate(batches, 1):
        loss = trainer.step(collate(batch, device, padded=False))
        if step in (1, args.steps) or step % 5 == 0:
            size = f"{len(batch)} paragraphs, {count_bytes(batch)} bytes"
            report(f"step {step:3}  loss {mean_over_processes(loss):.3f}  ({size})")
    report(f"compilations: {torch._dynamo.utils.counters['stats']['unique_graphs']}")

    if not args.no_comparison:
        timed = batches[: 20 if device.type == "cuda" else 5]
        shares = [batch[rank::processes] for batch in timed for rank in range(processes)]
        cells = sum(len(share) * max(len(paragraph.text) for paragraph in share) for share in shares)
        report(f"timing {len(timed)} steps, at a fill of {sum(map(count_bytes, timed)) / cells:.0%}")
        results = {"jagged": measure(trainer, timed, padded=False)}
        report("compiling the padded model")
        results["padded"] = measure(Trainer(model, device), timed, padded=True)
        report(f"{'':8}{'tokens/s':>12}{'peak MB':>10}")
        for name, (speed, memory) in results.items():
            report(f"{name:8}{speed:12,.0f}{memory / 1e6:10,.0f}")
        report(f"jagged runs at {results['jagged'][0] / results['padded'][0]:.2f}x the speed of padded")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
