"""The op table's rows for selecting, ordering, shifting, assigning and convolving. See `jagged.op_table`."""

import torch
import torch.nn.functional as F
from jagged.op_table import HIGH, INT, LOW, family, numeric

from .plain import pattern

SYNCS = {"syncs": True}
FLOAT = {"integers": False}
ANY_RANK = {"rank": None}
# For such a row, every sequence has at least three.
LONG = {"needs_rows": True}


def at(t, part):
    return (*[slice(None) for _ in range(t.j)], part)


def stably(t, descending, picked):
    """Torch leaves open which of equal elements it picks. We pick as a stable sort does."""
    return [part[at(t, picked)] for part in t.x.sort(dim=t.j, descending=descending, stable=True)]


def with_nan(t):
    return t.x.masked_fill(t.y > 1, torch.nan)


def kept(x, mask):
    """A dense mask drops the batch dim, which an NJT keeps."""
    return x[mask] if x.is_nested else x[mask][None]


def masked(t, *names, **options):
    """The mask keeps two rows or more."""
    mask = t.y.argsort(dim=t.j, stable=True) % 3 < 2
    return [getattr(torch.masked, name)(t.x, dim=t.j, mask=mask, **options) for name in names]


def twice_per_label(t):
    counts = t.labels % 3
    return t.x.repeat_interleave(counts if counts.is_nested else counts[0], 1)


def assigned(index, value, op=None):
    def fn(t):
        x, where = t.x.clone(), index(t)
        if op:
            x[where] += value(t)
        else:
            x[where] = value(t)
        return x

    return fn


def weights(t, *shape):
    return pattern(t.gain, *shape) * t.gain[0] / 2


def along_time(layer, when_empty=None):
    """`layer` takes (B, C, j). The dense ones refuse an empty sequence, which stays empty in an NJT."""

    def fn(t):
        x = t.x.transpose(1, 2)
        return layer(x, t) if x.is_nested or x.shape[2] else x

    return fn


def depthwise(x, t, taps=3, **options):
    return F.conv1d(x, weights(t, 6, 1, taps), t.gain, groups=6, **options)


ROWS = [
    *family(
        "Order",
        ("sort", lambda t: tuple(t.x.sort(dim=t.j, stable=True)), INT),
        ("argsort", lambda t: t.x.argsort(dim=t.j, descending=True, stable=True), INT),
        (
            "topk",
            lambda t: tuple(t.x.topk(2, t.j)),
            LONG | INT | {"loop": lambda t: stably(t, True, slice(2))},
        ),
        ("kthvalue", lambda t: tuple(t.x.kthvalue(2, t.j)), LONG | {"loop": lambda t: stably(t, False, 1)}),
        ("median", lambda t: t.x.median(t.j, keepdim=True).values, LONG),
        ("nanmedian", lambda t: with_nan(t).nanmedian(t.j).values.nan_to_num(), LONG),
        ("quantile", lambda t: t.x.quantile(0.3, t.j), LONG),
        (
            "nanquantile",
            lambda t: with_nan(t).nanquantile(0.6, t.j, True, interpolation="lower").nan_to_num(),
            LONG,
        ),
        ("gather", lambda t: t.x.gather(t.j, (t.q > 0).long() * 2), LONG | INT),
        ("gather", lambda t: t.x.gather(t.j, t.y.argsort(dim=t.j, stable=True) // 2), INT),
        ("gather", lambda t: t.table.expand(t.x.shape[0], *t.table.shape[1:]).gather(t.j, (t.y > 0).long())),
        (
            "take_along_dim",
            lambda t: t.x.take_along_dim(t.labels.argsort(dim=1, stable=True)[..., None], 1),
            {"rank": 3},
        ),
        (
            "index_select",
            lambda t: t.x.index_select(t.j, torch.arange(3, device=t.x.device) // 2),
            LONG | INT,
        ),
        ("x[:, index]", lambda t: t.x[at(t, [[0, -1], [2, 2]])], LONG | INT),
        rank=None,
    ),
    *family(
        "Filtering",
        ("x[mask]", lambda t: kept(t.x, t.labels > 1), {"rank": 3}),
        ("x[mask]", lambda t: kept(t.x, t.y > 0)),
        ("masked_select", lambda t: t.x.masked_select(t.y > 0), {"loop": lambda t: kept(t.x, t.y > 0)}),
        (
            "torch.nested.masked_select",
            lambda t: torch.nested.masked_select(t.x, (t.labels > 1)[..., None]),
            {"loop": lambda t: kept(t.x, t.labels > 1).flatten(1), "rank": 3},
        ),
        (
            "torch.nested.narrow",
            lambda t: torch.nested.narrow(t.x, 1, t.labels.sum(1) % 2, 2, layout=torch.jagged),
            LONG | {"loop": lambda t: t.x.narrow(1, t.labels.sum() % 2, 2), "rank": 3, "syncs": False},
        ),
        rank=None,
        syncs=True,
        integers=True,
    ),
    *family(
        "Shifts",
        ("F.pad", lambda t: F.pad(t.x, (0, 0) * (t.x.dim() - 1 - t.j) + (2, 1), value=1)),
        ("F.pad", lambda t: F.pad(t.x, (1, 0, -1, 2)), LONG | {"rank": 3}),
        ("F.pad", lambda t: F.pad(t.x.transpose(1, 2), (2, 1), "reflect"), LONG | FLOAT | {"rank": 3}),
        ("roll", lambda t: t.x.roll(2, t.j), {"syncs": False}),
        ("roll", lambda t: t.x.roll(shifts=(1, -1), dims=(1, 2)), {"syncs": False, "rank": 3}),
        ("diff", lambda t: t.x.diff(0, t.j, prepend=t.q)),
        ("diff", lambda t: t.x.diff(dim=t.j, prepend=t.q)),
        ("narrow", lambda t: t.x.narrow(t.j, -3, 2), LONG),
        ("x[:, a:b:c]", lambda t: t.x[at(t, slice(1, None, 2))]),
        ("repeat_interleave", lambda t: t.x.repeat_interleave(2, t.j)),
        ("repeat_interleave", twice_per_label, {"rank": 3}),
        ("flatten", lambda t: torch.stack([t.x, t.y], t.j + 1).flatten(t.j, t.j + 1)),
        ("flatten", lambda t: t.x.flatten(1)),
        ("reshape", lambda t: torch.cat([t.x, t.y], 2).reshape(t.x.shape[0], -1, 6), LONG | {"rank": 3}),
        rank=None,
        syncs=True,
        integers=True,
    ),
    *family(
        "Scans",
        ("cummax", lambda t: tuple(t.x.cummax(t.j)), INT),
        ("cummin", lambda t: tuple(t.x.cummin(t.j)), INT),
        ("cumprod", lambda t: (t.x.tanh() if t.x.is_floating_point() else t.x).cumprod(t.j), INT),
        ("logcumsumexp", lambda t: t.x.logcumsumexp(t.j)),
        rank=None,
    ),
    *family(
        "Reductions",
        ("nansum", lambda t: with_nan(t).nansum(t.j)),
        ("nanmean", lambda t: t.x.masked_fill(t.y > 9, torch.nan).nanmean(t.j, keepdim=True), LONG),
        ("count_nonzero", lambda t: (t.x > 0).count_nonzero(t.j), INT),
        (
            "aminmax",
            lambda t: tuple(numeric(t.x).detach().aminmax(dim=t.j)),
            {"empty": lambda dtype: [HIGH["empty"](dtype)[0], LOW["empty"](dtype)[0]]},
        ),
        ("var_mean", lambda t: torch.var_mean(t.x, t.j), LONG),
        ("std_mean", lambda t: torch.std_mean(t.x, t.j, correction=0, keepdim=True), LONG),
        ("torch.masked", lambda t: masked(t, "sum", "prod", "amax", "argmin", "logsumexp", "mean"), LONG),
        ("torch.masked", lambda t: (*masked(t, "var", "std", correction=0), *masked(t, "norm", ord=3)), LONG),
        ("einsum", lambda t: torch.einsum("bt,btd->bd", t.y[..., 0], t.x), {"rank": 3}),
        ("einsum", lambda t: torch.einsum("btd,bet,bdf->bfe", t.x, t.y.mT, t.w), {"rank": 3}),
        (
            "einsum",
            lambda t: torch.einsum(
                "btd,td,bte->be", t.x, t.table[0, : None if t.x.is_nested else t.x.shape[1]], t.y
            ),
            {"rank": 3},
        ),
        rank=None,
    ),
    *family(
        "Assignment",
        ("x[:, i] = v", assigned(lambda t: at(t, -1), lambda t: t.q.select(t.j, 0).float()), LONG),
        ("x[:, i] = v", assigned(lambda t: at(t, [0, 2]), lambda t: 1), LONG),
        (
            "x[:, i] = v",
            assigned(lambda t: (slice(None), 1, [4, 0]), lambda t: t.q[:, 0, :2]),
            LONG | {"rank": 3},
        ),
        ("x[:, a:b] = v", assigned(lambda t: at(t, slice(None, 2)), lambda t: 1)),
        ("x[:, a:b] = v", assigned(lambda t: at(t, slice(1, None, 2)), lambda t: t.q)),
        (
            "x[:, a:b] = v",
            assigned(lambda t: at(t, slice(-2, None)), lambda t: t.table.narrow(t.j, 0, 2)),
            LONG,
        ),
        ("x[:, a:b] = v", assigned(lambda t: at(t, slice(1, None)), lambda t: t.y[at(t, slice(-1))]), SYNCS),
        ("x[:, a:b] += v", assigned(lambda t: at(t, slice(1, -1)), lambda t: t.q, "add"), SYNCS),
        (
            "index_put",
            lambda t: t.x.index_put((torch.arange(t.x.shape[0], device=t.x.device),), t.gain),
            {"rank": 3},
        ),
        ("x[..., k] = v", assigned(lambda t: (..., 1), lambda t: t.labels), {"rank": 3}),
        ("x[..., k] = v", assigned(lambda t: (..., [4, 0]), lambda t: t.y[..., :2]), {"rank": 3}),
        ("x[mask] = v", assigned(lambda t: t.y > 0, lambda t: 1)),
        ("x[mask] = v", assigned(lambda t: t.labels > 1, lambda t: t.gain), {"rank": 3}),
        ("x[mask] = v", assigned(lambda t: t.y > 0, lambda t: t.y[t.y > 0]), SYNCS),
        rank=None,
        integers=True,
    ),
    *family(
        "Layers along time",
        ("F.conv1d", along_time(lambda x, t: depthwise(x, t, 4, padding="same"))),
        ("F.conv1d", along_time(lambda x, t: depthwise(x, t, padding=2)[..., :-2] + x)),
        ("F.conv1d", along_time(lambda x, t: F.conv1d(x, weights(t, 4, 6, 2), None, 2, 1, 2)), LONG),
        ("F.avg_pool1d", along_time(lambda x, t: F.avg_pool1d(x, 3, 2, 1, True, False))),
        ("F.max_pool1d", along_time(lambda x, t: F.max_pool1d(x, 2, return_indices=True)), LONG),
        ("F.adaptive_avg_pool1d", along_time(lambda x, t: F.adaptive_avg_pool1d(x, 4)), LONG),
        ("F.adaptive_max_pool1d", along_time(lambda x, t: F.adaptive_max_pool1d(x, 2)), LONG),
        ("F.group_norm", along_time(lambda x, t: F.group_norm(x, 2, t.gain, t.gain.cos()))),
        ("F.instance_norm", along_time(lambda x, t: F.instance_norm(x, weight=t.gain)), LONG),
        (
            "F.batch_norm",
            lambda t: F.batch_norm(t.x.transpose(1, 2), None, None, t.gain, t.gain, True).sin().sum((0, 2)),
            LONG | {"whole": True},
        ),
        syncs=True,
    ),
]
FAMILIES = list(dict.fromkeys(row.family for row in ROWS))
