"""In eager mode, stands in for Inductor's module of this name, from which the templates take some reductions."""

# mypy: allow-untyped-defs
import triton
import triton.language as tl


@triton.jit
def _times(a, b):
    return a * b


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _smaller(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _either(a, b):
    return a | b


@triton.jit
def any(block, axis: tl.constexpr):
    return tl.reduce(block, axis, _either)


@triton.jit
def prod(block, axis: tl.constexpr):
    return tl.reduce(block, axis, _times)


@triton.jit
def max2(block, axis: tl.constexpr):
    return tl.reduce(block, axis, _larger)


@triton.jit
def min2(block, axis: tl.constexpr):
    return tl.reduce(block, axis, _smaller)
