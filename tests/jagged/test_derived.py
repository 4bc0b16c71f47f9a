"""What eager mode keeps from one call to the next: row ids, checks of the offsets, and launches."""

import gc
import weakref

import pytest
import torch

from inductor_nt import ops
from inductor_nt._layout import derived, sequences
from inductor_nt._primitives.row_ids import plan

from .batches import Form
from .kernel_checks import check_folds, run_folds
from .test_eager_kernels import gpu, launched  # noqa: F401

WRITES = {
    "in place": lambda offsets, new: offsets.copy_(new),
    "through data": lambda offsets, new: offsets.data.copy_(new),
}


def check_a_change_is_seen(write, device):
    offsets, dense = torch.tensor([0, 2, 4, 4], device=device), torch.tensor([1.0, 2, 3], device=device)
    assert ops.broadcast(dense, offsets, 6).tolist() == [1, 1, 2, 2, 0, 0]
    write(offsets, torch.tensor([1, 1, 3, 6]))
    assert ops.broadcast(dense, offsets, 6).tolist() == [0, 2, 2, 3, 3, 3]
    assert ops.row_ids(offsets, 6).tolist() == [-1, 1, 1, 2, 2, 2]
    assert ops.sum(torch.ones(6, device=device), offsets).tolist() == [0, 2, 3]


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_changed_offsets_are_read_again(write, mode, device):
    with mode():
        check_a_change_is_seen(write, device)


def test_a_kernel_takes_stale_row_ids_as_a_hint(gpu, monkeypatch):  # noqa: F811
    kept = {}
    monkeypatch.setattr(plan, "once", lambda *args: kept.setdefault(0, args[-1]()))
    check_a_change_is_seen(WRITES["through data"], gpu)
    assert kept


def test_offsets_that_turn_bad_are_refused():
    offsets = torch.tensor([0, 2, 4])
    ops.sum(torch.ones(4), offsets)
    offsets.numpy()[1] = 5
    with pytest.raises(RuntimeError, match="offsets"):
        ops.sum(torch.ones(4), offsets)


def test_offsets_are_checked_once_and_not_kept_alive(monkeypatch):
    checks, check = [], sequences.checked_bounds
    monkeypatch.setattr(sequences, "checked_bounds", lambda *args: checks.append(0) or check(*args))
    form, names = Form(holes=True), ["sum", "amin", "softmax", "cumsum", "row ids", "argmax"]
    offsets, lengths = form.layout()
    for _ in range(2):
        check_folds(names, form, form.values(), lambda values, *_: run_folds(names)(values, offsets, lengths))  # noqa: F821
    assert len(checks) == 1
    key, alive = id(offsets), weakref.ref(offsets)
    del offsets
    gc.collect()
    assert alive() is None and key not in derived._entries


def test_batches_that_stay_alive_do_not_each_keep_their_row_ids():
    batches = [torch.tensor([0, size]) for size in range(1, 100)]
    for size, offsets in enumerate(batches, 1):
        assert ops.row_ids(offsets, size).tolist() == [0] * size
    assert len(derived._entries) <= 32


def test_launches_are_replayed_on_new_tensors(gpu, monkeypatch):  # noqa: F811
    names, forms = ["sum", "softmax", "cumsum", "argmax"], [Form((300, 0, 5)), Form((1, 297, 7))]
    check_folds(names, forms[0], forms[0].values(device=gpu), run_folds(names))
    with monkeypatch.context() as patch:
        patch.delattr("inductor_nt._kernels.eager_triton.prepare")
        check_folds(names, forms[1], forms[1].values(device=gpu), run_folds(names))
    # The same shape, but with other strides, then no longer aligned, and then one that has to be copied.
    check_folds(names, forms[1], forms[1].values(device=gpu).T.contiguous().T, run_folds(names))
    check_folds(names, forms[1], torch.randn(305 * 6 + 1, device=gpu)[1:].view(305, 6), run_folds(names))
    for _ in range(2):
        check_folds(["sum"], forms[1], forms[1].values(device=gpu, trailing=(2, 3)).mT, run_folds(["sum"]))


@pytest.mark.parametrize("ends", [(0, 70_000), (0, 69_990), (7, 70_000)], ids=str)
def test_a_large_gradient_is_masked_as_the_offsets_were_in_the_forward_pass(ends, device):
    offsets = torch.tensor([ends[0], 100, ends[1]], device=device)
    values = torch.ones(70_000, 128, device=device, requires_grad=True)
    result = (torch.nested.nested_tensor_from_jagged(values, offsets) * 2).values()
    result.sum().item()  # What was sent to the host has now arrived.
    offsets.data.copy_(torch.tensor([0, 100, 70_000]))
    result.backward(torch.ones_like(result))
    want = torch.zeros(70_000, 128)
    want[slice(*ends)] = 2
    assert torch.equal(values.grad.cpu(), want)
