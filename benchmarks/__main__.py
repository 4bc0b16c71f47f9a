"""Time the plugin beside stock PyTorch, padded code, the peers and the memory floor."""

from __future__ import annotations

import argparse
import platform
import re
from pathlib import Path

import torch

from . import ops, report
from .cases import CASES
from .contenders import Job, contenders
from .workloads import MAIN, WORKLOADS


def _machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workloads", default="|".join(MAIN), help=f"a regex over {', '.join(WORKLOADS)}")
    parser.add_argument("--cases", default=".*", help=f"a regex over {', '.join(CASES)}")
    parser.add_argument("--contenders", default=".*", help="a regex, such as 'ours|stock'")
    parser.add_argument("--workers", type=int, default=2, help="processes that compile side by side")
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()

    jobs = [
        Job(workload, name, contender)
        for workload in WORKLOADS
        for name, case in CASES.items()
        for contender in contenders(case, options.device)
        if re.fullmatch(options.workloads, workload)
        and re.fullmatch(options.cases, name)
        and re.fullmatch(options.contenders, contender)
        and (workload in MAIN or (case.dtype is None and case.hinted))
    ]
    if not jobs:
        parser.error("nothing matches these patterns")
    results = {"machine": _machine(options.device), "torch": torch.__version__}
    results |= ops.run(jobs, options.device, options.workers)
    if options.json:
        options.json.write_text(report.as_json(results))
    print(report.tables(results))


if __name__ == "__main__":
    main()
