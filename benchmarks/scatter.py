"""Time casting writes into part of a large tensor, beside eager and stock ``torch.compile``."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .report import as_json, time_of
from .timing import measure

COLUMNS = 8192
LAYERS = 8


class Operands:
    """Sources whose size does not depend on the destination's. Each pattern uses a few."""

    def __init__(self, rows: int, device: torch.device) -> None:
        torch.manual_seed(0)
        with device:
            self.integers = torch.randint(10, (rows, COLUMNS // 2))
            self.window = torch.randn(rows, 64, dtype=torch.bfloat16)
            self.rows = torch.randint(-9, 9, (64, COLUMNS)).bfloat16()
            self.index = torch.randperm(rows)[:64]
            self.row_mask = torch.zeros(rows, 1, dtype=torch.bool).index_fill_(0, self.index, True)
            self.mask = torch.rand(rows, COLUMNS) < 0.4


def strided(x: Tensor, a: Operands) -> None:
    x[: len(a.window), ::2].copy_(a.integers)


def interleaved(x: Tensor, a: Operands) -> None:
    x[: len(a.window), ::2] = a.integers
    x[: len(a.window), 1::2] = -a.integers


def window(x: Tensor, a: Operands) -> None:
    x[: len(a.window), 128:192] = a.window


def two_windows(x: Tensor, a: Operands) -> None:
    x[: len(a.window), 128:192] = a.window
    x[: len(a.window), 512:576] = a.window * 2


def window_add(x: Tensor, a: Operands) -> None:
    x[: len(a.window), 128:192] += a.window


def window_then_read(x: Tensor, a: Operands) -> Tensor:
    x[: len(a.window), 128:192] = a.window
    return x[: len(a.window), :192].amax(1)


def diagonal(x: Tensor, a: Operands) -> None:
    x[: len(a.window)].diagonal().copy_(a.window[:, 0])


def layers(x: Tensor, a: Operands) -> None:
    cache = x.view(LAYERS, 2, -1, COLUMNS)
    for layer in range(LAYERS):
        cache[layer, 0, 7:11] = a.rows[layer : layer + 4]
        cache[layer, 1, 7:11] = a.rows[layer + 8 : layer + 12]


def index_put(x: Tensor, a: Operands) -> None:
    x[a.index] = a.rows.float()


def view_index_put(x: Tensor, a: Operands) -> None:
    x[:, 64:][a.index] = a.rows[:, 64:].float()


def view_index_add(x: Tensor, a: Operands) -> None:
    x[:, 64:].index_add_(0, a.index, a.rows[:, 64:].float())


def scatter(x: Tensor, a: Operands) -> None:
    x.scatter_(0, a.index[:, None].expand_as(a.rows), a.rows.float())


def scatter_add(x: Tensor, a: Operands) -> None:
    x.scatter_add_(0, a.index[:, None].expand_as(a.rows), a.rows.float())


def masked_rows(x: Tensor, a: Operands) -> None:
    x[: len(a.window)].masked_scatter_(a.row_mask, a.rows.float())


def masked_elements(x: Tensor, a: Operands) -> None:
    x[: len(a.window)].masked_scatter_(a.mask, a.integers.float())


PATTERNS: dict[str, Callable[[Tensor, Operands], Any]] = {
    pattern.__name__: pattern
    for pattern in (
        *(strided, interleaved, window, two_windows, window_add, window_then_read, diagonal, layers),
        *(index_put, view_index_put, view_index_add, scatter, scatter_add, masked_rows, masked_elements),
    )
}

# Contender -> how many times larger its destination is.
CONTENDERS = {"eager": 1, "stock": 1, "ours": 1, "ours, 10x destination": 10}


def _work(
    jobs: list[tuple[str, str]], device: torch.device, rows: int, compiled: Any, turn: Any
) -> list[Any]:
    """Compile and check beside the other processes, then time alone. The plugin is on or off for a process."""
    warnings.simplefilter("ignore")
    if jobs[0][1].startswith("ours"):
        import inductor_nt  # noqa: F401
    from torch._inductor import config

    config.compile_threads = 1
    operands, functions = Operands(rows, device), []
    try:
        for name, contender in jobs:
            pattern = PATTERNS[name]
            function = (
                pattern if contender == "eager" else torch.compile(pattern, fullgraph=True, dynamic=False)
            )
            x = torch.ones(rows * CONTENDERS[contender], COLUMNS, device=device)
            expected = x.clone()
            function(x, operands)
            pattern(expected, operands)
            if not torch.equal(x, expected):
                raise RuntimeError(f"{name} differs from eager with {contender}")
            functions.append(function)
            del x, expected
            if device.type == "cuda":
                torch.cuda.empty_cache()
    finally:
        compiled.wait()
    records = []
    with turn:
        for (name, contender), function in zip(jobs, functions):
            x = torch.ones(rows * CONTENDERS[contender], COLUMNS, device=device)
            timed = measure(lambda f=function, x=x: f(x, operands), device)
            records.append({"pattern": name, "contender": contender, **timed})
            print(records[-1], file=sys.stderr, flush=True)
    return records


def run(names: list[str], device: torch.device, rows: int, workers: int) -> list[dict[str, Any]]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")
    count, sides = max(1, workers // 2), (list(CONTENDERS)[:2], list(CONTENDERS)[2:])
    shares = [
        [(name, who) for name in names[i::count] for who in side] for side in sides for i in range(count)
    ]
    shares = [share for share in shares if share]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(len(shares)) as pool:
        compiled, turn = manager.Barrier(len(shares)), manager.Lock()
        parts = pool.starmap(_work, [(share, device, rows, compiled, turn) for share in shares], chunksize=1)
    return sorted(
        (record for part in parts for record in part), key=lambda record: names.index(record["pattern"])
    )


def table(records: list[dict[str, Any]]) -> str:
    entries = {(record["pattern"], record["contender"]): record for record in records}
    lines = [
        ["Pattern", *map(str.capitalize, CONTENDERS), "Stock peak MB", "Our peak MB"],
        ["---", *["--:"] * 6],
    ]
    for name in dict.fromkeys(record["pattern"] for record in records):
        times = [f"{time_of(entries[name, contender]):,.1f}" for contender in CONTENDERS]
        peaks = [f"{entries[name, contender]['peak_bytes'] / 1e6:,.1f}" for contender in ("stock", "ours")]
        lines.append([name, *times, *peaks])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scatter", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--patterns", default=".*", help=f"a regex over {', '.join(PATTERNS)}")
    parser.add_argument("--workers", type=int, default=2, help="processes that compile side by side")
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    names = [name for name in PATTERNS if re.fullmatch(options.patterns, name)]
    if not names:
        parser.error("nothing matches this pattern")

    is_gpu = options.device.type == "cuda"
    rows = 8192 if is_gpu else 1024
    machine = (
        torch.cuda.get_device_name(options.device) if is_gpu else f"CPU, {torch.get_num_threads()} threads"
    )
    records = run(names, options.device, rows, options.workers)
    if options.json:
        results = {"machine": machine, "torch": torch.__version__, "shape": f"{rows} x {COLUMNS}"}
        options.json.write_text(as_json({**results, "writes": records}))
    clock = "Kernel" if is_gpu else "Wall"
    print(
        f"{machine}, torch {torch.__version__}, float32 destination of {rows} x {COLUMNS}. {clock} time in µs.\n"
    )
    print(table(records))


if __name__ == "__main__":
    main()
