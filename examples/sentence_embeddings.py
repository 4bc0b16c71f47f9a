"""Embed the lines of a text file with all-MiniLM-L6-v2, without paying for padding.

    pip install ".[pretrained]"
    python examples/sentence_embeddings.py [FILE] [--output embeddings.pt]

The model is that of `transformers`, unchanged, under ``inductor_nt.unpad``. It is checked and timed against the
same model under ``torch.compile``.
"""

from __future__ import annotations

import argparse
import math
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import inductor_nt

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # The length at which the model's publishers cut a sentence.
TOLERANCE = 1e-4


class Encoder(nn.Module):
    """A `transformers` encoder with mean pooling."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        x = self.bert(input_ids=tokens, attention_mask=mask).last_hidden_state
        return F.normalize((x * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True), dim=-1)


def collate(rows: list[Tensor], device: torch.device) -> tuple[Tensor, ...]:
    tokens = pad_sequence(rows, batch_first=True)
    mask = torch.arange(tokens.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return tokens.to(device), mask.long().to(device)


@torch.no_grad()
def embed(
    model: Callable[..., Tensor],
    rows: list[Tensor],
    order: Tensor,
    batch: int,
    device: torch.device,
) -> Tensor:
    """One embedding per row. Batches are cut from the rows in `order`."""
    # Batches of nearly equal size, since a last batch of one would be compiled apart.
    batches = order.tensor_split(math.ceil(len(rows) / batch))
    results = [model(*collate([rows[index] for index in indices.tolist()], device)) for indices in batches]
    return torch.cat(results).cpu()[order.argsort()]


def measure(run: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """The embeddings, and sentences per second once compiled. Making the batches is timed too."""
    embeddings = run()
    passes, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < 1:
        run()
        passes += 1
    return embeddings, passes * len(embeddings) / seconds


def read_lines(path: Path | None, encoding: str) -> list[str]:
    """The lines that are not blank. With no file, 1,024 sentences from Python's own documentation."""
    if path is None:
        from pydoc_data.topics import topics

        paragraphs = re.split(r"\n\s*\n", "\n\n".join(topics.values()))
        prose = " ".join(" ".join(text.split()) for text in paragraphs if text.endswith("."))
        return re.split(r"(?<=\.) (?=[A-Z])", prose)[:1024]
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except (OSError, LookupError) as error:
        sys.exit(f"cannot read {path}: {error}")
    except UnicodeError as error:
        sys.exit(f"{path} is not {encoding} text ({error}); name its encoding with --encoding")
    if "\0" in text:
        sys.exit(f"{path} holds NUL characters; if it is UTF-16 text, name its encoding with --encoding")
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if not lines:
        sys.exit(f"{path} holds no text")
    return lines


def load(name: str) -> tuple[Any, Any]:
    try:
        from transformers import AutoModel, AutoTokenizer
    except ImportError:
        sys.exit('this example needs the transformers package: pip install ".[pretrained]"')
    try:
        return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    except OSError as error:
        sys.exit(f"cannot load {name}: {error}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="one sentence a line (default: from Python's own documentation)")
    add("--encoding", default="utf-8", help="the encoding of the file (default: utf-8)")
    add("--output", type=Path, help="torch.save a tensor here, with a row for each line that is not blank")
    add("--model", default=MODEL, help="a folder that holds the model, in place of the download")
    add("--device", choices=["cpu", "cuda", "xpu", "mps"], help="default: the best that is present")
    add("--batch", type=int, help="sentences per batch (default: 256 on CUDA, else 32)")
    add("--no-comparison", action="store_true", help="only embed: leave out the timing and the padded model")
    args = parser.parse_args()
    best = torch.accelerator.current_accelerator(check_available=True)
    args.device = torch.device(args.device or best or "cpu")
    if not torch.get_device_module(args.device).is_available():
        parser.error(f"there is no {args.device} device")
    if args.batch is None:
        args.batch = 256 if args.device.type == "cuda" else 32
    if args.batch < 1:
        parser.error("--batch must be 1 or more")
    if args.output and (args.output.is_dir() or not args.output.parent.is_dir()):
        parser.error(f"--output must name a file in a folder that exists, not {args.output}")
    return args


def main() -> None:
    args = parse_arguments()
    lines = read_lines(args.file, args.encoding)
    tokenizer, bert = load(args.model)
    rows = [torch.tensor(row) for row in tokenizer(lines, truncation=True, max_length=MAX_TOKENS).input_ids]
    lengths = torch.tensor([len(row) for row in rows])
    print(f"{len(rows)} sentences of {lengths.min()} to {lengths.max()} tokens, on {args.device}", flush=True)
    if cut := int((lengths == MAX_TOKENS).sum()):
        print(f"{cut} of them reach the model's limit of {MAX_TOKENS} tokens, where they are cut")
    orders = {"file order": torch.arange(len(rows)), "sorted by length": lengths.argsort(stable=True)}

    print("compiling the unpadded model", flush=True)
    ours = inductor_nt.unpad(Encoder(bert).eval().to(args.device), mask="mask")
    embeddings = embed(ours, rows, orders["file order"], args.batch, args.device)
    if args.output:
        torch.save(embeddings, args.output)
        print(f"wrote a tensor of shape {tuple(embeddings.shape)} to {args.output}")
    if args.no_comparison:
        return

    print("timing, and compiling the padded model", flush=True)
    theirs = torch.compile(Encoder(bert).eval().to(args.device), dynamic=True)
    print(f"{'':28}{'sentences/s':>12}")
    difference = torch.zeros(())
    for form, model in (("unpadded", ours), ("padded", theirs)):
        for name, order in orders.items():
            result, speed = measure(partial(embed, model, rows, order, args.batch, args.device))
            difference = difference.maximum((result - embeddings).abs().max())
            print(f"{f'{form}, {name}':28}{speed:12,.0f}", flush=True)
    print(f"largest difference from the padded model: {difference:.1e}")
    if not difference < TOLERANCE:
        sys.exit(f"the difference should be below {TOLERANCE}")


if __name__ == "__main__":
    main()
