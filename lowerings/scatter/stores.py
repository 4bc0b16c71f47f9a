"""Lower stores into regions of a tensor, and what every write shares."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V, ops
from torch.fx import Node

from ..passes.fx_nodes import first_input
from .aliases import regions_written

# A Metal kernel takes 31 buffers, sizes included.
_MAX_READS = 12

Loader = Callable[[Sequence[sympy.Expr]], Any]


class Destination:
    """The memory that the node being lowered writes to."""

    def __init__(self, base: Any) -> None:
        node = V.graph.current_node
        self._whole = first_input(node).meta["val"]
        base.realize()
        if first_input(node).op == "call_function" and base.get_name() not in V.graph.mutated_buffers:
            # Regions were worked out from eager's strides.
            strides = convert_shape_to_inductor(self._whole.stride())
            base = ir.ExternKernel.require_exact_strides(base, strides)
        self.base = base if isinstance(base, ir.TensorBox) else ir.TensorBox(base)
        self.regions = [self._view(region) for region in regions_written(node)]

    def _view(self, region: Node) -> Any:
        """`region` as a plain window on the buffer. A lowered chain of views need not be one."""
        value = region.meta["val"]
        storage, layout = ir.as_storage_and_layout(self.base)
        (offset,) = convert_shape_to_inductor([value.storage_offset() - self._whole.storage_offset()])
        window = ir.FixedLayout(
            layout.device,
            layout.dtype,
            convert_shape_to_inductor(value.shape),
            convert_shape_to_inductor(value.stride()),
            sympy.expand(layout.offset + offset),
        )
        return ir.TensorBox(ir.ReinterpretView(data=storage, layout=window))

    def operand(self, x: Any) -> Any:
        """`x`, still to be computed inside the write. Marking a buffer as mutated would store its readers."""
        lazy = lowering.clone(x)
        return lazy if self.base.get_name() in lazy.get_read_names() else x

    def stored(self, x: Any) -> Any:
        """`x` as an operand on the buffer's device and, after a write through ``view(dtype)``, in its dtype."""
        x = lowering.to_device(x, self.base.get_device())
        return self.operand(lowering.to_dtype_bitcast(x, self.base.get_dtype()))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keep the kernels made inside apart from the buffer's readers.

        Inductor checks a reader that it fuses into a write under the buffer's first name only, so the check
        passes unseen from the second write on. And a reader fused after a write takes the value that was
        stored last, before it is rounded, from a register.
        """
        if self.base.get_name() in V.graph.mutated_buffers:
            self._fence()
        yield
        self._fence()

    def _fence(self) -> None:
        dtype = self.base.get_dtype()
        nothing = [sympy.S.Zero]
        origin = [sympy.S.Zero] * len(self.base.get_size())
        scatter_into(self.base, nothing, lambda index: origin, lambda index: ops.constant(0, dtype))


def scatter_into(target: Any, ranges: Sequence[sympy.Expr], position: Loader, element: Loader) -> None:
    """``target[position(i)] = element(i)`` for each i in `ranges`."""
    loop = ir.Scatter(
        device=target.get_device(),
        dtype=target.get_dtype(),
        inner_fn=element,
        ranges=list(ranges),
        output_indexer=position,
    )
    _register(target, loop)


def store_into(region: Any, source: Any) -> None:
    scatter_into(region, region.get_size(), list, lowering.expand(source, region.get_size()).make_loader())


def _register(target: Any, loop: Any) -> None:
    buffer = ir.ComputedBuffer(name=None, layout=ir.MutationLayoutSHOULDREMOVE(target), data=loop)
    buffer.name = V.graph.register_buffer(buffer)
    V.graph.register_operation(buffer)


@dataclasses.dataclass(frozen=True, repr=False)
class _Stores(ir.Pointwise):
    """One loop that stores into several regions of a buffer. `inner_fn` gives a value for each."""

    addresses: Sequence[Loader]

    def store_output(self, output_name: str | None, indexer: Any, vars: Sequence[sympy.Expr]) -> None:
        # All loads come first: after a store, a load from the same buffer would get the stored value.
        for address, value in zip(self.addresses, list(self.inner_fn(vars))):
            ops.store(output_name or "unnamed", address(vars), value)


def lower_store_(base: Any, regions: list[Any], sources: list[Any]) -> Any:
    destination = Destination(base)
    size = destination.regions[0].get_size()
    batches: list[list[tuple[Any, Loader]]] = []
    reads: set[str] = set()
    for region, source in zip(destination.regions, sources):
        source = lowering.clone(lowering.expand(destination.stored(source), size))
        if not batches or len(reads | set(source.get_read_names())) > _MAX_READS:
            batches.append([])
            reads = set()
        reads |= set(source.get_read_names())
        batches[-1].append((region, source.make_loader()))
    for batch in batches:
        with destination.writing():
            _store_batch(*zip(*batch))
    return destination.base


def _store_batch(regions: Sequence[Any], loaders: Sequence[Loader]) -> None:
    first = regions[0]
    if len(regions) == 1:
        scatter_into(first, first.get_size(), list, loaders[0])
        return
    loop = _Stores(
        device=first.get_device(),
        dtype=first.get_dtype(),
        inner_fn=lambda index: tuple(load(index) for load in loaders),
        ranges=list(first.get_size()),
        addresses=[region.make_indexer() for region in regions],
    )
    _register(first, loop)


def lower_read_first(x: Any, base: Any) -> Any:
    base.realize()
    copy = lowering.clone(x)
    if base.get_name() not in copy.get_read_names():
        return x
    copy.realize()
    return copy
