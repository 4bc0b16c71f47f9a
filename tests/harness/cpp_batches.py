"""Build a graph's C++ kernels in one call of the compiler. Inductor makes one call for each.

Most of a call goes into torch's headers and the linker. The flags, the precompiled header and the loader are still
Inductor's: to it, the batch is one kernel that takes the number of another, and that one's arguments as 64-bit words.
"""

import ctypes
import json
import struct

import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch._inductor.cpu_vec_isa import pick_vec_isa

from . import cache

_ENTRY = """
template <typename T> static T argument(int64_t word) { T value; std::memcpy(&value, &word, sizeof value); return value; }
extern "C" void kernel(int64_t number, uintptr_t address) {
  const int64_t* words = reinterpret_cast<const int64_t*>(address);
  switch (number) { %s }
}
"""


class _Kernel:
    def __init__(self, types, source):
        self.types, self.source = types, source
        # Where it was built before, whatever stood beside it then.
        self.record = f"cpp/{cache.digest(source, str(pick_vec_isa()), _ENTRY)}.json"
        self.batch = self.number = None

    def load(self):
        name, self.number = json.loads((cache.ROOT / self.record).read_text())
        source = (cache.ROOT / name).read_text()
        self.batch = CppPythonBindingsCodeCache.load_pybinding(["int64_t", "uintptr_t"], source)

    def __call__(self, *args):
        words = [_word(kind, value) for kind, value in zip(self.types, args, strict=True)]
        array = (ctypes.c_int64 * len(words))(*words)
        self.batch(self.number, ctypes.addressof(array))


def _word(kind, value):
    if kind.endswith("*"):
        return torch.Tensor.data_ptr(value)
    return struct.unpack("i", struct.pack("f", value))[0] if kind.endswith("float") else value


def _source(kernels):
    parts, cases = [], []
    for number, kernel in enumerate(kernels):
        parts.append(f"#define kernel kernel{number}\n{kernel.source}\n#undef kernel\n")
        arguments = (
            f"argument<{kind.removeprefix('const ')}>(words[{i}])" for i, kind in enumerate(kernel.types)
        )
        cases.append(f"case {number}: return kernel{number}({', '.join(arguments)});")
    return "".join(parts) + _ENTRY % "\n".join(cases)


def _build(kernels):
    new = list({k.record: k for k in kernels if not (cache.ROOT / k.record).exists()}.values())
    if new:
        source = _source(new)
        name = f"cpp/{cache.digest(source)}.cpp"
        # First, so that a batch which does not compile leaves no record.
        CppPythonBindingsCodeCache.load_pybinding(["int64_t", "uintptr_t"], source)
        cache.written(name, source)
        for number, kernel in enumerate(new):
            cache.written(kernel.record, json.dumps([name, number]))
    for kernel in kernels:
        kernel.load()


def install(monkeypatch):
    stock_wait = AsyncCompile.wait

    def wait(compiler, scope):
        _build([value for value in scope.values() if isinstance(value, _Kernel)])
        stock_wait(compiler, scope)

    monkeypatch.setattr(AsyncCompile, "cpp_pybinding", lambda compiler, types, source: _Kernel(types, source))
    monkeypatch.setattr(AsyncCompile, "wait", wait)
