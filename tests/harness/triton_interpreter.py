"""Triton's interpreter, switched on for one launch at a time and brought closer to a GPU.

TRITON_INTERPRET would switch it on for the whole process, where nothing could be compiled any more.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
import types
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import interpreter as memory
from triton.language import core
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from .errors import DeviceAssertion, Rejected

# The interpreter keeps these as raw bits, and then converts them wrongly or computes on the bits.
_RAW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

_NAMED_AS_IN_TORCH = """
    abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor
    fmod hypot isinf isnan ldexp lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan
    tanh trunc
"""
_LIBDEVICE = {name: getattr(torch, name) for name in _NAMED_AS_IN_TORCH.split()} | {
    "nearbyint": torch.round,
    "rint": torch.round,
    "llrint": lambda x: x.round().long(),
    "finitef": torch.isfinite,
    "isfinited": torch.isfinite,
    "div_rn": torch.div,
    "mul_rn": torch.mul,
    "fma": lambda x, y, z: (x.double() * y + z).to(x.dtype),
}


def _numbers(handle):
    raw = _RAW.get(handle.dtype.scalar.name)
    return handle.data if raw is None else torch.from_numpy(np.array(handle.data)).view(raw).float().numpy()


def _handle(numbers, dtype):
    storage = interpreter._get_np_dtype(dtype)
    if dtype.name not in _RAW:
        return TensorHandle(numbers.astype(storage), dtype)
    bits = torch.uint16 if storage == np.uint16 else torch.uint8
    return TensorHandle(torch.from_numpy(np.array(numbers)).to(_RAW[dtype.name]).view(bits).numpy(), dtype)


def _tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


class _Builder(InterpreterBuilder):
    def __init__(self, tensors, debug):
        super().__init__()
        self.options = dataclasses.replace(self.options, debug=debug, sanitize_overflow=False)
        storages = [tensor.untyped_storage() for tensor in tensors]
        self.memory = {(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages}

    def _check_bounds(self, pointers, mask, access):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            if not any(start <= low and high < end for start, end in self.memory):
                raise Rejected(f"out-of-bounds {access} in program {self.grid_idx}")

    def create_masked_load(self, pointers, mask, *args, **kwargs):
        mask = TensorHandle(mask.data.astype(bool), tl.int1)  # Triton 3.9 leaves a loaded flag as bytes.
        self._check_bounds(pointers, mask, "load")
        return super().create_masked_load(pointers, mask, *args, **kwargs)

    def create_masked_store(self, pointers, value, mask, *args, **kwargs):
        self._check_bounds(pointers, mask, "store")
        return super().create_masked_store(pointers, value, mask, *args, **kwargs)

    def create_atomic_rmw(self, op, pointers, value, mask, *args):
        self._check_bounds(pointers, mask, "atomic")
        dtype = value.dtype.scalar
        if dtype.name not in ("bf16", "fp16"):
            return super().create_atomic_rmw(op, pointers, value, mask, *args)
        old = np.zeros_like(value.data)  # Adding is the only atomic that 16-bit floats have.
        for lane in map(tuple, np.argwhere(mask.data)):
            pointer, live = pointers.data[lane].reshape(1), np.ones(1, bool)
            before = TensorHandle(memory.load(pointer, live, old[lane].reshape(1), old.dtype), dtype)
            after = self.create_fadd(before, TensorHandle(value.data[lane].reshape(1), dtype))
            memory.store(pointer, after.data, live)
            old[lane] = before.data[0]
        return TensorHandle(old, dtype)

    def create_assert(self, condition, message):
        if not condition:
            raise DeviceAssertion(f"device-side assert triggered: {message}")

    def get_bf16(self, value):
        return _handle(np.array([value], np.float32), tl.bfloat16)

    def cast_impl(self, source, dtype):
        return _handle(_numbers(source), dtype.scalar)

    def create_fp_to_fp(self, source, dtype, rounding_mode):
        return self.cast_impl(source, dtype)

    def binary_op(self, left, right, op):
        if left.dtype.scalar.name not in _RAW:
            result = super().binary_op(left, right, op)
            # A comparison would keep its operands' type, and get it back when it is broadcast.
            return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        result = op(_numbers(left), _numbers(right))
        return _handle(result, tl.int1 if result.dtype == bool else left.dtype.scalar)

    def create_maxnumf(self, left, right):
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left, right):
        return self.binary_op(left, right, np.fmin)

    def create_dot(self, left, right, accumulator, *_):
        product = np.matmul(_numbers(left), _numbers(right), dtype=accumulator.data.dtype)
        return TensorHandle(product + accumulator.data, accumulator.dtype.scalar)


def _combine(op, left, right, inputs):
    """Apply the combine function of a reduction or scan to whole arrays at once."""
    operands = [_tensor(data, like.dtype) for side in (left, right) for data, like in zip(side, inputs)]
    results = op.combine_fn(*operands)
    results = [results] if isinstance(results, tl.tensor) else results
    return [result.handle.data for result in results]


def _reduce_as_tree(op, inputs):
    rank = len(inputs[0].shape)
    flat, axis = op.unravel(inputs, op.axis)
    parts = [np.moveaxis(tensor.handle.data, axis, 0) for tensor in flat]
    while len(parts[0]) > 1:
        parts = _combine(op, [part[0::2] for part in parts], [part[1::2] for part in parts], inputs)
    parts = [part[0] for part in parts]
    if op.keep_dims:
        parts = [np.expand_dims(part, tuple(range(rank)) if op.axis is None else axis) for part in parts]
    return [op.to_tensor(part, like.dtype) for part, like in zip(parts, inputs)]


def _scan_by_doubling(op, inputs):
    parts = [np.moveaxis(tensor.handle.data, op.axis, 0) for tensor in inputs]
    step = 1
    while step < len(parts[0]):
        joined = _combine(op, [np.roll(part, step, 0) for part in parts], parts, inputs)
        parts = [np.concatenate([part[:step], new[step:]]) for part, new in zip(parts, joined)]
        step *= 2
    return [op.to_tensor(np.moveaxis(part, 0, op.axis), like.dtype) for part, like in zip(parts, inputs)]


def _elementwise(function, *args):
    tensors = [interpreter.interpreter_semantic.to_tensor(argument) for argument in args]
    result = function(*(torch.from_numpy(np.array(tensor.handle.data)) for tensor in tensors))
    dtype = {torch.bool: tl.int1, torch.int64: tl.int64}.get(result.dtype, tensors[0].dtype)
    handle = _handle(result.numpy(), dtype)
    is_block = any(tensor.type.is_block() for tensor in tensors)
    return tl.tensor(handle, tl.block_type(dtype, list(result.shape)) if is_block else dtype)


def _inline_asm(asm, constraints, args, dtype, is_pure, pack):
    """The instructions that our kernels write themselves. A prefetch reads a byte, so that its bounds are checked."""
    asm = asm.replace("prefetch.global.L2 [$1];", "ld.global.nc.u8 $0, [$1];")
    if not (match := re.fullmatch(r"ld\.global\.nc\.u(\d+) \$0, \[\$1\];", asm)):
        raise Rejected(f"the interpreter does not know the instruction {asm}")
    (addresses,), word = args, getattr(tl, f"uint{match[1]}")
    pointer = tl.pointer_type(word)
    handle = TensorHandle(addresses.handle.data.astype(np.uint64), pointer)
    return tl.load(tl.tensor(handle, tl.block_type(pointer, list(handle.data.shape)))).to(dtype)


@functools.cache
def _rewritten(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _call(function, *args, **kwargs):
    return _rewritten(function.fn)(*args, **kwargs)


def _bind(function, instance, owner):
    return function if instance is None else types.MethodType(function, instance)


@contextlib.contextmanager
def _interpreting(builder):
    replacements = [
        (interpreter, "interpreter_builder", builder),
        (interpreter.interpreter_semantic, "builder", builder),
        (interpreter.ReduceOps, "generic_reduce", _reduce_as_tree),
        (interpreter.ScanOps, "generic_scan", _scan_by_doubling),
        (JITFunction, "__call__", _call),
        (JITFunction, "__get__", _bind),  # For methods such as `x.sum()`.
    ]
    replacements += [
        (libdevice, name, functools.partial(_elementwise, op)) for name, op in _LIBDEVICE.items()
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        language = types.SimpleNamespace(__globals__={"tl": tl, "core": core})
        stack.callback(interpreter._patch_lang(language).restore)
        stack.enter_context(mock.patch.object(tl, "inline_asm_elementwise", _inline_asm))
        # Triton 3.6 converts in a way that current NumPy refuses. Restoring the language undoes this too.
        tl.tensor.__index__ = lambda scalar: scalar.handle.data.item()
        stack.enter_context(np.errstate(all="ignore"))
        yield


def _argument(value, kind):
    if kind == "constexpr":
        return tl.constexpr(value)
    dtype = tl.str_to_ty(kind, None)
    data = np.array([value.data_ptr() if kind.startswith("*") else value], interpreter._get_np_dtype(dtype))
    return tl.tensor(TensorHandle(data, dtype), dtype)


def launch(function, grid, arguments, signature, debug):
    builder = _Builder([value for value in arguments.values() if isinstance(value, torch.Tensor)], debug)
    builder.set_grid_dim(*grid)
    with _interpreting(builder):
        values = {
            name: _argument(value, signature.get(name, "constexpr")) for name, value in arguments.items()
        }
        for z, y, x in itertools.product(*map(range, reversed(grid))):
            builder.set_grid_idx(x, y, z)
            function(**values)
