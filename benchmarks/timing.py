"""Time one call with cold caches."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor.output_code import CompiledFxGraph
from torch.profiler import ProfilerActivity, profile


@functools.cache
def _evictor(device: torch.device) -> Callable[[], Any]:
    """Reads more than the last-level cache holds. Writing would leave dirty lines for the timed kernel."""
    junk = torch.ones(32768, 1024, dtype=torch.int32, device=device)
    return lambda: junk.amax(1)


def kernel_times(call: Callable[[], Any]) -> list[tuple[str, float]]:
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        call()
        torch.cuda.synchronize()
    events = recording.profiler.kineto_results.events()
    return [
        (event.name(), event.duration_ns() / 1e3) for event in events if event.device_type().name == "CUDA"
    ]


def peak_bytes() -> int:
    """Since the last reset, with what CUDA graphs hold, which torch does not count as allocated."""
    pooled = (x for x in torch.cuda.memory_snapshot() if any(x["segment_pool_id"]))
    return torch.cuda.max_memory_allocated() + sum(x["total_size"] - x["allocated_size"] for x in pooled)


@functools.cache
def _evictor_kernels(device: torch.device) -> set[str]:
    return {name for name, _ in kernel_times(_evictor(device))}


def measure(call: Callable[[], Any], device: torch.device, seconds: float = 0.5) -> dict[str, Any]:
    """Median wall time, and on CUDA mean kernel time, in microseconds, and peak extra memory in bytes."""
    evict, module = _evictor(device), torch.get_device_module(device)
    call()
    walls: list[float] = []
    while len(walls) < 3 or (len(walls) < (15 if device.type == "cuda" else 60) and sum(walls) < seconds):
        evict()
        module.synchronize()
        start = time.perf_counter()
        call()
        module.synchronize()
        walls.append(time.perf_counter() - start)
    result: dict[str, Any] = {"wall_us": round(statistics.median(walls) * 1e6, 1)}
    if device.type != "cuda":
        return result | {"peak_bytes": _cpu_peak(call)}
    torch.cuda.reset_peak_memory_stats()
    before, repeats = torch.cuda.memory_allocated(), 5
    call()
    result["peak_bytes"] = torch.cuda.max_memory_allocated() - before

    def cold_calls() -> None:
        for _ in range(repeats):
            evict()
            call()

    ignored = _evictor_kernels(device)
    times = [duration for name, duration in kernel_times(cold_calls) if name not in ignored]
    count = len(times) // repeats
    result["kernel_us"] = round(sum(times) / repeats, 1)
    if 0 < count <= 8:
        result["kernels_us"] = [round(statistics.mean(times[i::count]), 1) for i in range(count)]
    return result


def measure_with_graphs(call: Callable[[], Any], device: torch.device, seconds: float) -> dict[str, Any]:
    """`measure`, and on the CPU the median time inside generated code, which stands for a GPU's kernel time."""
    if device.type != "cpu":
        return measure(call, device, seconds)
    stock, spent = CompiledFxGraph.__call__, []

    def clocked(graph: CompiledFxGraph, inputs: Any) -> Any:
        start = time.perf_counter()
        result = stock(graph, inputs)
        spent[-1] += time.perf_counter() - start
        return result

    def counted() -> None:
        spent.append(0.0)
        call()

    with patch.object(CompiledFxGraph, "__call__", clocked):
        result = measure(counted, device, seconds)
    # The first call warms up, and the last is profiled.
    return result | ({"graph_us": round(statistics.median(spent[1:-1]) * 1e6, 1)} if any(spent) else {})


def _cpu_peak(call: Callable[[], Any]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        call()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per microsecond, by a large copy. Every floor is bytes over this."""
    source = torch.randn(2**28 if device.type == "cuda" else 2**25, device=device)
    target = torch.empty_like(source)
    timed = measure(lambda: target.copy_(source), device)
    return 2 * source.nbytes / timed.get("kernel_us", timed["wall_us"])
