"""Stand-ins for launching a ``triton.jit`` function from eager code, on a machine with no GPU."""

import contextlib
import functools

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from inductor_nt._kernels import triton_device

from . import triton_interpreter

_OPTIONS = ("num_warps", "num_stages", "sanitize_overflow")


def _replace_launches(monkeypatch, launch):
    def run(function, *args, grid, warmup, **constants):
        options = {name: constants.pop(name) for name in _OPTIONS if name in constants}
        given = dict(zip(function.arg_names, args))
        constants |= {name: None for name, value in given.items() if value is None}
        arguments = {name: value for name, value in given.items() if value is not None}
        launch(function, grid, arguments, constants, options)

    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(triton_device, "launching_on", lambda device: contextlib.nullcontext())


def interpret_launches(monkeypatch):
    """Kernels run on CPU tensors. Returns a list that collects their names."""
    names = []

    def launch(function, grid, arguments, constants, options):
        names.append(function.__name__)
        signature = {name: mangle_type(value) for name, value in arguments.items()}
        kernel = functools.partial(function, **constants)
        triton_interpreter.launch(kernel, (*grid, 1, 1), arguments, signature, function.debug)

    _replace_launches(monkeypatch, launch)
    return names


def compile_launches(monkeypatch, capability):
    """Kernels are compiled for an NVIDIA GPU, specialised as in a real launch, and do not run."""
    built = {}

    def launch(function, grid, arguments, constants, options):
        special = {name: value for name, value in arguments.items() if name not in function.do_not_specialize}
        constants |= {name: 1 for name, value in special.items() if isinstance(value, int) and value == 1}
        signature = {
            name: "constexpr" if name in constants else mangle_type(arguments[name])
            for name in function.arg_names
        }
        aligned = {
            (function.arg_names.index(name),): [["tt.divisibility", 16]]
            for name, value in special.items()
            if isinstance(value, torch.Tensor) or (isinstance(value, int) and value % 16 == 0)
        }
        built[function.__name__] = triton.compile(
            ASTSource(function, signature, constants, aligned),
            target=GPUTarget("cuda", capability, 32),
            options={**options, "debug": bool(function.debug)},
        )

    _replace_launches(monkeypatch, launch)
    return built
