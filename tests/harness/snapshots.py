"""Compare generated kernels with files. EXPECTTEST_ACCEPT=1 writes the files instead."""

import difflib
from pathlib import Path
from unittest import mock

import expecttest
import pytest
import torch
from torch.utils._pytree import tree_map_only

from . import wrapper

DIRECTORY = Path(__file__).parents[1] / "snapshots"
PINNED_TORCH = "2.13."

# Scalar C++ for a fixed number of threads is the same on every machine.
_PORTABLE = {"cpp.simdlen": 1, "cpp.threads": 2}


class _Generated(BaseException):
    """Passes through Dynamo, which wraps any Exception."""


def _generated(compiled, args):
    """The wrapper's source. Nothing is built."""
    from torch._inductor.graph import GraphLowering

    codegen = GraphLowering.codegen

    def stop(graph):
        raise _Generated(codegen(graph)[0].value)

    torch._dynamo.reset()
    with mock.patch.object(GraphLowering, "codegen", stop), pytest.raises(_Generated) as stopped:
        compiled(*args)
    return stopped.value.args[0]


def check(target, name, fn, args, compile_kwargs):
    if not torch.__version__.startswith(PINNED_TORCH):
        pytest.skip(f"snapshots hold the code of torch {PINNED_TORCH}x")
    options = {**_PORTABLE, **compile_kwargs.pop("options", {})}
    compiled = target.compile(fn, options=options, **compile_kwargs)
    kernels = wrapper.kernels(_generated(compiled, tree_map_only(torch.Tensor, torch.Tensor.cpu, args)))
    # What comes before a C++ kernel's function is the text of headers that all kernels share.
    actual = "\n".join(kernel[max(kernel.find('extern "C"'), 0) :] for kernel in kernels)
    assert actual, "no kernel was generated"

    path = DIRECTORY / f"{name}.{target.name}.txt"
    if expecttest.ACCEPT:
        path.write_text(actual)
    expected = path.read_text() if path.exists() else ""
    changes = difflib.unified_diff(expected.splitlines(True), actual.splitlines(True), path.name, "generated")
    assert actual == expected, f"the kernels changed; EXPECTTEST_ACCEPT=1 accepts them\n{''.join(changes)}"
