"""Attention over jagged sequences.

function.py is the entry point and primitive.py picks one of the back ends, which are imported on first use:
grouped.py (CPU), tiled.py (Triton, for CUDA and XPU), flash.py (PyTorch's kernel on CUDA) and metal.py (MPS).
"""

from .function import attention

__all__ = ["attention"]
