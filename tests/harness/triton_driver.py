"""Enough of a Triton driver for torch to trace a user-defined kernel and learn what it writes."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from torch.utils._triton import has_triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import driver

SM90 = GPUTarget("cuda", 90, 32)
_STUB = SimpleNamespace(get_current_target=lambda: SM90)


def _has_triton(*args, **kwargs):
    # A module that is first imported while the stub is active keeps this function for good.
    return driver._active is _STUB or has_triton(*args, **kwargs)


@contextlib.contextmanager
def stub_driver():
    with (
        mock.patch.object(driver, "_active", _STUB),
        mock.patch("torch.utils._triton.has_triton", _has_triton),
        # Inductor asks which launch options exist, and this Triton has no back end for XPU.
        mock.patch("triton.compiler.compiler.make_backend", lambda target: make_backend(SM90)),
    ):
        yield
