"""Records as JSON and as Markdown tables."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from .processes import Record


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


def time_of(entry: Record | None) -> float | None:
    """The time in kernels or in generated code, where there is one, else wall time."""
    return next((entry[key] for key in ("kernel_us", "graph_us", "wall_us") if key in (entry or {})), None)


def by_row(
    records: Iterable[Record], direction: str | None = None
) -> dict[tuple[str, str], dict[str, Record]]:
    """(workload, case) -> contender -> its record, or that part of it."""
    rows: dict[tuple[str, str], dict[str, Record]] = defaultdict(dict)
    for record in records:
        if entry := record if direction is None else record.get(direction):
            rows[record["workload"], record["case"]][record["contender"]] = entry
    return rows


def cell(entry: Record | None, key: str | None = None, unit: float = 1, digits: int = 0) -> str:
    """The time, or another figure."""
    if entry and "error" in entry:
        return "wrong" if "wrong result" in entry["error"] else "fails"
    value = time_of(entry) if key is None else (entry or {}).get(key)
    return "" if value is None else f"{value / unit:,.{digits}f}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are text, and the rest are figures."""
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))


def merged(stored: Sequence[Record], new: Sequence[Record]) -> list[Record]:
    """A row of a table is replaced whole, so that its figures always come from one run."""
    return [record for row in (by_row(stored) | by_row(new)).values() for record in row.values()]
