import pytest
import torch

from inductor_nt._unpad.emit import recording, training
from inductor_nt._unpad.emit.compiler import Compiler


@pytest.fixture(autouse=True)
def fresh_frames():
    torch._dynamo.reset()


def record_on_the_cpu(pool, run, like):
    """A replay runs the function again. As in a pool, it then finds NaN in the tensors of all that it does not follow."""
    results = run([torch.zeros_like(x) for x in like])
    with torch.inference_mode(False):
        inputs, outputs = (
            [None if x is None else torch.empty_like(x) for x in own] for own in (like, results)
        )
    tensors = vars(pool).setdefault("tensors", [])
    tensors += [*inputs, *outputs]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def replay():
        given = [x.clone() for x in inputs]
        with torch.inference_mode():
            for x in tensors:
                x is None or x.fill_(torch.nan if x.is_floating_point() else 1 << 30)
        with torch.inference_mode(modes[1]), torch.set_grad_enabled(modes[0]):
            results = run(given)
        with torch.inference_mode():
            for own, result in zip(outputs, results, strict=True):
                own is None or own.copy_(result)

    return recording.Recording(replay, inputs, outputs)


@pytest.fixture
def replays(device, monkeypatch):
    """Counts those of CUDA graphs, which are emulated on the CPU."""
    counted, record = [], recording.Pool.record
    if device.type == "cpu":
        record = record_on_the_cpu
        monkeypatch.setattr(recording, "DEVICES", {"cpu"})
        monkeypatch.setattr(recording, "most_rows", lambda *_: 256)
        monkeypatch.setattr(recording, "stream_of", lambda device: 0)
        monkeypatch.setattr(recording, "allocated", lambda device: 0)
        monkeypatch.setattr(recording, "memory", lambda device: (1 << 32, 1 << 32))
        monkeypatch.setattr(Compiler, "may_replay", True)

    def counting(*args):
        graph = record(*args)
        return graph._replace(replay=lambda: (counted.append(1), graph.replay()))

    monkeypatch.setattr(recording.Pool, "record", counting)
    monkeypatch.setattr(training, "_PATIENCE", 1)
    monkeypatch.setattr(recording, "is_safe", lambda: not recording.is_watched())  # pytest-xdist has threads.
    return counted
