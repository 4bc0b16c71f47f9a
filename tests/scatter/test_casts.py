"""A write gives eager's bits for every pair of dtypes, and a cast that rounds is not fused away."""

import math

import pytest
import torch
from harness import full_but

from .compare import check_all

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16, *FLOAT8)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
LENGTH = 70  # Whole vectors and a tail.

# Ties in each narrow format, values that round twice through float32, limits, and subnormals.
TIES = [1 + k * 2.0**-bits for bits in (3, 4, 8, 11, 24) for k in (1, 3)]
ROUND_TWICE = [1 + 2.0**-bits + 2.0**-40 for bits in (3, 4, 8, 11)]
LIMITS = [448, 464, 465, 57344, 61439, 61440, 65504, 65520, 3.4e38, 1e300, math.inf]
SMALL = [0.0, 0.3, 2.0**-9, 2.0**-10, 3 * 2.0**-10, 2.0**-17, 2.0**-25, 1e-30, 1e-300]
WHOLE = [0, 1, 2, 17, 127, 128, 255, 256, 257, 465, 2049, 32768, 65520, 2**24 + 1, 2**24 + 2**16 + 1]
WHOLE += [2**31, 2**32, 2**40 + 2**32 + 1, 2**53 + 1, 2**63 - 1]


def values(source, dtype):
    """Values of dtype `source` whose conversion to `dtype` is defined."""
    if not source.is_floating_point:
        chosen = torch.tensor(WHOLE + [-n for n in WHOLE]).to(source)
    elif dtype.is_floating_point or dtype == torch.bool:
        positive = TIES + ROUND_TWICE + LIMITS + SMALL
        chosen = torch.tensor([math.nan, *positive, *(-x for x in positive)], dtype=torch.float64).to(source)
    else:
        # A float that an integer cannot hold is undefined, except that ATen wraps it into uint8.
        limit = 2**40 if dtype == torch.uint8 else torch.iinfo(dtype).max
        positive = [0, 0.5, 0.99, 1, 1.5, 2.5, 96, 127, 200, 255.5, 300, 28672, 2**24 + 2, 2**33 + 7]
        wide = torch.tensor([*positive, *(-x for x in positive)], dtype=torch.float64).to(source).double()
        chosen = wide[wide.abs() <= limit].to(source)
    return chosen.repeat(LENGTH)[:LENGTH].clone()


def write_rows(x, sources):
    for row, source in enumerate(sources):
        x[row] = source


@pytest.mark.quick("cuda", "mps")
def test_every_pair_of_dtypes(target):
    dtypes = [dtype for dtype in (*FLOATS, *INTEGERS) if target.has_dtype(dtype)]
    # One dtype without vector code would make a shared C++ loop scalar. Elsewhere sharing saves compile time.
    groups = [[source] for source in dtypes] if target.name == "cpu" else [dtypes]
    cases = {
        f"{sources} to {dtype}": (
            write_rows,
            torch.zeros(len(sources) + 1, LENGTH, dtype=dtype),
            [values(source, dtype) for source in sources],
        )
        for sources in groups
        for dtype in dtypes
    }
    check_all(target, cases)
    assert target.fallbacks() == []
    assert target.allocations() == []


def read_back(x, s):
    x[1] = s
    return x[1].float() - s


def add_and_read_back(x, s):
    x[1] += s
    return x[1].float() - s


def through_narrower(x, s, dtype):
    x[1] = s.to(dtype)


def narrow_arithmetic(x, s):
    x[1] = s * s


def inside_the_graph(s, dtype):
    y = torch.zeros(2, LENGTH, dtype=dtype, device=s.device)
    y[1] = s
    return y.float() - s


def whole_copy(x, s):
    return x.copy_(s).float() - s


def functional(x, s):
    forms = (
        x.select_scatter(s, 0, 1),
        x.slice_scatter(s[None], 0, 1),
        x.diagonal_scatter(s[:2]),
        x.as_strided_scatter(s, (LENGTH,), (2,)),
    )
    return [y.float() - s for y in forms]


@pytest.mark.parametrize("dtype", full_but([torch.bfloat16, torch.float16], torch.bfloat16))
def test_rounding_is_not_fused_away(target, dtype):
    s = torch.randn(LENGTH)
    narrow, wide = torch.randn(2, LENGTH).to(dtype), torch.zeros(2, LENGTH)
    cases = {
        "read back": (read_back, narrow, s),
        "+= and read back": (add_and_read_back, narrow, s),
        "through a narrower dtype": (through_narrower, wide, s, dtype),
        "arithmetic in a narrower dtype": (narrow_arithmetic, wide, s.to(dtype)),
        "a destination made in the graph": (inside_the_graph, s, dtype),
        "a whole copy": (whole_copy, narrow, s),
        "functional": (functional, narrow, s),
    }
    check_all(target, cases)


@pytest.mark.quick("cuda")
@pytest.mark.targets("cpu", "cuda", "xpu")
def test_float8_cache(target):
    def indexed(x, index, s):
        x[index] = s.to(x.dtype)

    def as_bytes(x, s):
        x.view(torch.float8_e4m3fn)[1] = s

    s = values(torch.bfloat16, torch.float8_e4m3fn)
    cache = torch.zeros(2, LENGTH, dtype=torch.float8_e4m3fn)
    cases = {
        "read back": (read_back, cache, torch.randn(LENGTH)),
        "indexed": (indexed, cache, torch.tensor([1]), s[None].clone()),
        "whole": (torch.Tensor.copy_, cache, s),
        "kept as bytes": (
            as_bytes,
            torch.zeros(2, LENGTH, dtype=torch.uint8),
            s.nan_to_num(0).clamp(-448, 448),
        ),
        "through float8": (through_narrower, torch.zeros(2, LENGTH), s, torch.float8_e5m2),
    }
    check_all(target, cases)


@pytest.mark.full
@pytest.mark.targets("cpu")
@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_other_dtypes_that_eager_accepts(target):
    whole = torch.tensor(WHOLE + [-n for n in WHOLE])
    cases = {
        str(dtype): (
            write_rows,
            torch.zeros(3, len(whole), dtype=dtype),
            [whole, whole.abs().clamp(0, 99) / 3],
        )
        for dtype in (torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.float8_e4m3fnuz)
    }
    check_all(target, cases)
