"""A stand-in for ``torch.mps.compile_shader`` that builds Metal with g++ and runs it on CPU tensors."""

import contextlib
import ctypes
import functools
import math
import re
from pathlib import Path
from unittest import mock

import torch

from . import cache, metal_source
from .errors import DeviceAssertion, Rejected

_SHIM = Path(__file__).parent / "shim"
_FLAGS = [
    *("-std=c++17", "-O0", "-fPIC", "-w", "-Werror=vla", "-U_FORTIFY_SOURCE", "-fcf-protection=none"),
    *("-fsigned-char", "-fsingle-precision-constant", "-fno-strict-aliasing", "-fwrapv", "-fno-gnu-unique"),
    *(f"-I{_SHIM}", f"-I{cache.ROOT}/include", f"-I{cache.TORCH}/include"),
]
_PARTS = ("array", "atomic", "common", "compute", "integer", "limits", "math", "simdgroup", "type_traits")
_COMMON = ("utils", "error", "atomic", "reduction_utils")
_DISPATCH = """
extern "C" const char* dispatch(
    void (*entry)(shim::Buffer*), shim::Buffer* buffers, uint* grid, uint* group, bool pauses) {
  return shim::dispatch(entry, buffers, grid, group, pauses);
}
"""
# Where c10::metal::ErrorMessages keeps its first message: after a count, a file name and a function name.
_ERROR_BYTES, _FIRST_MESSAGE = 1 << 15, slice(260, 510)


@functools.cache
def _precompiled_header():
    for part in _PARTS:
        cache.written(f"include/metal_{part}", "#include <metal_stdlib>\n")
    text = "#include <metal_stdlib>\n" + "".join(f"#include <c10/metal/{name}.h>\n" for name in _COMMON)
    key = cache.digest(text, *_FLAGS, *(path.read_text() for path in sorted(_SHIM.iterdir())))
    header = cache.written(f"metal/{key}.h", text)
    cache.built(f"metal/{key}.h.gch", lambda path: cache.gxx(*_FLAGS, "-xc++-header", header, "-o", path))
    return header


class _Shader:
    def __init__(self, source, number):
        self.namespace = f"shader{number}"
        self.includes = re.findall(r"#include\s*<.*>", source)
        self.code, self.signatures = metal_source.translate(source, self.namespace)
        self.library = None
        for name in self.signatures:
            setattr(self, name, functools.partial(self._launch, name))

    def _launch(self, name, *args, threads=None, group_size=None, error_buf_idx=None):
        signature = self.signatures[name]
        tensors = [_as_tensor(argument) for argument in args]
        errors = torch.zeros(_ERROR_BYTES, dtype=torch.uint8)
        if error_buf_idx is not None:
            tensors.insert(error_buf_idx, errors)
        if len(tensors) != signature.buffers:
            raise Rejected(f"{name} takes {signature.buffers} buffers and was given {len(tensors)}")
        if group_size is not None and len(_listed(group_size)) != len(_listed(threads or 1)):
            raise Rejected(f"{name}: threads and group_size must have as many dims")
        grid = _extents(tensors[0].numel() if threads is None else threads)
        group = _extents(min(max(grid[0], 1), signature.max_threads) if group_size is None else group_size)
        if max(grid) >= 2**32 or (math.prod(grid) and not 0 < math.prod(group) <= signature.max_threads):
            raise Rejected(f"{name} cannot run {grid} threads in groups of {group}")
        if not math.prod(grid):
            return

        addresses = []
        for tensor in tensors:
            storage = tensor.untyped_storage()
            start = storage.data_ptr() or 1  # Null would mean that the bounds are unknown.
            addresses += [tensor.data_ptr() or start, start, start + storage.nbytes()]
        fault = self.library.dispatch(
            self.library[self.namespace + name],
            (ctypes.c_void_p * len(addresses))(*addresses),
            (ctypes.c_uint * 3)(*grid),
            (ctypes.c_uint * 3)(*group),
            signature.pauses,
        )
        message = bytes(errors[_FIRST_MESSAGE].tolist()).partition(b"\0")[0].decode()
        # Inductor's assertions return at once, past any barrier.
        if fault and not (message and b"barrier" in fault):
            raise Rejected(f"{name}: {fault.decode()}")
        if message:
            raise DeviceAssertion(f"device-side assert triggered: {message}")


def _as_tensor(argument):
    if not isinstance(argument, torch.Tensor):
        return torch.tensor(argument)  # int64 or float32, as torch passes them.
    return argument.float() if argument.dtype == torch.float64 and argument.dim() == 0 else argument


def _listed(sizes):
    return [sizes] if isinstance(sizes, int) else list(sizes)


def _extents(sizes):
    return [*_listed(sizes), 1, 1][:3]


def compile_shader(source):
    """Like ``torch.mps.compile_shader``, for kernels that run on CPU tensors."""
    with shaders_on_cpu():
        shader = torch.mps.compile_shader(source)
    return shader


@contextlib.contextmanager
def shaders_on_cpu():
    """Collect the shaders that are compiled in this block, and build them all in one go at its end."""
    shaders = []

    def collect(source):
        shaders.append(_Shader(source, len(shaders)))
        return shaders[-1]

    with mock.patch("torch.mps.compile_shader", collect):
        yield
    if not shaders:
        return
    includes = dict.fromkeys(line for shader in shaders for line in shader.includes)
    bodies = [f"namespace {shader.namespace} {{\n{shader.code}\n}}" for shader in shaders]
    text = "\n".join([*includes, *bodies, _DISPATCH])
    header = _precompiled_header()
    source = cache.written(f"metal/{cache.digest(text, header.stem)}.cpp", text)
    flags = [*_FLAGS, "-shared", "-include", header]
    library = ctypes.CDLL(
        cache.built(f"metal/{source.stem}.so", lambda path: cache.gxx(*flags, source, "-o", path))
    )
    library.dispatch.restype = ctypes.c_char_p
    for shader in shaders:
        shader.library = library
