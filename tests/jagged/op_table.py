"""Every op that the plugin takes over on an NJT.

A row's function runs once on NJTs, and once on each sequence as a dense batch of one. Its argument has:
x and y (jagged), labels (jagged classes), q (one entry per sequence, size 1 along the ragged dim), w (a matrix
per sequence), table (a (1, S, ...) position table), gain (one entry per feature), and j, the ragged dim.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import inductor_nt


class Row(NamedTuple):
    family: str
    op: str  # As the docs' coverage table spells it.
    fn: Callable
    loop: Callable | None = None  # Where a dense batch of one spells the op differently.
    empty: Callable | None = None  # dtype -> each output's value for an empty sequence, where dense raises.
    whole: bool = False  # Judged on all rows joined into one sequence.
    integers: bool = False  # Also for integers and bool.
    needs_rows: bool = False  # No sequence may be empty.
    rank: int | None = 3  # Of x, with dim 1 ragged. None for any rank and any ragged dim.
    syncs: bool = False  # The size of its result depends on the data.


def lowest(dtype):
    if dtype == torch.bool:
        return False
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).min


def highest(dtype):
    if dtype == torch.bool:
        return True
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max


def numeric(x):
    return x.byte() if x.dtype == torch.bool else x


def cut(table, t):
    return table.narrow(t.j, 0, t.x.shape[t.j])


def classes_second(t, **options):
    return F.cross_entropy(t.x.transpose(1, 2), t.labels, **options)


def standardised(t, centre=True):
    x = t.x - t.x.mean() if centre else t.x
    return x * (x.square().mean() + 1e-5).rsqrt()


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x


def distances(a, b, p):
    return torch.cdist(widened(a), widened(b), p).to(a.dtype)


def per_row(*losses):
    """Their dense forms take (N, C) samples. Some lack bfloat16, and leave the mean of no samples undefined."""

    def row(op, operands):
        def loss(t, each):
            given = [each(widened(x)) for x in operands(t)]
            return getattr(F, op.removeprefix("F."))(*given).to(t.x.dtype)

        return (
            op,
            lambda t: loss(t, lambda x: x),
            {"loop": lambda t: loss(t, lambda x: x[0]), "needs_rows": True},
        )

    return [row(*loss) for loss in losses]


def family(name, *rows, **shared):
    return [Row(name, op, fn, **{**shared, **(options[0] if options else {})}) for op, fn, *options in rows]


INT = {"integers": True}
LOW = {"empty": lambda dtype: [lowest(dtype), 0], "integers": True}
HIGH = {"empty": lambda dtype: [highest(dtype), 0], "integers": True}
ZERO = {"empty": lambda dtype: [0]}

ROWS = [
    *family(
        "Reductions",
        ("sum", lambda t: t.x.sum(t.j), INT),
        ("sum", lambda t: torch.sum(t.x, dim=t.j, keepdim=True, dtype=torch.float32), INT),
        ("mean", lambda t: t.x.mean(t.j)),
        ("prod", lambda t: t.x.prod(t.j), INT),
        ("amax", lambda t: t.x.amax(t.j), LOW),
        ("amin", lambda t: t.x.amin(t.j, keepdim=True), HIGH),
        ("max", lambda t: tuple(t.x.max(t.j)), LOW),
        ("min", lambda t: tuple(t.x.min(t.j, keepdim=True)), HIGH),
        ("argmax", lambda t: numeric(t.x).argmax(t.j), ZERO | INT),
        ("argmin", lambda t: numeric(t.x).argmin(t.j, keepdim=True), ZERO | INT),
        ("any", lambda t: (t.x > 0).any(t.j), INT),
        ("all", lambda t: t.x.all(t.j), INT),
        ("var", lambda t: t.x.var(t.j)),
        ("std", lambda t: t.x.std(t.j, correction=0, keepdim=True)),
        ("logsumexp", lambda t: t.x.logsumexp(t.j)),
        ("linalg.vector_norm", lambda t: torch.linalg.vector_norm(t.x, dim=t.j)),
        ("linalg.vector_norm", lambda t: torch.linalg.vector_norm(t.x, math.inf, t.j), ZERO),
        ("norm", lambda t: t.x.norm(3, t.j)),
        rank=None,
    ),
    *family(
        "Several dims",
        ("sum", lambda t: t.x.sum((1, 2)), INT),
        ("mean", lambda t: t.x.mean((-1, 1), keepdim=True)),
        ("amax", lambda t: t.x.amax((1, 2)), LOW),
        ("var", lambda t: t.x.var((1, 2), unbiased=False)),
        ("logsumexp", lambda t: t.x.logsumexp((1, 2))),
    ),
    *family(
        "Whole batch",
        ("sum", lambda t: t.x.sum(), INT),
        ("sum", lambda t: t.x.sum((0, t.j), keepdim=True), INT),
        ("mean", lambda t: t.x.mean()),
        ("prod", lambda t: t.x.prod(), INT),
        ("max", lambda t: t.x.max(), INT | {"needs_rows": True}),
        ("amin", lambda t: t.x.amin((0, t.j)), INT | {"needs_rows": True}),
        ("argmax", lambda t: t.x.argmax(), {"needs_rows": True, "rank": 3}),
        ("all", lambda t: (t.x > -9).all()),
        ("std", lambda t: t.x.std()),
        ("logsumexp", lambda t: t.x.logsumexp((0, t.j))),
        ("norm", lambda t: t.x.norm()),
        whole=True,
        rank=None,
    ),
    *family(
        "Normalisations",
        ("softmax", lambda t: t.x.softmax(t.j)),
        ("log_softmax", lambda t: F.log_softmax(t.x, dim=t.j - t.x.dim())),
        ("F.softmin", lambda t: F.softmin(t.x, dim=t.j)),
        ("F.normalize", lambda t: F.normalize(t.x, dim=t.j)),
        (
            "F.layer_norm",
            lambda t: F.layer_norm(t.x, t.x.shape[1:], t.gain, t.gain.sin()),
            {"loop": lambda t: standardised(t) * t.gain + t.gain.sin(), "rank": 3},
        ),
        (
            "F.rms_norm",
            lambda t: F.rms_norm(t.x, t.x.shape[1:], eps=1e-5),
            {"loop": lambda t: standardised(t, centre=False)},
        ),
        rank=None,
    ),
    *family(
        "Scans and order",
        ("cumsum", lambda t: t.x.cumsum(t.j)),
        ("flip", lambda t: t.x.flip(t.j)),
        ("flip", lambda t: torch.flip(t.x, (1, 2)), {"rank": 3}),
        (
            "inductor_nt.positions",
            lambda t: inductor_nt.positions(t.x),
            {"loop": lambda t: torch.arange(t.x.shape[t.j])[None]},
        ),
        rank=None,
        integers=True,
    ),
    *family(
        "Indexing",
        ("x[:, i]", lambda t: t.x[:, 0], {"needs_rows": True}),
        ("x[:, i]", lambda t: t.x[:, -1, 1:], {"needs_rows": True}),
        ("select", lambda t: t.x.select(t.j, -1), {"needs_rows": True, "rank": None}),
        ("x[:, a:b]", lambda t: t.x[:, :2], {"syncs": True}),
        ("x[:, a:b]", lambda t: t.x[:, -4:], {"syncs": True}),
        ("x[:, a:b]", lambda t: numeric(t.x)[:, 1:] * numeric(t.y)[:, :-1], {"syncs": True}),
        (
            "x[:, a:b]",
            lambda t: t.x[(*(slice(None) for _ in range(t.j)), slice(1, -1))],
            {"syncs": True, "rank": None},
        ),
        ("cat", lambda t: torch.cat([t.q, t.x, t.y], t.j), {"syncs": True, "rank": None}),
        ("contiguous", lambda t: t.x.contiguous(), {"syncs": True, "rank": None}),
        integers=True,
    ),
    *family(
        "Broadcasting",
        ("x + (B, 1, D)", lambda t: t.x * t.q, INT),
        ("x + (B, 1, D)", lambda t: t.q - t.x / t.q.exp()),
        ("x + (1, S, D)", lambda t: t.x + t.table, {"loop": lambda t: t.x + cut(t.table, t)}),
        ("expand_as", lambda t: t.q.expand_as(t.x), INT),
        ("where", lambda t: torch.where(t.x > 0, t.y, t.q), INT),
        ("masked_fill", lambda t: t.x.masked_fill(t.q > 0, 1), INT),
        rank=None,
    ),
    *family(
        "Matmul",
        ("x @ (B, D, E)", lambda t: t.x @ t.w),
        ("x @ (B, D, E)", lambda t: t.w.mT @ t.x.transpose(1, 2)),
        ("x @ (D, E)", lambda t: t.x @ torch.outer(t.gain, t.gain.cos())),
        ("(B, D, j) @ (B, j, E)", lambda t: t.x.transpose(1, 2) @ t.y[..., :4]),
        ("bmm", lambda t: torch.bmm(t.x, t.w)),
        (
            "x @ (B, D, E)",
            lambda t: t.x.unflatten(2, (2, -1)).transpose(1, 2) @ t.w.unflatten(1, (2, -1)),
        ),
    ),
    *family(
        "Losses",
        ("F.mse_loss", lambda t: F.mse_loss(t.x, t.y)),
        ("F.mse_loss", lambda t: F.mse_loss(t.x, t.y, reduction="none"), {"whole": False}),
        ("F.l1_loss", lambda t: F.l1_loss(t.x, t.y, reduction="sum")),
        ("F.smooth_l1_loss", lambda t: F.smooth_l1_loss(t.x, t.y, beta=0.5)),
        ("F.huber_loss", lambda t: F.huber_loss(t.x, t.y)),
        (
            "F.binary_cross_entropy_with_logits",
            lambda t: F.binary_cross_entropy_with_logits(
                t.x, (t.y > 0).to(t.x.dtype), pos_weight=t.gain.detach().exp()
            ),
        ),
        (
            "F.cross_entropy",
            lambda t: F.cross_entropy(t.x, t.labels, ignore_index=2),
            {"loop": lambda t: classes_second(t, ignore_index=2)},
        ),
        (
            "F.cross_entropy",
            lambda t: classes_second(t, reduction="none", label_smoothing=0.1),
            {"whole": False},
        ),
        ("F.nll_loss", lambda t: F.nll_loss(t.x.transpose(1, 2), t.labels, reduction="sum")),
        ("F.binary_cross_entropy", lambda t: F.binary_cross_entropy(t.x.sigmoid(), t.y.detach().sigmoid())),
        ("F.kl_div", lambda t: F.kl_div(t.x, t.y, reduction="sum", log_target=True)),
        ("F.poisson_nll_loss", lambda t: F.poisson_nll_loss(t.x, t.y)),
        ("F.gaussian_nll_loss", lambda t: F.gaussian_nll_loss(t.x, t.y, t.y[..., 0].exp(), full=True)),
        ("F.soft_margin_loss", lambda t: F.soft_margin_loss(t.x, t.y.detach().sign())),
        ("F.hinge_embedding_loss", lambda t: F.hinge_embedding_loss(t.x, t.y.detach().sign())),
        ("F.margin_ranking_loss", lambda t: F.margin_ranking_loss(t.x, t.y, t.y.detach().sign(), 0.5)),
        *per_row(
            ("F.multi_margin_loss", lambda t: (t.x, t.labels)),
            ("F.multilabel_margin_loss", lambda t: (t.x, (t.y > 0).long() * 3)),
            ("F.multilabel_soft_margin_loss", lambda t: (t.x, (t.y > 0).to(t.x.dtype))),
            ("F.cosine_embedding_loss", lambda t: (t.x, t.y, t.labels % 2 * 2 - 1)),
            ("F.triplet_margin_loss", lambda t: (t.x, t.y, t.x * t.y)),
            ("F.triplet_margin_with_distance_loss", lambda t: (t.x, t.y, t.x * t.gain)),
        ),
        whole=True,
    ),
    *family(
        "Other dims",
        ("sum", lambda t: t.x.sum(-1), INT),
        ("mean", lambda t: t.x.mean(2, keepdim=True)),
        ("max", lambda t: tuple(t.x.max(-1))),
        ("var", lambda t: t.x.var(-1)),
        ("softmax", lambda t: t.x.softmax(2)),
        ("softmax", lambda t: t.x.transpose(1, 2).softmax(-2)),
        ("log_softmax", lambda t: t.x.log_softmax(-1)),
        ("cumsum", lambda t: t.x.cumsum(-1)),
        ("F.normalize", lambda t: F.normalize(t.x, dim=-1)),
        ("F.layer_norm", lambda t: F.layer_norm(t.x, t.x.shape[2:])),
        ("x[..., a:b]", lambda t: t.x[..., 1:4], INT),
        ("x[..., i]", lambda t: t.x[..., None, 2], INT),
        ("chunk", lambda t: t.x.chunk(3, -1)),
        ("split", lambda t: t.x.split([2, 4], dim=2)),
        ("cat", lambda t: torch.cat([t.x, t.q.expand_as(t.x), t.y], -1)),
        ("stack", lambda t: torch.stack([t.x, t.y], 1).unbind(1)),
        ("squeeze", lambda t: t.x.unsqueeze(1).squeeze(1)),
        ("reshape", lambda t: t.x.reshape(*t.x.shape[:2], 3, 2).transpose(2, 3).flatten(2)),
        ("F.linear", lambda t: F.linear(t.x, torch.outer(t.gain, t.gain.cos()), t.gain) / (t.q.abs() + 2)),
        ("topk", lambda t: t.x.topk(2).values),
        ("gather", lambda t: t.x.gather(2, t.labels.unsqueeze(-1))),
        ("scatter", lambda t: t.x.scatter(2, t.labels.unsqueeze(-1), t.y[..., :1])),
        ("sort", lambda t: tuple(t.x.mT.sort(1))),
        ("F.pad", lambda t: F.pad(t.x, (1, 2, 0, 0), value=3.0)),
        (
            "fft.rfft",
            lambda t: torch.view_as_real(torch.fft.rfft(widened(t.x))).to(t.x.dtype),
            {"needs_rows": True},
        ),
        ("roll", lambda t: t.x.roll(2, -1), INT),
        ("repeat", lambda t: t.x.repeat(1, 1, 2), INT),
        ("x[..., index]", lambda t: (t.x[..., [3, 0, 0]], t.x.mT[:, [[1], [2]]])),
        ("expand", lambda t: t.x.mT[:, :, None].expand(-1, -1, 2, -1).flatten(1, 2), INT),
        ("permute", lambda t: t.x.unflatten(2, (2, -1)).permute(0, 3, 1, 2).movedim(2, 3), INT),
    ),
    *family(
        "Pointwise",
        ("F.leaky_relu", lambda t: F.leaky_relu(t.x) + F.mish(t.y)),
        ("x * weight", lambda t: t.x.softmax(t.j).log() * t.gain.sum().view(1)),
        ("mul_", lambda t: (t.x * 2).mul_(t.q).addcmul_(t.y, t.gain.sum().view(1)).relu_()),
        rank=None,
    ),
    *family(
        "Tables and distances",
        ("table[x]", lambda t: t.gain[t.labels]),
        ("F.embedding", lambda t: F.embedding(t.labels, torch.outer(t.gain, t.gain.cos()))),
        ("einsum", lambda t: torch.einsum("btd,de,bte->bet", t.x, torch.outer(t.gain, t.gain.cos()), t.y)),
        ("einsum", lambda t: torch.einsum("...td,...de->...te", t.x, t.w)),
        ("einsum", lambda t: torch.einsum("bhd,bthd->bht", t.q.view(-1, 2, 3), t.x.unflatten(2, (2, 3)))),
        ("einsum", lambda t: torch.einsum("btd,bde,bt->bte", t.x, t.w, t.y[..., 0])),
        ("cdist", lambda t: (distances(t.x, t.w.mT, 2), distances(t.gain[None], t.x, 1))),
        ("F.cosine_similarity", lambda t: F.cosine_similarity(t.x, t.q, dim=-1)),
        ("F.pairwise_distance", lambda t: F.pairwise_distance(t.x, t.gain)),
    ),
]

FAMILIES = list(dict.fromkeys(row.family for row in ROWS))
