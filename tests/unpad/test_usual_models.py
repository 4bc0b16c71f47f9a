"""Models from outside `transformers`' language families, written as people write them, with no ``mask=``."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import inductor_nt

from . import zoo
from .oracle import Pair, make_mask

D, ITEMS, TAGS = 8, 20, 3
pytestmark = pytest.mark.full


class SasRec(nn.Module):
    """Its attention is only causal, so under left padding real positions see the zeros that it puts there."""

    def __init__(self, hides_padding):
        super().__init__()
        self.items, self.positions = nn.Embedding(ITEMS, D, padding_idx=0), nn.Embedding(11, D)
        self.attention = nn.ModuleList(nn.MultiheadAttention(D, 2) for _ in range(2))
        self.mixers = nn.ModuleList(
            nn.Sequential(nn.Conv1d(D, D, 1), nn.ReLU(), nn.Conv1d(D, D, 1)) for _ in range(2)
        )
        self.norm, self.hides_padding = nn.LayerNorm(D), hides_padding

    def forward(self, history, targets):
        size, padding = history.shape[1], history == 0
        x = (self.items(history) + self.positions(torch.arange(size))) * ~padding.unsqueeze(-1)
        future = ~torch.ones(size, size, dtype=torch.bool).tril()
        hidden = padding if self.hides_padding else None
        for attention, mixer in zip(self.attention, self.mixers):
            x = x.transpose(0, 1)
            query = self.norm(x)
            x = (
                query
                + attention(
                    query,
                    x,
                    x,
                    attn_mask=future,
                    key_padding_mask=hidden,
                    need_weights=not self.hides_padding,
                )[0]
            )
            x = self.norm(x.transpose(0, 1))
            x = (x + mixer(x.transpose(-1, -2)).transpose(-1, -2)) * ~padding.unsqueeze(-1)
        return (self.norm(x) * self.items(targets)).sum(-1)


@pytest.mark.parametrize(
    "hides_padding, side", [(True, "left"), (True, "right"), (False, "right"), (False, "left")]
)
def test_sasrec(hides_padding, side):
    mask = make_mask(side)
    inputs = [torch.randint(1, ITEMS, mask.shape) * mask for _ in range(2)]
    share, reasons = Pair(SasRec(hides_padding)).check(inputs, {}, lambda y: y[mask.bool()])
    assert (share, reasons) == (1, [])


class Bert4Rec(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.positions = nn.Embedding(ITEMS, D, padding_idx=0), nn.Embedding(11, D)
        self.qkv, self.mix, self.head = nn.Linear(D, 3 * D), nn.Linear(D, D), nn.Linear(D, ITEMS)

    def forward(self, ids, labels):
        mask = (ids > 0).unsqueeze(1).repeat(1, ids.size(1), 1).unsqueeze(1)
        x = self.items(ids) + self.positions.weight.unsqueeze(0).repeat(len(ids), 1, 1)
        for _ in range(2):
            q, k, v = (y.view(len(x), -1, 2, D // 2).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
            weights = (q @ k.transpose(-2, -1) / 2).masked_fill(mask == 0, -1e9).softmax(-1)
            x = x + F.gelu(self.mix((weights @ v).transpose(1, 2).contiguous().view(len(x), -1, D)))
        return F.cross_entropy(self.head(x).view(-1, ITEMS), labels.view(-1), ignore_index=0)


def test_bert4rec():
    pair = Pair(Bert4Rec())
    for side in ("left", "right", "gaps"):
        mask = make_mask(side)
        inputs = [torch.randint(1, ITEMS, mask.shape) * mask for _ in range(2)]
        assert pair.check(inputs, {}, lambda loss: loss) == (1, [])


class Tagger(nn.Module):
    """An encoder, a BiLSTM and the partition function of a CRF."""

    def __init__(self):
        super().__init__()
        self.encoder, self.lstm = zoo.build("bert"), nn.LSTM(32, D, bidirectional=True, batch_first=True)
        self.emit, self.moves = nn.Linear(2 * D, TAGS), nn.Parameter(torch.randn(TAGS, TAGS))

    def forward(self, input_ids, attention_mask):
        x = self.encoder(input_ids, attention_mask=attention_mask).last_hidden_state
        x = pack_padded_sequence(x, attention_mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
        scores = self.emit(pad_packed_sequence(self.lstm(x)[0], batch_first=True)[0])
        total = scores[:, 0]
        for at in range(1, scores.shape[1]):
            following = (total[..., None] + self.moves + scores[:, at, None]).logsumexp(1)
            total = torch.where(attention_mask[:, at, None].bool(), following, total)
        return total.logsumexp(1)


def test_a_bilstm_crf_on_an_encoder():
    share, reasons = Pair(Tagger()).check((), zoo.batch("right"), lambda total: total)
    assert (share, reasons) == (1, [])


def test_multiple_choice():
    pair = Pair(zoo.build("bert", "ForMultipleChoice"))
    for side in ("right", "left", "gaps"):
        inputs = {name: x.view(3, 2, -1) for name, x in zoo.batch(side, lengths=(3, 9, 6, 2, 4, 5)).items()}
        assert pair.check((), inputs | {"labels": torch.tensor([0, 1, 1])}, lambda out: out.loss) == (1, [])


def test_a_sparse_optimizer_steps_the_entry_that_only_padding_looks_up():
    mask, found = make_mask("right"), []
    ids = torch.randint(1, ITEMS, mask.shape) * mask
    for wrap in (lambda model: inductor_nt.unpad(model, backend="eager"), lambda model: model):
        torch.manual_seed(0)
        table, layer = nn.Embedding(ITEMS, D, sparse=True), nn.Linear(D, D)
        model = wrap(lambda ids, attention_mask, a=table, b=layer: b(a(ids)) * attention_mask[..., None])
        optimizer = torch.optim.SparseAdam(table.parameters(), 0.1)
        for real in (torch.ones_like(mask), mask):
            optimizer.zero_grad()
            model(ids, real).square().sum().backward()
            optimizer.step()
        found.append(table.weight)
    torch.testing.assert_close(*found)
