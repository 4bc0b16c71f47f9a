"""Attention over jagged sequences.

function.py, dynamo.py, mods/   the public function, and the tracing of its mods
op.py, call.py, checks.py       the operators and their arguments; released.py has the earlier two
choice.py                       which kernel runs
plan.py, problem.py, tilings.py our kernels, whose text is in the templates and headers here
aten.py, blocks.py, masks.py    the ATen form
    flash.py                        PyTorch's flash kernel on CUDA
"""

from . import released  # noqa: F401
from .function import attention

__all__ = ["attention"]
