"""The back end for MPS: specialises and launches the kernels in attention.metal."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from . import dropout
from .problem import Gradients, Problem, check_bounds, empty_gradients, empty_results

_TYPES = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "bfloat",
    torch.int32: "int",
    torch.int64: "long",
}


def forward(problem: Problem, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    check_bounds(problem, query, key)
    out, lse = empty_results(query, value)
    library, common = _prepare(problem, query, key, value)
    library.attention_forward(out, lse, *common, threads=list(query.shape[:2]))
    return out, lse


def backward(
    problem: Problem, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor
) -> Gradients:
    grads, delta = empty_gradients(query, key, value), torch.empty_like(lse)
    library, common = _prepare(problem, query, key, value)
    common = [lse, grad_out.contiguous(), *common]
    library.attention_backward_queries(grads[0], delta, out, *common, threads=list(query.shape[:2]))
    library.attention_backward_keys(*grads[1:], delta, *common, threads=list(key.shape[:2]))
    return grads


def _prepare(problem: Problem, query: Tensor, key: Tensor, value: Tensor) -> tuple[Any, list[Any]]:
    """The compiled kernels, and the arguments that they all end with."""
    definitions: dict[str, object] = {
        "Element": _TYPES[query.dtype],
        "HEADS": query.shape[1],
        "GROUP": query.shape[1] // key.shape[1],
        "WIDTH": query.shape[2],
        "VALUE_WIDTH": value.shape[2],
        "CAUSAL": int(problem.causal),
        "DROPOUT": int(problem.seed is not None),
    }
    arguments: list[Any] = [query.contiguous(), key.contiguous(), value.contiguous()]
    # Every buffer must be bound, so one that is never read stands in for an absent tensor.
    for side, sequences in (("Query", problem.queries), ("Key", problem.keys)):
        lengths = sequences.offsets if sequences.lengths is None else sequences.lengths
        definitions[f"{side}Offset"] = _TYPES[sequences.offsets.dtype]
        definitions[f"{side}Length"] = _TYPES[lengths.dtype]
        definitions[f"{side.upper()}_HOLES"] = int(sequences.lengths is not None)
        arguments += [sequences.offsets, lengths]
    arguments.append(query.new_empty(2, dtype=torch.int32) if problem.seed is None else problem.seed)
    arguments += [
        problem.batch,
        query.shape[0],
        key.shape[0],
        dropout.threshold(problem.dropout_p),
        problem.scale,
    ]
    return _compile("".join(f"#define {name} {text}\n" for name, text in definitions.items())), arguments


@functools.cache
def _compile(definitions: str) -> Any:
    kernels = resources.files(__package__).joinpath("attention.metal").read_text(encoding="utf-8")
    return torch.mps.compile_shader(f"#include <metal_stdlib>\n{definitions}\n{kernels}")
