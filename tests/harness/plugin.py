"""Stock PyTorch for the length of a block."""

import contextlib

import inductor_nt


@contextlib.contextmanager
def disabled():
    inductor_nt.disable()
    try:
        yield
    finally:
        inductor_nt.enable()
