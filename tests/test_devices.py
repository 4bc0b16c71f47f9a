"""Eager NJT on MPS and XPU: every ATen op that it runs must have a kernel there."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import DeviceAssertion, disabled, dispatch, is_present, metal
from harness.absent_device import pretend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from inductor_nt import _primitives, ops
from inductor_nt._compat import aten as kernels
from inductor_nt._plugin.changes import add_kernels
from inductor_nt._plugin.undo import UndoLog

aten = torch.ops.aten
PAD, UNPAD = aten._jagged_to_padded_dense_forward.default, aten._padded_dense_to_jagged_forward.default
KEYS = {"mps": torch.DispatchKey.MPS, "xpu": torch.DispatchKey.XPU}
absent = pytest.mark.parametrize("name", KEYS)


class Recorder(TorchDispatchMode):
    """Runs the primitives' eager implementations on fake tensors, and notes each ATen op and dtype."""

    def __init__(self):
        super().__init__()
        self.ops, self.dtypes = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "inductor_nt":
            with self:
                return func._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_cpu:
            return result
        if func.namespace == "aten":
            self.ops.add(str(func))
        if isinstance(result, torch.Tensor):
            self.dtypes.add(result.dtype)
        return result


@contextlib.contextmanager
def fake(name):
    with (
        mock.patch("torch.cuda.is_available", lambda: False),  # Or fake tensors would start up their device.
        pretend(name),
        FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True),
    ):
        yield torch.device(name, 0)


def run_primitives(values, dense, offsets, lengths):
    layout, total = (offsets, lengths), len(values)
    _primitives.to_padded(values, *layout, 4, 1)
    _primitives.from_padded(dense, *layout, total)
    _primitives.from_padded(dense.transpose(0, 1).contiguous().transpose(0, 1), *layout, total)
    _primitives.broadcast(dense, *layout, total)
    _primitives.row_ids(*layout, total)
    _primitives.repack(values, offsets, offsets, offsets.diff(), total, True)
    _primitives.segment_cumsum(values, *layout, True)
    _primitives.segment_ties(values, *layout, True)
    for reduction in ("sum", "prod", "amax", "amin"):
        _primitives.segment_reduce(values, *layout, reduction, values.dtype)
    if values.is_floating_point():
        _primitives.segment_reduce(values, *layout, "logsumexp", values.dtype)
        _primitives.segment_softmax(values, *layout, False)
        _primitives.segment_softmax(values, *layout, True)
        _primitives.matmul(values, dense, *layout)
        _primitives.contract(values, values, *layout)


@absent
def test_eager_primitives_use_only_what_the_device_has(name):
    with fake(name) as device, Recorder() as recorder:
        offsets = torch.empty(4, dtype=torch.int32, device=device)
        for dtype, lengths in [(torch.bfloat16, None), (torch.float32, offsets.diff()), (torch.bool, None)]:
            values, dense = (torch.empty(shape, dtype=dtype, device=device) for shape in [(9, 2), (3, 2, 2)])
            run_primitives(values, dense, offsets, lengths)
    assert "aten.searchsorted.Tensor" in recorder.ops
    assert torch.float64 not in recorder.dtypes
    if name == "xpu" and not dispatch.lists_xpu():
        recorder.ops.remove("aten._assert_async.msg")  # XPU has it, but 2.11's table lacks even the MPS one.
    assert [op for op in sorted(recorder.ops) if not dispatch.has_kernel(op, name)] == []


@absent
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16], ids=str)
def test_conversion_kernels(name, dtype):
    if name == "xpu" and torch.xpu._is_compiled():
        pytest.skip("this build has kernels of its own")
    device = torch.device(name if is_present(name) else "cpu")  # Ours run on CPU tensors too.
    values = torch.randint(5, (5, 2, 3)).to(dtype)
    offsets = [torch.tensor([0, 2, 2, 5], device=device)]
    with torch.inference_mode():
        padded = PAD._op_dk(KEYS[name], values.to(device), offsets, [4], 1.0)
        restored = UNPAD._op_dk(KEYS[name], padded, offsets, 5)
    expected = torch.ones(3, 4, 2, 3, dtype=dtype)
    expected[0, :2], expected[2, :3] = values[:2], values[2:]
    torch.testing.assert_close(padded.cpu(), expected, rtol=0, atol=0)
    torch.testing.assert_close(restored.cpu(), values, rtol=0, atol=0)


def test_a_kernel_that_torch_has_is_kept():
    def ours(*args):
        raise AssertionError("torch's kernel was replaced")

    log = UndoLog()
    add_kernels([(PAD, "CPU", ours)])(log, torch.ops, "aten")
    try:
        padded = PAD._op_dk(torch.DispatchKey.CPU, torch.ones(1, 1), [torch.tensor([0, 1])], [2], 0.0)
    finally:
        log.undo()
    assert padded.flatten().tolist() == [1, 0]


def test_disable_removes_the_kernels():
    with disabled():
        assert not PAD.has_kernel_for_dispatch_key(KEYS["mps"])
    assert PAD.has_kernel_for_dispatch_key(KEYS["mps"])


def test_metal_assertion(monkeypatch):
    monkeypatch.setattr("torch.mps.compile_shader", metal.compile_shader)
    monkeypatch.setattr(kernels, "_assert_kernel", kernels._assert_kernel.__wrapped__)
    kernels.assert_async_on_mps(torch.tensor(True), 'the "offsets" are 100% wrong')
    with pytest.raises(DeviceAssertion, match="offsets  are 100% wrong"):
        kernels.assert_async_on_mps(torch.tensor(0.0), 'the "offsets" are 100% wrong')


def make_and_move(device):
    sequences = [torch.ones(2, 2, 8), torch.ones(3, 2, 8)]
    return [
        torch.nested.nested_tensor(sequences, layout=torch.jagged, device=device),
        torch.nested.nested_tensor(sequences, layout=torch.jagged).to(device),
        torch.nested.nested_tensor([], layout=torch.jagged, device=device),
        torch.nested.nested_tensor([], layout=torch.jagged).to(device),
    ]


def test_creating_and_moving(device):
    for njt, rows in zip(make_and_move(device), [[2, 3], [2, 3], [], []]):
        assert njt.device.type == njt.offsets().device.type == device.type
        assert [len(sequence) for sequence in njt.unbind()] == rows
        assert njt.sum(1).sum().item() == 16 * sum(rows)
        assert njt.to_padded_tensor(0).shape[:2] == (len(rows), max(rows, default=0))


@absent
def test_creating_and_moving_on_an_absent_device(name):
    with fake(name) as device:
        batches = make_and_move(device)
        for njt, batch in zip(batches, [2, 2, 0, 0]):
            assert njt.device == njt.offsets().device == device
            assert njt.sum(1).shape[0] == batch
            assert ops.to_padded(njt.values(), njt.offsets(), 3).device == device
        heads = batches[1].transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        assert (attended.device, attended.shape) == (device, heads.shape)
