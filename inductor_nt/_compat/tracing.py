"""Repairs to how Dynamo and AOTAutograd trace an NJT."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta, SubclassCreationMeta
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils._sympy.singleton_int import SingletonInt

from .._plugin.patches import Patches


def _drop_guards_on_local_sizes(patches: Patches) -> None:
    """The ragged size of an NJT built inside a graph comes from no input, and Dynamo crashes on a guard that
    names it. Autograd adds one whenever an operand was broadcast. The graph itself makes such a guard true."""
    produce_guards = ShapeEnv.produce_guards_verbose

    @functools.wraps(produce_guards)
    def without_local_sizes(env: Any, *args: Any, **kwargs: Any) -> Any:
        local = {
            symbol
            for symbol, value in env.backed_var_to_val.items()
            if isinstance(value, SingletonInt)
            and all(source.is_ephemeral() for source in env.var_to_sources[symbol])
        }
        if local:
            env.guards[:] = [guard for guard in env.guards if local.isdisjoint(guard.expr.free_symbols)]
        return produce_guards(env, *args, **kwargs)

    patches.set_attribute(ShapeEnv, "produce_guards_verbose", without_local_sizes)


def _keep_holes_in_gradients(patches: Patches) -> None:
    """AOTAutograd makes the gradient of each output contiguous, which would pack one that has holes."""
    stock_format = MemoryFormatMeta.from_tensor

    def from_tensor(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensor, NestedTensor) and tensor._lengths is not None:
            return MemoryFormatMeta(memory_format=torch.preserve_format)
        return stock_format(tensor, *args, **kwargs)

    patches.set_attribute(MemoryFormatMeta, "from_tensor", staticmethod(from_tensor))


def _cache_graphs_with_njt_inputs(patches: Patches) -> None:
    """AOTAutograd fails to pickle an NJT's symbolic sizes into its cache key, and traces again in every process."""

    def describe(tensor: Any) -> tuple[Any, ...]:
        return (
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.requires_grad,
            tensor.is_inference(),
        )

    def stable_hash(x: Any) -> str:
        names, context = x.__tensor_flatten__()
        inner = [
            (name, describe(part), part.storage_offset()) for name in names for part in [getattr(x, name)]
        ]
        return repr((describe(x), context, inner))

    patches.add_attribute(NestedTensor, "_stable_hash_for_caching", stable_hash)


def _ignore_the_shortest_length(patches: Patches) -> None:
    """Nothing that we compile reads `min_seqlen`, but as a size it costs one graph for 0 and another for 1."""
    stock_flatten = NestedTensor.__tensor_flatten__

    def flatten(x: Any) -> tuple[list[str], Any]:
        names, context = stock_flatten(x)
        return [name for name in names if name != "_min_seqlen_tensor"], context

    patches.set_attribute(NestedTensor, "__tensor_flatten__", flatten)


def _rebuild_results_without_their_shape(patches: Patches) -> None:
    """AOTAutograd works out the shape of each NJT that it returns. One with real values derives its own."""
    stock_compute = SubclassCreationMeta.compute_outer_size_and_stride

    def compute(meta: Any, results: Any, **kwargs: Any) -> Any:
        values = results[meta.flat_tensor_start_idx]
        if meta.original_subclass_type is NestedTensor and type(values) is torch.Tensor:
            return None, None
        return stock_compute(meta, results, **kwargs)

    patches.set_attribute(SubclassCreationMeta, "compute_outer_size_and_stride", compute)


def install(patches: Patches) -> None:
    for repair in (
        _drop_guards_on_local_sizes,
        _keep_holes_in_gradients,
        _cache_graphs_with_njt_inputs,
        _ignore_the_shortest_length,
        _rebuild_results_without_their_shape,
    ):
        with patches.feature(repair.__name__.strip("_").replace("_", " ")):
            repair(patches)
