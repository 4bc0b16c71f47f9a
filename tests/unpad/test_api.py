"""What surrounds the pass: the wrapper, its options, and compiling with Inductor."""

import copy
import inspect
import io
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import inductor_nt

from .oracle import Pair, cases, make_mask
from .test_rules import FREE_OF_PADDING, D, Model, run, written_out


def batch(side="right", **shape):
    mask = make_mask(side, **shape)
    return torch.randn(*mask.shape, D), mask


def pooled(m, h, mask):
    return (written_out(m, h, mask) * mask[..., None]).sum(1)


def test_a_module_keeps_its_class_state_signature_copies_and_pickles():
    model, inputs = Model(pooled), batch()
    keys, signature, want = list(model.state_dict()), inspect.signature(model.forward), model(*inputs)
    assert inductor_nt.unpad(model, backend="eager") is model
    assert (type(model), list(model.state_dict()), inspect.signature(model.forward)) == (
        Model,
        keys,
        signature,
    )
    torch.testing.assert_close(model(*inputs), want)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert other.forward.module is other
    nn.init.zeros_(model.second.weight)
    torch.testing.assert_close(other(*inputs), want)


def test_a_function_with_a_mask_function():
    table, linear = nn.Embedding(9, D), nn.Linear(D, D)
    ids = torch.randint(1, 9, (5, 11)) * make_mask("gaps")
    unpadded = inductor_nt.unpad(
        lambda ids: linear(table(ids)), lambda ids: ids != 0, padding="zeros", backend="eager"
    )
    torch.testing.assert_close(unpadded(ids), linear(table(ids)) * (ids != 0)[..., None])


def test_one_warning_names_the_line():
    def centred(m, h, mask):
        return h - h.mean(1, keepdim=True)

    model, (x, mask) = inductor_nt.unpad(Model(centred), backend="eager"), batch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model(x, mask)
    (warning,) = [one for one in caught if "unpad" in str(one.message)]
    assert "h.mean(1, keepdim=True)" in str(warning.message) and warning.filename == __file__


def test_without_a_mask_the_model_runs_as_it_is():
    model, x = Model(lambda m, h, mask: h.mean(1)), batch()[0]
    want = model(x, None)
    torch.testing.assert_close(inductor_nt.unpad(model, backend="eager")(x, None), want)


def test_bad_arguments():
    with pytest.raises(ValueError, match="no argument 'mask'"):
        inductor_nt.unpad(Model(pooled), "mask")
    with pytest.raises(TypeError, match="must be an argument's name"):
        inductor_nt.unpad(Model(pooled), make_mask("left"))
    with pytest.raises(ValueError, match="padding must be"):
        inductor_nt.unpad(Model(pooled), padding="none")
    with pytest.raises(RuntimeError, match="Unrecognized mode=fast"):
        inductor_nt.unpad(Model(pooled), mode="fast")
    with pytest.raises(TypeError, match="has no option backed"):
        inductor_nt.unpad(Model(pooled), backed="eager")
    with pytest.raises(ValueError, match=r"\(B, S\) tensor or None, not shape \(5, 11, 8\)"):
        inductor_nt.unpad(Model(pooled), lambda x: x != 0)(*batch())


def test_a_packed_graph_that_does_not_compile_runs_padded():
    def backend(graph, inputs):
        if "inductor_nt" in graph.code:
            raise NotImplementedError("no such op")
        return graph.forward

    share, (reason,) = run(None, "right", Pair(Model(written_out), backend=backend))
    assert share == 0 and "failed" in reason


def test_varying_batches_compile_once_and_sync_once(monkeypatch):
    counter, syncs = CompileCounterWithBackend("eager"), []
    pair = Pair(Model(FREE_OF_PADDING["mean"]), backend=counter)
    run(None, "right", pair, lengths=(3, 2, 1))
    for name in ("tolist", "item", "__bool__"):
        stock = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, stock=stock: (syncs.append(1), stock(x))[1])
    for _ in range(50):
        lengths = torch.randint(2, 20, (int(torch.randint(2, 9, ())),))
        inputs = batch(lengths=[int(length) for length in lengths])
        syncs.clear()
        pair.observe((inputs[0].requires_grad_(), inputs[1]), {})
        assert len(syncs) == 1
    assert counter.frame_count == 1


def test_autocast(device):
    def partly_in_float32(m, h, mask):
        with torch.autocast(device.type, enabled=False):
            h = m.second(h.float())
        return pooled(m, h, mask)

    pair = Pair(Model(partly_in_float32).to(device), tolerance=0.1, backend="aot_eager")
    with torch.autocast(device.type, torch.bfloat16):
        assert pair.check([x.to(device) for x in batch("left")], {}, lambda y: y) == (1, [])


def test_a_checkpoint_still_saves_memory():
    def saved(rest):
        sizes = []
        pair = Pair(Model(rest))
        assert run(None, "left", pair) == (1, [])
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.numel()), x)[1], lambda x: x):
            x, mask = batch()
            pair.observe((x.requires_grad_(), mask), {})
        return sum(sizes)

    def checkpointed(m, h, mask):
        return checkpoint(written_out, m, h, mask, use_reentrant=False)

    assert saved(checkpointed) < saved(written_out) * 0.7


def test_dropout_is_drawn_once():
    def twice(m, h, mask):
        dropped = F.dropout(h, 0.5)
        return dropped, (dropped * mask[..., None]).sum(1)

    x, mask = batch()
    dropped, total = inductor_nt.unpad(Model(twice), backend="eager")(x, mask)
    assert 0.3 < (dropped[mask.bool()] == 0).float().mean() < 0.7
    torch.testing.assert_close(total, (dropped * mask[..., None]).sum(1))


def test_inductor_with_rows_rounded_up_for_cuda_graphs(device):
    def with_loss(m, h, mask):
        h = FREE_OF_PADDING["sdpa"](m, h, mask)
        return h, F.cross_entropy(h.mT, mask.where(mask > 0, -100))

    pair = Pair(Model(with_loss).to(device), backend="inductor", mode="reduce-overhead")
    for lengths in [(40, 3, 0, 9) * 4, (40, 30, 7, 1) * 4, (40, 1, 1, 2) * 4, (40,) * 16]:
        x, mask = (x.to(device) for x in batch("gaps", lengths=lengths))
        torch.compiler.cudagraph_mark_step_begin()
        assert pair.check((x, mask), {}, lambda out, mask=mask: (out[0][mask.bool()], out[1])) == (1, [])


def test_explain_gives_the_share_and_each_place_that_stays_padded():
    def convolved(m, h, mask):
        return m.second(torch.conv_transpose1d(h.mT, m.conv.weight, padding=1).mT)

    with torch.no_grad():
        report = inductor_nt.explain(inductor_nt.unpad(Model(convolved)), *batch())
    assert report.packed_share == pytest.approx(1 / 5)
    assert [finding.op for finding in report.stays_padded] == [
        "conv_transpose1d",
        "linear",
        "conv_transpose1d",
    ]
    assert report.stays_padded[0].source.endswith("m.conv.weight, padding=1).mT)")
    assert str(report).startswith(
        "Packed: 20% of the matmul work\nRows: 55 positions, 26 real, 26 computed\nStays padded: 3\n  conv_transpose1d: conv_transpose1d brings padded"
    )


@pytest.mark.full
def test_a_second_process_starts_from_a_warm_cache(tmp_path, monkeypatch):
    program = """
import torch, inductor_nt
from torch._dynamo.utils import counters
layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
inductor_nt.unpad(layer, lambda src_key_padding_mask: ~src_key_padding_mask)
layer(torch.randn(3, 5, 8), src_key_padding_mask=torch.arange(5) > torch.arange(3)[:, None]).sum().backward()
print(counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    runs = [
        subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True)
        for _ in range(2)
    ]
    assert [one.stdout.split() for one in runs] == [["0", "2"], ["1", "0"]]


def test_a_pipeline_is_refused_with_a_pointer_to_its_model():
    class Pipeline:
        def __init__(self):
            self.model = torch.nn.Linear(2, 2)

        def __call__(self, texts, **options):
            return self.model(torch.ones(len(texts), 2))

    with pytest.raises(TypeError, match=r"got a Pipeline\. Pass its model: unpad\(x\.model\)"):
        inductor_nt.unpad(Pipeline())


LATE_HOOKS = {
    "after": lambda part: part.register_forward_hook(lambda module, args, y: y * 3),
    "before": lambda part: part.register_forward_pre_hook(lambda module, args: args[0] * 3),
    "backward": lambda part: part.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 3,)),
}


@pytest.mark.filterwarnings("ignore:inductor_nt.unpad")
@pytest.mark.parametrize("as_function", cases([False, True], [False]))
@pytest.mark.parametrize("name", cases(LATE_HOOKS, ["after"]))
def test_hooks_that_come_and_go_after_the_first_call(name, as_function):
    padded, (x, mask) = Model(pooled), batch()
    model = copy.deepcopy(padded)
    function = (lambda x, attention_mask: model(x, attention_mask)) if as_function else model
    ours = inductor_nt.unpad(function, backend="eager")

    def check():
        got, want = ours(x, mask), padded(x, mask)
        grads = [torch.autograd.grad(y.sum(), own.first.weight) for y, own in ((got, model), (want, padded))]
        torch.testing.assert_close((got, grads[0]), (want, grads[1]), rtol=1e-4, atol=1e-4)

    check()
    for part in ("qkv", "second"):
        with LATE_HOOKS[name](getattr(model, part)), LATE_HOOKS[name](getattr(padded, part)):
            check()
        check()
