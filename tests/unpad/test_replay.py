"""Small batches without gradients run their layers as one CUDA graph."""

import copy
import threading

import pytest
import torch

import inductor_nt
from inductor_nt._unpad.emit import recording
from inductor_nt._unpad.emit.edges import rounded

from . import test_sharing, zoo
from .oracle import cases

MODELS = {
    "encoder": lambda: zoo.build("bert", "", num_hidden_layers=4),
    "decoder": lambda: zoo.build("qwen3", "", num_hidden_layers=4, use_cache=False),
    "windows": lambda: zoo.build("modernbert", "", num_hidden_layers=7),
}
LENGTHS = [(3, 11, 6), (9, 4, 8), (2, 17, 4), (5, 5, 12), (30, 30, 9), (3, 11, 6), (7, 2, 6, 6)]


def pair(name, device):
    padded = MODELS[name]().to(device).eval()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    return padded, inductor_nt.unpad(copy.deepcopy(padded), backend=backend)


def inputs(lengths, device):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(3, 30, mask.shape).to(device), "attention_mask": mask.to(device)}


def real(model, given):
    return model(**given).last_hidden_state[given["attention_mask"].bool()]


@pytest.mark.targets("cpu", "cuda")
@pytest.mark.parametrize("name", cases(MODELS, ["encoder"]))
@torch.inference_mode()
def test_replays_give_the_padded_values_and_overwrite_none(name, device, replays):
    padded, ours = pair(name, device)
    batches = [inputs(lengths, device) for lengths in (*LENGTHS, LENGTHS[0])]
    outputs = [ours(**given).last_hidden_state for given in batches]
    assert len(replays) >= 4
    for given, output in zip(batches, outputs):
        torch.testing.assert_close(
            output[given["attention_mask"].bool()], real(padded, given), rtol=1e-3, atol=1e-3
        )
    with pytest.warns(
        UserWarning, match="padded positions of an output are read"
    ):  # The first was not replayed.
        got = outputs[0].mean(1)
    torch.testing.assert_close(got, padded(**batches[0]).last_hidden_state.mean(1), rtol=1e-3, atol=1e-3)


@pytest.mark.full
@pytest.mark.targets("cpu", "cuda")
@torch.no_grad()
def test_replays_follow_weights_that_change_or_move(device, replays):
    (padded, ours), given = pair("encoder", device), inputs(LENGTHS[0], device)
    for change in (lambda x: x.data.mul_(1.5), lambda x: setattr(x, "data", x.data * 0.5)):
        for model in (padded, ours):
            change(model.encoder.layer[1].output.dense.weight)
        for _ in range(4):
            torch.testing.assert_close(real(ours, given), real(padded, given), rtol=1e-3, atol=1e-3)
    assert len(replays) == 4


@pytest.mark.full
@pytest.mark.targets("cpu", "cuda")
@torch.no_grad()
def test_shared_prefixes_are_replayed(device, replays):
    padded, ours = pair("decoder", device)
    for seed in (0, 0, 0, 1, 1, 1):
        given = {
            name: x.to(device)
            for name, x in test_sharing.padded(test_sharing.tree(seed), labels=False).items()
        }
        torch.testing.assert_close(real(ours, given), real(padded, given), rtol=1e-3, atol=1e-3)
    assert len(replays) >= 2
    assert inductor_nt.explain(ours, **given).rows.computed < given["attention_mask"].sum()


def test_nothing_is_recorded_beside_another_thread():
    done, seen = threading.Event(), []
    thread = threading.Thread(target=lambda: (seen.append(recording.is_safe()), done.wait()))
    thread.start()
    seen.append(recording.is_safe())
    done.set()
    thread.join()
    assert seen == [False, False]


def test_rounding_adds_few_rows_and_leaves_few_sizes():
    assert all(rows <= rounded(rows) <= max(rows * 17 / 16, rows + 15) for rows in range(1, 20_000))
    assert len(set(map(rounded, range(1, 1 << 14)))) < 120
