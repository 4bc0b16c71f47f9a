"""CUDA graphs that share their memory, and when one pays."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

DEVICES = {"cuda"}
MOST_GRAPHS = 256
# A product and the small kernels around it take the host about 50 us. One multiprocessor does this many 16-bit
# multiplications meanwhile.
_MULTIPLICATIONS = 1e8
# A layer's temporaries, in rows of its widest one.
_TEMPORARIES = 3


def most_rows(weights: Sequence[Tensor], device: torch.device, others: int = 0) -> int:
    """With more, products with these weights keep the GPU busy while the host launches them, and so many `others`."""
    # A row meets up to eight experts of a stack, whose routing takes the host as long as three more products.
    products = others + sum({2: 1, 3: 4}.get(x.dim(), 0) for x in weights)
    matrices = [x[:8] if x.dim() == 3 else x for x in weights if x.dim() > 1]
    budget = _MULTIPLICATIONS * torch.cuda.get_device_properties(device).multi_processor_count * products
    is_cast = torch.is_autocast_enabled(device.type)
    work = sum(x.numel() * (1 if is_cast or x.itemsize < 4 else 8) for x in matrices)
    return int(budget / max(work, 1))


def temporaries(weights: Sequence[Tensor]) -> int:
    """In bytes for each row."""
    return _TEMPORARIES * max((max(x.shape) * x.itemsize for x in weights if x.dim() > 1), default=0)


def stream_of(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def is_watched() -> bool:
    """Whether somebody wants to see each op."""
    return bool(torch._C._len_torch_dispatch_stack())


def is_safe() -> bool:
    """During a recording, another thread could neither wait for the device nor draw random numbers there.

    Only torch's caching allocator keeps a graph's memory in its place.
    """
    main = threading.main_thread()
    is_alone = threading.current_thread() is main and all(
        x.daemon or x is main for x in threading.enumerate()
    )
    is_caching = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"
    return is_alone and is_caching and not is_watched() and torch.cuda.get_allocator_backend() == "native"


class Recording(NamedTuple):
    """Its tensors lie in the pool, and last until another of its graphs runs."""

    replay: Callable[[], None]
    inputs: Sequence[Tensor]
    outputs: Sequence[Any]

    def replayed(self) -> Sequence[Any]:
        self.replay()
        return self.outputs


class Pool:
    """For graphs that run one after another. It starts with one block of `size` bytes, and grows if it must."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.size, self._device = size, device
        self._handle = self._stream = None

    def record(self, run: Callable[[list[Tensor]], Sequence[Any]], like: Sequence[Tensor]) -> Recording:
        """Unlike ``torch.cuda.graph``, it neither waits for the device nor empties the allocator's cache."""
        graph, is_first = torch.cuda.CUDAGraph(), self._handle is None
        if is_first:
            self._handle, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)  # type: ignore[assignment]
        # The graph must own the workspace whose address it keeps.
        torch._C._cuda_clearCublasWorkspaces()
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), _keeping_garbage():
            graph.capture_begin(self._handle, "thread_local")
            try:
                torch.empty(self.size * is_first, dtype=torch.uint8, device=self._device)
                outputs = run(inputs := [torch.empty_like(x, device=self._device) for x in like])
            finally:
                graph.capture_end()
                torch._C._cuda_clearCublasWorkspaces()
        return Recording(graph.replay, list(map(_borrowed, inputs)), list(map(_borrowed, outputs)))


@contextmanager
def _keeping_garbage() -> Iterator[None]:
    """To destroy an old graph would spoil a recording."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@torch.inference_mode(False)
def _borrowed(x: Any) -> Any:
    """A tensor on the same memory that does not hold it, so that the next recording can use it too."""
    if x is None:
        return None
    own = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), x.device, own.nbytes())
    return torch.empty(0, dtype=x.dtype, device=x.device).set_(
        storage, x.storage_offset(), x.shape, x.stride()
    )


def allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device)


def memory(device: torch.device) -> tuple[int, int]:
    """The bytes that nobody has reserved, and all."""
    return torch.cuda.mem_get_info(device)
