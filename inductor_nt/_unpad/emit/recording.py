"""CUDA graphs that share their memory, and when one pays."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

DEVICES = {"cuda"}
_MOST_ROWS = 1 << 14
# A product and the small kernels around it take the host about 50 us. One multiprocessor does this many 16-bit
# multiplications meanwhile.
_MULTIPLICATIONS = 1e8
# A layer's temporaries, in rows of its widest one.
_TEMPORARIES = 3


def most_rows(matrices: Sequence[Tensor], device: torch.device) -> int:
    """With more, products with these weights keep the GPU busy while the host launches the next."""
    budget = _MULTIPLICATIONS * torch.cuda.get_device_properties(device).multi_processor_count * len(matrices)
    is_cast = torch.is_autocast_enabled(device.type)
    work = sum(x.numel() * (1 if is_cast or x.itemsize < 4 else 8) for x in matrices)
    return min(int(budget / max(work, 1)), _MOST_ROWS)


def stream_of(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def is_safe() -> bool:
    """During a recording, another thread could neither wait for the device nor draw random numbers there."""
    main = threading.main_thread()
    return threading.current_thread() is main and all(x.daemon or x is main for x in threading.enumerate())


class Arena:
    """For graphs on up to `capacity` rows, which run one after another."""

    def __init__(self, device: torch.device, capacity: int, row_bytes: int) -> None:
        self._device, self._capacity, self._reserve = device, capacity, _TEMPORARIES * capacity * row_bytes
        self._buffers: dict[Hashable, Tensor] = {}
        self._pool = self._stream = None

    def like(self, name: Hashable, meta: Tensor, rows: int) -> Tensor:
        """All tensors of one name share their memory."""
        if name not in self._buffers:
            size = meta.numel() // rows * self._capacity
            self._buffers[name] = torch.zeros(size, dtype=meta.dtype, device=self._device)
        return self._buffers[name].as_strided(meta.shape, meta.stride())

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        """Unlike ``torch.cuda.graph``, it neither waits for the device nor empties the allocator's cache."""
        graph, is_first = torch.cuda.CUDAGraph(), self._pool is None
        if is_first:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)  # type: ignore[assignment]
        # The graph must own the workspace whose address it keeps.
        torch._C._cuda_clearCublasWorkspaces()
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, "thread_local")
            try:
                # One block, from which temporaries of any size are cut.
                torch.empty(self._reserve * is_first, dtype=torch.uint8, device=self._device)
                run()
            finally:
                graph.capture_end()
                torch._C._cuda_clearCublasWorkspaces()
        return graph.replay
