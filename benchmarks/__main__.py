"""Time the plugin beside stock PyTorch, padded code, the peers and the memory floor."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from . import publish, report
from .parts import PARTS


def _machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--parts", default=".*", help=f"a regex over {', '.join(PARTS)}")
    add("--workloads", default=".*", help="a regex, such as 'recsys|nlp'")
    add("--cases", default=".*", help="a regex, such as 'sum|softmax'")
    add("--contenders", default=".*", help="a regex, such as 'ours|stock'")
    add(
        "--workers",
        type=int,
        default=min(os.cpu_count() or 2, 16),
        help="processes that compile side by side",
    )
    add("--list", action="store_true", help="only print what would run")
    add("--json", type=Path, help="write the results here; rows of the file that do not run are kept")
    add(
        "--publish",
        action="store_true",
        help="then rewrite the docs' tables and chart from benchmarks/results/",
    )
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("--workers must be 1 or more")

    patterns = options.workloads, options.cases, options.contenders
    chosen = {
        name: jobs
        for name, part in PARTS.items()
        if re.fullmatch(options.parts, name)
        and (jobs := [job for job in part.jobs(options.device) if all(map(re.fullmatch, patterns, job))])
    }
    if not chosen:
        parser.error("nothing matches these patterns; see --list")
    if options.list:
        print("\n".join(" / ".join((name, *job)) for name, jobs in chosen.items() for job in jobs))
        return
    results: dict[str, Any] = {"machine": _machine(options.device), "torch": str(torch.__version__)}
    if options.json and options.json.exists():
        stored = json.loads(options.json.read_text())
        if any(stored.get(key) != value for key, value in results.items()):
            parser.error(f"{options.json} holds results from another machine or torch; remove it first")
        results = stored
    print(f"{results['machine']}, torch {results['torch']}", flush=True)
    for name, jobs in chosen.items():
        records = PARTS[name].run(jobs, options.device, options.workers)
        results[name] = report.merged(results.get(name, []), records)
        if options.json:
            options.json.write_text(report.as_json(results))
        print(f"\n## {name}\n\n{PARTS[name].table(records)}", flush=True)
    if options.publish:
        publish.main()


if __name__ == "__main__":
    main()
