"""Run the attention kernels of an absent device on CPU tensors."""

import contextlib
import functools

import pytest
import torch

from inductor_nt._attention import primitive


@pytest.fixture
def kernels(target, monkeypatch):
    """The device to put tensors on, so that attention runs the kernels of `target`."""
    if target.emulated:
        backend = emulate_metal(monkeypatch) if target.name == "mps" else emulate_triton(monkeypatch)
        monkeypatch.setattr(primitive, "_backend", lambda *_: backend)
    # Deterministic mode fills new tensors with NaN, so a row that no kernel writes shows.
    if target.device.type == "cpu":
        torch.use_deterministic_algorithms(True)
    yield target.device
    torch.use_deterministic_algorithms(False)


def emulate_triton(monkeypatch):
    import triton.language as tl
    from harness import triton_interpreter
    from triton.runtime.jit import JITFunction, mangle_type

    from inductor_nt._attention import tiled, triton_kernels

    def run(function, *args, grid, warmup, num_warps=None, num_stages=None, **constants):
        given = dict(zip(function.arg_names, args))
        arguments = {name: value for name, value in given.items() if value is not None}
        kernel = functools.partial(function, **dict.fromkeys(given.keys() - arguments.keys()), **constants)
        signature = {name: mangle_type(value) for name, value in arguments.items()}
        triton_interpreter.launch(kernel, (*grid, 1, 1), arguments, signature, function.debug)

    def loop(*bounds):
        """Triton 3.6 turns a loop's bounds into integers in a way that NumPy 2.4 refuses."""
        return range(
            *(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds)
        )

    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(triton_kernels, "range", loop, raising=False)
    monkeypatch.setattr(tiled, "_current", lambda device: contextlib.nullcontext())
    return tiled


def emulate_metal(monkeypatch):
    from harness.metal import shaders_on_cpu

    from inductor_nt._attention import metal

    build = metal._compile.__wrapped__

    @functools.cache
    def build_with_shim(definitions):
        with shaders_on_cpu():
            return build(definitions)

    monkeypatch.setattr(metal, "_compile", build_with_shim)
    return metal
