"""Results as JSON and as Markdown tables."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

_COLUMNS = ["ours", "stock", "padded", "ours eager", "stock eager"]


def as_json(results: dict[str, Any]) -> str:
    """One record a line, so that a new run makes a readable diff."""
    lines = [
        f"{json.dumps(key)}: "
        + (
            "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
            if isinstance(value, list)
            else json.dumps(value)
        )
        for key, value in results.items()
    ]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def time_of(entry: dict[str, Any] | None) -> float | None:
    """Kernel time where there is one, else wall time."""
    return entry and entry.get("kernel_us", entry.get("wall_us"))


def by_row(results: dict[str, Any], direction: str) -> dict[tuple[str, str], dict[str, dict[str, Any]]]:
    """(workload, case) -> contender -> its entry."""
    rows: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for record in results["ops"]:
        if direction in record:
            rows[record["workload"], record["case"]][record["contender"]] = record[direction]
    return rows


def _cell(entry: dict[str, Any] | None) -> str:
    if entry is None:
        return ""
    if "error" in entry:
        return "wrong" if "wrong result" in entry["error"] else "fails"
    return f"{time_of(entry):,.0f}"


def table(results: dict[str, Any], direction: str) -> str:
    header = [
        "Workload",
        "Op",
        "Floor",
        "Ours",
        "x floor",
        "Stock",
        "Padded",
        "Ours, eager",
        "Stock, eager",
        "Peers",
        "Our peak MB",
    ]
    lines = [header, ["---"] * 2 + ["--:"] * 7 + ["---", "--:"]]
    for (workload, case), entries in by_row(results, direction).items():
        floor = next(iter(entries.values()))["bytes"] / results["bytes_per_us"]
        ours, cells = entries.get("ours", {}), [_cell(entries.get(name)) for name in _COLUMNS]
        ratio = f"{time / floor:.2f}" if (time := time_of(ours)) else ""
        peers = ", ".join(f"{name} {_cell(entry)}" for name, entry in entries.items() if name not in _COLUMNS)
        peak = f"{ours['peak_bytes'] / 1e6:,.0f}" if "peak_bytes" in ours else ""
        lines.append([workload, case, f"{floor:,.0f}", cells[0], ratio, *cells[1:], peers, peak])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(results: dict[str, Any]) -> str:
    parts = [
        f"{results['machine']}, torch {results['torch']}, copying {results['bytes_per_us'] / 1e3:,.0f} GB/s. Times in µs."
    ]
    for direction in ("forward", "backward"):
        if by_row(results, direction):
            parts += [f"{direction.capitalize()}:", table(results, direction)]
    return "\n\n".join(parts)
