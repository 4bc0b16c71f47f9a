"""Fine-tune a pretrained encoder to classify text, with ``inductor_nt.unpad`` and then padded.

    pip install ".[pretrained]"
    python examples/finetune.py [FILE]

The two runs differ in one line, and see the same batches. Dropout is off, so their losses must agree.
"""

from __future__ import annotations

import argparse
import copy
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from sentence_embeddings import MAX_TOKENS, MODEL, read_lines

import inductor_nt


def read_examples(path: Path | None, encoding: str) -> list[tuple[str, str]]:
    """(label, text) pairs. With no file, paragraphs of Python's documentation, each with its chapter."""
    if path is None:
        from pydoc_data.topics import topics

        chapters = sorted(topics, key=lambda name: -len(topics[name]))[:4]
        paragraphs = [(name, text) for name in chapters for text in re.split(r"\n\s*\n", topics[name])]
        return [(name, " ".join(text.split())) for name, text in paragraphs if text.endswith(".")]
    lines = read_lines(path, encoding)
    if bad := [line for line in lines if "\t" not in line]:
        sys.exit(f"each line of {path} must hold a label, a tab and a text, unlike {bad[0][:60]!r}")
    return [(label, text) for label, _, text in (line.partition("\t") for line in lines)]


def load(name: str, labels: int) -> tuple[Any, Any]:
    try:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer
    except ImportError:
        sys.exit('this example needs the transformers package: pip install ".[pretrained]"')
    try:
        model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=labels)
        return AutoTokenizer.from_pretrained(name), model.eval()
    except OSError as error:
        sys.exit(f"cannot load {name}: {error}")


def train(form: str, model: Any, batches: list[Any], rate: float) -> str:
    """Returns a row of the table."""
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    losses, speeds = [], []
    print(f"{form}: compiling", flush=True)
    for step, batch in enumerate(batches, 1):
        start = time.perf_counter()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        speeds.append(len(batch["labels"]) / (time.perf_counter() - start))
        if step == 1 or step % 10 == 0:
            print(f"  step {step} of {len(batches)}: loss {losses[-1]:.4f}", flush=True)
    memory = saved_bytes(model, max(batches, key=lambda batch: batch["input_ids"].numel()))
    return f"{form:10}{statistics.mean(losses[-5:]):10.4f}{statistics.median(speeds):12,.0f}{memory / 1e6:18,.0f}"


def saved_bytes(model: Any, batch: Any) -> int:
    """What a forward pass keeps for the backward pass, apart from the weights."""
    saved = {}

    def note(x: torch.Tensor) -> torch.Tensor:
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(torch.compiler.disable(note), lambda x: x):
        model(**batch)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(size for address, size in saved.items() if address not in weights)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        type=Path,
        help="a label, a tab and a text on each line (default: Python's documentation)",
    )
    add("--encoding", default="utf-8", help="the encoding of the file (default: utf-8)")
    add("--model", default=MODEL, help=f"an encoder's name or folder (default: {MODEL})")
    add("--steps", type=int, default=40)
    add("--batch", type=int, default=16)
    add("--rate", type=float, default=5e-5, help="the learning rate")
    add("--backend", default="inductor", help="torch.compile's back end")
    args = parser.parse_args()
    if min(args.steps, args.batch) < 1:
        parser.error("--steps and --batch must be 1 or more")
    return args


def main() -> None:
    args = parse_arguments()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    examples = read_examples(args.file, args.encoding)
    names = sorted({label for label, _ in examples})
    if len(names) < 2:
        sys.exit(f"{args.file} must hold at least two different labels")
    torch.manual_seed(0)
    tokenizer, model = load(args.model, len(names))
    batches = []
    for _ in range(args.steps):
        labels, texts = zip(*(examples[row] for row in torch.randperm(len(examples))[: args.batch].tolist()))
        batch = tokenizer(
            list(texts), padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        batch["labels"] = torch.tensor([names.index(label) for label in labels])
        batches.append(batch.to(device))
    fill = statistics.mean(batch["attention_mask"].float().mean().item() for batch in batches)
    print(f"{len(examples)} texts, {len(names)} labels, on {device}; {fill:.0%} of each batch is real")

    unpadded = inductor_nt.unpad(copy.deepcopy(model).to(device), backend=args.backend)
    padded = torch.compile(model.to(device), dynamic=True, backend=args.backend)
    rows = [train("unpadded", unpadded, batches, args.rate), train("padded", padded, batches, args.rate)]
    print("The loss is the mean of the last five steps.")
    print(f"{'':10}{'loss':>10}{'texts/s':>12}{'activations, MB':>18}", *rows, sep="\n")


if __name__ == "__main__":
    main()
