"""RNNs on padded tensors and on packed sequences, and a CRF after them."""

import types
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import inductor_nt
from inductor_nt._unpad.guard.recurrences import stretches

from .oracle import Pair, cases, make_mask

D, WORDS, TAGS = 8, 20, 3
full = pytest.mark.full


@pytest.fixture(autouse=True)
def fresh_frames():
    """What follows a break is cached on the code of a class that these tests share."""
    torch._dynamo.reset_code_caches()


class Recurrent(nn.Module):
    def __init__(self, rnn, first=None, read=lambda out, state: out):
        super().__init__()
        self.rnn, self.read, self.first = rnn, read, first or nn.Identity()
        self.head = nn.Linear((rnn.proj_size or rnn.hidden_size) * (1 + rnn.bidirectional), TAGS)

    def forward(self, x, attention_mask):
        x = self.first(x)
        out, state = self.rnn(x if self.rnn.batch_first else x.transpose(0, 1))
        return self.head(self.read(out if self.rnn.batch_first else out.transpose(0, 1), state))


def run(pair, side="right", may_read=False, **shape):
    mask = make_mask(side, **shape).to(next(pair.padded.parameters()).device)
    x = torch.randn(*mask.shape, D, requires_grad=True, device=mask.device)
    return pair.check((x, mask), {}, lambda y: y[mask.bool()] if y.dim() == 3 else y, may_read)


FORWARD = {
    "LSTM": lambda: Recurrent(nn.LSTM(D, 6, 2, batch_first=True), nn.Linear(D, D)),
    "GRU on an argument, time first": lambda: Recurrent(nn.GRU(D, 6)),
    "projections": lambda: Recurrent(nn.LSTM(D, 6, proj_size=4, bias=False), nn.Linear(D, D)),
    "tanh, one wide": lambda: Recurrent(nn.RNN(D, 1, batch_first=True)),
    "relu": lambda: Recurrent(nn.RNN(D, 6, 2, nonlinearity="relu", batch_first=True)),
}


@pytest.mark.parametrize("name", cases(FORWARD, ["LSTM", "GRU on an argument, time first"]))
def test_a_forward_rnn_skips_right_padding(name):
    pair = Pair(FORWARD[name]())
    assert run(pair) == (1, [])
    assert run(pair, lengths=(0, 4, 2, 4), width=7) == (1, [])
    assert run(pair, lengths=(5, 5)) == (1, [])
    share, reasons = run(pair, "left")
    assert 0 < share < 0.5 and "padding that comes before" in reasons[0]


@full
@pytest.mark.parametrize("name", FORWARD)
def test_one_sequence(name):
    assert run(Pair(FORWARD[name]()), lengths=(3,), width=7) == (1, [])


def test_stretches_hold_at_most_half_as_much_again():
    lengths = torch.empty(64).log_normal_(3, 1).long().sort(descending=True).values.tolist()
    parts = stretches(lengths)
    assert len(parts) <= 11
    assert sum(lengths) <= sum((end - start) * count for start, end, count in parts) <= 1.5 * sum(lengths)


READS = {
    "the last state": lambda out, state: state[1][-1],
    "the last column": lambda out, state: out[:, -1],
    "a mean": lambda out, state: out.mean(1),
}


@pytest.mark.parametrize("has_first", cases([False, True], [False]))
@pytest.mark.parametrize("name", cases(READS, ["the last state"]))
def test_padded_positions_that_are_read(name, has_first):
    first = nn.Linear(D, D) if has_first else None
    pair = Pair(Recurrent(nn.LSTM(D, 6, batch_first=True), first, READS[name]))
    run(pair, may_read=True)
    share, reasons = run(pair)
    assert share < 0.2 and any("an RNN's last state" in reason for reason in reasons)


def test_a_state_that_is_read_after_the_step():
    model, mask, x = Recurrent(nn.GRU(D, 6, batch_first=True)), make_mask("right"), torch.randn(5, 11, D)
    want = model.rnn(x)[1]
    state = inductor_nt.unpad(lambda x, attention_mask: model.rnn(x)[1], backend="eager")(x, mask)
    nn.init.zeros_(model.rnn.weight_hh_l0)
    with pytest.warns(UserWarning, match="an RNN's last state"):
        torch.testing.assert_close(state.sum(1), want.sum(1))


@full
def test_a_state_that_is_carried_from_step_to_step():
    first, rnn, mask = nn.Linear(D, D), nn.GRU(D, 6, batch_first=True), make_mask("right")

    def forward(x, attention_mask, state):
        return rnn(first(x), state)[1]

    ours, got, want = inductor_nt.unpad(forward, backend="eager"), None, None
    with pytest.warns(UserWarning, match="an RNN's last state"):
        for _ in range(3):
            x = torch.randn(5, 11, D)
            got, want = ours(x, mask, got).detach(), forward(x, mask, want).detach()
            nn.init.normal_(first.weight)
    torch.testing.assert_close(got, want)


@full
@pytest.mark.filterwarnings("ignore:inductor_nt.unpad")
@pytest.mark.parametrize("padding", ["exact", "zeros"])
@pytest.mark.parametrize("has_first", [False, True])
def test_a_state_that_the_model_keeps(has_first, padding):
    class Stateful(Recurrent):
        def forward(self, x, attention_mask):
            out, state = self.rnn(self.first(x), self.kept.state)
            self.kept.state = (state * self.head.weight[0]).detach()
            return self.head(out)

    model = Stateful(nn.GRU(D, 6, batch_first=True), nn.Linear(D, D) if has_first else None)
    model.kept = types.SimpleNamespace(state=None)
    pair = Pair(model, padding=padding, backend="eager")
    for _ in range(3):
        run(pair)
        with torch.no_grad():
            for weight in (*pair.padded.parameters(), *pair.ours.parameters()):
                weight *= 0.9


@full
@pytest.mark.filterwarnings("ignore:inductor_nt.unpad")
@torch.no_grad()
def test_a_last_state_is_never_zeros():
    rnn, x = nn.GRU(D, 6, batch_first=True), torch.randn(5, 11, D)
    ours = inductor_nt.unpad(lambda x, attention_mask: rnn(x)[1], padding="zeros", backend="eager")
    torch.testing.assert_close(ours(x, make_mask("right")), rnn(x)[1])


@full
def test_a_decoder_that_starts_from_a_guarded_state():
    class Two(Recurrent):
        def forward(self, x, attention_mask):
            return self.head(self.rnn(self.first(x), self.rnn(x)[1])[0])

    pair = Pair(Two(nn.GRU(D, 6, batch_first=True), nn.Linear(D, D)))
    run(pair)
    share, reasons = run(pair)
    assert 0.5 < share < 1 and reasons == ["an RNN's last state or its result at padded positions is read"]


HOOKS = {
    "a write": lambda rnn: rnn.register_forward_pre_hook(lambda _, args: (args[0].mul_(2),)),
    "a gradient's hook": lambda rnn: rnn.register_forward_hook(
        lambda _, args, result: args[0].register_hook(torch.neg) and None
    ),
    "a dict": lambda rnn: rnn.register_forward_hook(lambda _, args, result: {"out": result[0] * 2}),
    "weight_norm": lambda rnn: nn.utils.weight_norm(rnn, "weight_hh_l0"),
}


@full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_first", [False, True])
@pytest.mark.parametrize("name", HOOKS)
def test_hooks(name, has_first):
    first = nn.Linear(D, D) if has_first else nn.Identity()
    rnn, mask = nn.GRU(D, D, batch_first=True), make_mask("right")
    HOOKS[name](rnn)

    def model(x, attention_mask):
        h = first(x)
        return rnn(h)["out" if name == "a dict" else 0] + h

    x, found = torch.randn(5, 11, D, requires_grad=True), []
    for one in (inductor_nt.unpad(model, backend="eager"), model):
        y = one(x.clone(), mask)[mask.bool()]
        found.append((y, torch.autograd.grad(y.sum(), x)))
    torch.testing.assert_close(*found)


@full
@pytest.mark.filterwarnings("ignore")
def test_a_tangent():
    rnn, mask, x = nn.GRU(D, 6, batch_first=True), make_mask("right"), torch.randn(5, 11, D)
    model = Recurrent(rnn, nn.Linear(D, D))
    with forward_ad.dual_level():
        x = forward_ad.make_dual(x, x * 2)
        results = [one(x, mask) for one in (Pair(model).ours, model)]
        torch.testing.assert_close(*(forward_ad.unpack_dual(y).tangent for y in results))


@full
@pytest.mark.filterwarnings("ignore")
def test_a_transform():
    model, mask, x = FORWARD["relu"](), make_mask("right"), torch.randn(5, 11, D)
    gradient = torch.func.grad(lambda x, one: one(x, mask)[:, 0].sum())
    torch.testing.assert_close(gradient(x, Pair(model).ours), gradient(x, model))


@full
def test_real_positions_keep_their_dropout_when_the_others_are_read():
    rnn, mask = nn.LSTM(D, 6, 2, batch_first=True, dropout=0.5), make_mask("right")
    out = inductor_nt.unpad(lambda x, attention_mask: rnn(x)[0], backend="eager")(torch.randn(5, 11, D), mask)
    real = out[mask.bool()]
    with pytest.warns(UserWarning, match="an RNN's last state"):
        whole = out.detach().numpy()
    assert torch.equal(torch.from_numpy(whole)[mask.bool()], real) and whole.all()


@full
@pytest.mark.filterwarnings("error:inductor_nt.unpad")
def test_an_rnn_on_an_output():
    first, rnn, mask = nn.Linear(D, D), nn.GRU(D, 6, batch_first=True), make_mask("right")
    x, start = torch.randn(5, 11, D), torch.randn(1, 5, 6, requires_grad=True)
    ours = inductor_nt.unpad(lambda x, attention_mask: first(x), backend="eager")(x, mask)
    got, want = (rnn(h, start)[0][mask.bool()] for h in (ours, first(x)))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [start, first.weight]) for y in (got, want)))


def crf_loss(moves, scores, tags, mask):
    rows = torch.arange(len(scores))
    total, gold = scores[:, 0], scores[rows, 0, tags[:, 0]]
    for at in range(1, scores.shape[1]):
        following = (total[..., None] + moves + scores[:, at, None]).logsumexp(1)
        total = torch.where(mask[:, at, None], following, total)
        gold = gold + (scores[rows, at, tags[:, at]] + moves[tags[:, at - 1], tags[:, at]]) * mask[:, at]
    return (total.logsumexp(1) - gold).mean()


class Tagger(nn.Module):
    def __init__(self, packs, bidirectional=True, padding_idx=0):
        super().__init__()
        self.words, self.packs = nn.Embedding(WORDS, D, padding_idx), packs
        self.lstm = nn.LSTM(D, D, bidirectional=bidirectional, batch_first=True)
        self.emit = nn.Linear(D * (1 + bidirectional), TAGS)
        self.moves = nn.Parameter(torch.randn(TAGS, TAGS))

    def forward(self, ids, tags):
        x = self.words(ids)
        if self.packs:
            x = pack_padded_sequence(x, (ids != 0).sum(1).cpu(), batch_first=True, enforce_sorted=False)
        x, _ = self.lstm(x)
        if self.packs:
            x, _ = pad_packed_sequence(x, batch_first=True, total_length=ids.shape[1])
        return crf_loss(self.moves, self.emit(x), tags, ids != 0)


def tagged(**shape):
    mask = make_mask("right", (2, 5, 3), **shape)
    return torch.randint(1, WORDS, mask.shape) * mask, torch.randint(TAGS, mask.shape)


TAGGERS = {
    "packed sequences": lambda: Tagger(True, padding_idx=None),
    "packed sequences, with padding_idx": lambda: Tagger(True),
    "forward": lambda: Tagger(False, False),
    "forward, with no padding_idx": lambda: Tagger(False, False, None),
}


@pytest.mark.parametrize("name", cases(TAGGERS, ["packed sequences"]))
def test_a_tagger_with_no_mask(name):
    assert Pair(TAGGERS[name]()).check(tagged(width=6), {}, lambda loss: loss) == (1, [])


@pytest.mark.parametrize("padding_idx", cases([0, None], []))
def test_only_a_bidirectional_rnn_runs_padded(padding_idx):
    pair = Pair(Tagger(False, padding_idx=padding_idx))
    for _ in range(2):
        share, reasons = pair.check(tagged(), {}, lambda loss: loss)
        assert (
            share == pytest.approx(48 / (48 + 1024))
            and "a bidirectional RNN starts in the padding" in reasons
        )


@full
def test_one_warning_names_the_line_and_the_remedy():
    model = inductor_nt.unpad(Tagger(False), backend="eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(*tagged()), model(*tagged())
    (message,) = [str(one.message) for one in caught if "unpad" in str(one.message)]
    assert all(part in message for part in ("bidirectional", "self.lstm(x)", "pack_padded_sequence"))


@full
@pytest.mark.parametrize("name", ["LSTM", "GRU on an argument, time first"])
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def test_a_forward_rnn_under_inductor(name, device):
    assert run(Pair(FORWARD[name]().to(device), backend="inductor")) == (1, [])


@full
def test_a_tagger_under_inductor():
    model, inputs = Tagger(True), tagged()
    assert Pair(model, backend="inductor").check(inputs, {}, lambda loss: loss) == (1, [])
    assert inductor_nt.explain(inductor_nt.unpad(model), *inputs).packed_share == 1


class ByName(Recurrent):
    def forward(self, x, lengths=None, mask=None, padding_mask=None):
        return super().forward(x, None)


NAMED = {"lengths": lambda keep: keep.sum(1), "mask": lambda keep: keep, "padding_mask": lambda keep: ~keep}


@pytest.mark.parametrize("name", cases(NAMED, ["lengths"]))
def test_an_argument_that_is_named_as_a_mask_is_taken_for_one(name):
    pair, keep = Pair(ByName(nn.GRU(D, 6, batch_first=True), nn.Linear(D, D))), make_mask("right").bool()
    x = torch.randn(*keep.shape, D)
    assert pair.check([x], {name: NAMED[name](keep)}, lambda y: y[keep]) == (1, [])
    # A wrong one costs only time.
    pair.check([x], {name: NAMED[name](keep.roll(1, 0))}, lambda y: y[keep], may_read=True)


@full
@pytest.mark.filterwarnings("ignore")
def test_other_tracers_still_take_an_rnn():
    run(Pair(FORWARD["relu"]()))
    model, x = nn.Sequential(nn.GRU(D, 6)), torch.randn(3, 2, D)
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(model, fullgraph=True, backend="eager")(x)
    exported = torch.export.export(model, (x,)).module()
    for got in (compiled, exported(x), torch.jit.script(model)(x), torch.jit.trace(model, x)(x)):
        torch.testing.assert_close(got, model(x))
