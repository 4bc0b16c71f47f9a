"""Attention's kernels. On a GPU the backward pass is two: one owns queries and the other keys, so that no gradient
of theirs needs an atomic."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

from ..._kernels import limits, metal_text, spelling
from ..._kernels.launch import Buffer, Decline, Kernel, Launcher, Output
from ..._layout.derived import once
from ..._layout.sequences import Sequences, Size, known
from ..._layout.tiles import block, ceil_div, tiles
from ..row_ids.plan import ROW_IDS
from . import metal_tiling, tilings
from .call import Backward
from .mods.bounds import Verdict, verdict_of
from .mods.formula import FAULT, OUT_OF_RANGE
from .mods.source import SOURCES, VerdictSource
from .problem import Problem

_METAL_BUFFERS = 31


def check_offsets(launch: Launcher, problem: Problem) -> None:
    """In a kernel of their own, because an assertion would slow the matrix products down.

    Its result is not kept. Under ``mode="reduce-overhead"``, no tensor may outlive a call from a compiled graph.
    """
    for side in (problem.queries, *([] if problem.keys is problem.queries else [problem.keys])):
        once(*side, "checked", functools.partial(_check, launch, side))


def _check(launch: Launcher, sequences: Sequences) -> None:
    ROW_IDS(launch, sequences)


def forward(
    launch: Launcher,
    problem: Problem,
    after: Mapping[str, Buffer] | None = None,
    into: Mapping[str, Buffer] | None = None,
) -> list[Buffer]:
    """`after` are results of the kernels that check the offsets. With `into`, those buffers are the outputs."""
    out, lse = _run(launch, problem, "forward", problem.results(), after or {}, into=into)
    formula = problem.formula
    if launch.language != "triton" or formula is None or not formula.can_fault:
        return [out, lse]
    count, size = problem.queries.total * lse.shape[0], 4096
    return launch(
        Kernel(
            "attention/faults",
            problem.queries,
            {"unused": Output([ceil_div(count, size)], torch.int32)},
            items=ceil_div(count, size),
            constants={"BLOCK": size, "WARPS": 4, "FAULT": FAULT},
            context={"message": repr(OUT_OF_RANGE)},
            updates={"out": out, "lse": lse},  # Whoever needs either then waits for this kernel.
            scalars={"count": count},
        )
    )[1:]


def backward(
    launch: Launcher,
    problem: Problem,
    given: Backward,
    partials: Mapping[int, Buffer],
    into: Mapping[str, Buffer] | None = None,
) -> list[Buffer]:
    """`partials` are zeros, to which the gradients of those captured tensors are added."""
    call = problem.call
    of_queries = {"grad_query": problem.like(call.query)}
    of_keys = {"grad_key": problem.like(call.key), "grad_value": problem.like(call.value)}
    buffers = {"grad_out": given.grad_out, "grad_lse": given.grad_lse, "out": given.out, "lse": given.lse}
    if launch.language == "cpp":
        return _run(launch, problem, "backward", of_queries | of_keys, buffers, partials)
    statistics = dict.fromkeys(["means", "log_totals"] if call.softmax else [], problem.per_query())
    first = _run(launch, problem, "backward_queries", of_queries | statistics, buffers, partials, into)
    buffers = {"grad_out": given.grad_out, **dict(zip(statistics, first[1:]))}
    second = _run(launch, problem, "backward_keys", of_keys, buffers, into=into)
    return [first[0], *second, *first[1 + len(statistics) :]]


def _run(
    launch: Launcher,
    problem: Problem,
    name: str,
    outputs: Mapping[str, Output],
    buffers: Mapping[str, Buffer | None],
    partials: Mapping[int, Buffer] | None = None,
    into: Mapping[str, Buffer] | None = None,
) -> list[Buffer]:
    """The outputs in order, and then the partials."""
    given = {name: into[name] for name in outputs if name in into} if into else {}
    new = {name: output for name, output in outputs.items() if name not in given}
    kernel = problem.kernel(SOURCES[launch.language], name, new, buffers, partials or {})
    kernel.updates = {**given, **kernel.updates}
    _SHAPERS[launch.language](kernel, problem, name)
    results = dict(zip([*new, *kernel.updates], launch(kernel)))
    return [*(results.pop(name) for name in outputs), *results.values()]


def check_fit(language: str, problem: Problem) -> None:
    """Declines before the first kernel if any of the three would."""
    if language == "triton":
        for name in tilings.KERNELS:
            _tiling(problem, name)
    elif language == "metal":
        _metal_tiling(problem, "forward")  # All three have one limit.
        # Seventeen are taken by the backward pass itself, and a captured tensor may have a gradient.
        if 17 + sum(1 + x.dtype.is_floating_point for x in problem.call.captured) > _METAL_BUFFERS:
            raise Decline(f"its mods capture more tensors than Metal's {_METAL_BUFFERS} buffers hold")


def _mean_lengths(problem: Problem, name: str) -> tuple[int, int]:
    """Of the side that the kernel owns, and of what each of those rows sees of the other."""
    call, lengths = problem.call, [problem.queries.mean_length, problem.keys.mean_length]
    owned, others = reversed(lengths) if name == "backward_keys" else lengths
    if call.left is not None and call.right is not None:
        others = min(others, known(call.left + call.right + 1, 0) or others)
    return owned, others


def _verdict(problem: Problem) -> Verdict | None:
    mask = problem.formula and problem.formula.mask
    return verdict_of(mask) if mask else None


def _tiling(problem: Problem, name: str) -> tilings.Tiling:
    lengths = _mean_lengths(problem, name)
    shape = tilings.Shape(max(problem.widths), problem.call.query.dtype.itemsize, *lengths)
    shape = shape._replace(has_mods=bool(problem.call.program), skips_cheaply=_verdict(problem) is not None)
    return tilings.choose(name, shape, limits.limits_of(problem.queries.device))


def _metal_tiling(problem: Problem, name: str) -> dict[str, int]:
    return metal_tiling.choose(problem.widths, problem.call.query.dtype, _mean_lengths(problem, name)[0])


def _grid(problem: Problem, name: str, tile: int) -> tuple[Size, int]:
    """The tiles and the heads of the side that the kernel owns."""
    if name == "backward_keys":
        return tiles(problem.keys, tile), int(problem.call.key.shape[1])
    return tiles(problem.queries, tile), int(problem.call.query.shape[1])


def _for_triton(kernel: Kernel, problem: Problem, name: str) -> None:
    tiling, device = _tiling(problem, name), limits.limits_of(problem.queries.device)
    kernel.items, kernel.blocks = _grid(problem, name, tiling.TILE)
    kernel.constants = {
        **kernel.constants,
        **tiling._asdict(),
        "WIDTH_BLOCK": tilings.padded(problem.widths[0]),
        "VALUE_WIDTH_BLOCK": tilings.padded(problem.widths[1]),
        "WIDE": spelling.triton_type(problem.wide),
        "PRECISION": repr(tilings.precision(problem.call.query.dtype, device)),
        "UNSCANNED": 128 // tiling.STEP,
        "LOG2_E": 1.4426950408889634,
        "LN_2": 0.6931471805599453,
        "FAULT": FAULT,
    }
    direct = tuple(x.dtype if device.vendor == "nvidia" else None for x in problem.call.captured)
    kernel.context = {
        **kernel.context,
        "direct": direct,
        "verdict": _verdict(problem),
        "verdict_source": VerdictSource,
    }


def _for_cpp(kernel: Kernel, problem: Problem, name: str) -> None:
    # Two products of the backward pass sum over a panel's queries, so there it is as tall as wastes little.
    tall = block(_mean_lengths(problem, name)[1] // 4, 32, 128)
    step, panel = (128, 1) if name == "forward" else (96, tall)
    kernel.constants = {**kernel.constants, "TILE": 256, "STEP": step, "PANEL": panel}


def _for_metal(kernel: Kernel, problem: Problem, name: str) -> None:
    kernel.constants = {**kernel.constants, **_metal_tiling(problem, name)}
    kernel.items, kernel.blocks = _grid(problem, name, kernel.constants["TILE"])
    headers = ("special_math",) if problem.call.program else ()
    element_type = metal_text.TYPES[problem.call.query.dtype]
    kernel.context = {**kernel.context, "element_type": element_type, "headers": headers}


_SHAPERS = {"triton": _for_triton, "cpp": _for_cpp, "metal": _for_metal}
