"""Ways to use attention's keywords, and a comparison of each with the loop."""

import dataclasses
import math
from unittest import mock

import torch
import torch.nn.functional as F

from inductor_nt import ops
from inductor_nt._primitives.attention import dropout

from .oracle import Layout, assert_same, loop


@dataclasses.dataclass
class Case:
    queries: Layout
    keys: Layout | None = None
    heads: tuple = (2, 2)
    widths: tuple = (16, 16)
    dtype: torch.dtype = torch.float32

    def __post_init__(self):
        self.key_layout = self.keys or self.queries
        self.batch = len(self.queries.sizes)
        self.longest = max(self.queries.sizes, default=0), max(self.key_layout.sizes, default=0)

    def random(self, *shape):
        wide = torch.promote_types(self.dtype, torch.float32)
        return torch.randn(shape, dtype=wide, requires_grad=True)


# Each variant gives the tensors that it captures, and a function from them to the keywords.


def fixed(**options):
    return lambda case: ([], lambda: options)


def bool_mask(case):
    mask = torch.rand(case.batch, 1, case.longest[0] + 1, case.longest[1] + 2) > 0.4
    mask[:, :, 1] = False
    return [mask], lambda mask: {"attn_mask": mask}


def key_mask(case):
    return [torch.rand(case.longest[1] + 1) > 0.3], lambda mask: {"attn_mask": mask}


def shared_bias(case):
    bias = case.random(case.heads[0], *case.longest)
    bias.data[torch.rand(bias.shape) > 0.8] = -torch.inf
    bias.data[:, 2] = -torch.inf
    return [bias], lambda bias: {"attn_mask": bias}


def whole_bias(case):
    return [case.random(case.batch, case.heads[0], *case.longest[::-1])], lambda x: {"attn_mask": x.mT}


def relative_table(case):
    def keywords(table):
        return {"score_mod": lambda score, b, h, i, j: score + table[h, (i - j).clamp(-9, 9) + 9]}

    return [case.random(case.heads[0], 19)], keywords


def learned_factors(case):
    """Gradients that are sums over a whole tile, over its rows and over its columns."""

    def keywords(slopes, gain, rows, columns):
        def score_mod(score, b, h, i, j):
            return gain * score * torch.sigmoid(rows[b, i]) - slopes[h] * (i - j).abs() / 64 + columns[-1 - j]

        return {"score_mod": score_mod}

    shapes = [(case.heads[0],), (), (case.batch, case.longest[0]), (case.longest[1],)]
    return [case.random(*shape) for shape in shapes], keywords


def time_gaps(case):
    def keywords(table, times, key_times, starts, key_starts):
        def score_mod(score, b, h, i, j):
            gap = (times[starts[b] + i] - key_times[key_starts[b] + j]).abs()
            return F.silu(score + table[torch.log2(gap + 1.5).long()]) / 8

        return {"score_mod": score_mod}

    layouts = case.queries, case.key_layout
    times = [2**40 + torch.randint(3000, (x.starts[-1] + x.after,)).sort().values for x in layouts]
    return [case.random(12), *times, *(torch.tensor(x.starts) for x in layouts)], keywords


def documents(case):
    """Whole tiles are hidden, and whole tiles are seen."""

    def keywords(prefix):
        return {"mask_mod": lambda b, h, i, j: (i // 40 == j // 40) | ((j < prefix[b]) & (h == 0))}

    return [torch.randint(40, (case.batch,))], keywords


MASKS = {"bool mask": bool_mask, "key mask": key_mask, "shared bias": shared_bias, "whole bias": whole_bias}
SCORE_MODS = {
    "soft cap": fixed(score_mod=lambda score, b, h, i, j: 2 * torch.tanh(score / 2)),
    "hiding score": fixed(score_mod=lambda score, b, h, i, j: torch.where(i > j, score, -math.inf)),
    "relative table": relative_table,
    "learned factors": learned_factors,
    "time gaps": time_gaps,
}
MASK_MODS = {"documents": documents, "stripes": fixed(mask_mod=lambda b, h, i, j: (i - j + b) % 3 == h)}
WINDOWS = {
    "window": fixed(window=(20, 3)),
    "wide window": fixed(window=(70, 2**40)),
    "open left": fixed(window=(None, 5)),
    "open right": fixed(window=(0, None)),
}
SWITCHES = {
    "causal": fixed(is_causal=True),
    "end": fixed(align="end"),
    "no softmax": fixed(softmax=False),
    "lse": fixed(return_lse=True),
    "dropout": fixed(dropout_p=0.3),
    "scale": fixed(scale=-0.2),
}
VARIANTS = MASKS | SCORE_MODS | MASK_MODS | WINDOWS | SWITCHES


def compare(case, variants, device="cpu", wrap=lambda function: function):
    """Values and gradients of ``wrap(attention)``, with the keywords of all `variants`, or of their names."""
    made = [VARIANTS.get(variant, variant)(case) for variant in variants]
    captured = [tensors for tensors, _ in made]

    def keywords(captured):
        merged = {}
        for (_, make), tensors in zip(made, captured):
            merged.update(make(*tensors))
        return merged

    def function(query, key, value, offsets, lengths, key_offsets, key_lengths, captured):
        layout = {"lengths": lengths, "key_offsets": key_offsets, "key_lengths": key_lengths}
        return ops.attention(query, key, value, offsets, **layout, **keywords(captured))

    like = {"dtype": case.dtype, "device": device}
    query = case.queries.values(case.heads[0], case.widths[0], **like)
    key, value = (case.key_layout.values(case.heads[1], width, **like) for width in case.widths)
    layout = *case.queries.tensors(device), *(case.keys.tensors(device) if case.keys else (None, None))
    moved = [[x.to(device) for x in tensors] for tensors in captured]
    seed = torch.tensor([5, 9], dtype=torch.int32, device=device)
    with mock.patch.object(dropout, "new_seed", lambda device: seed):
        got = wrap(function)(query, key, value, *layout, moved)

    options = keywords(captured)
    if p := options.pop("dropout_p", 0):
        options["kept"] = lambda rows, count: dropout.weights(
            seed.cpu(), p, torch.arange(rows.start, rows.stop)[None], case.heads[0], count, torch.float64
        )[0]
    want = loop(query, key, value, case.queries, case.key_layout, **options)
    leaves = [query, key, value, *(x for tensors in captured for x in tensors if x.requires_grad)]
    assert_same(got, want, leaves, case.queries.values(case.heads[0], case.widths[1], **like))


def random_combination(generator):
    """A case, and the names of variants that go together."""
    names = [generator.choice([None, *kind]) for kind in (MASKS, SCORE_MODS, MASK_MODS, WINDOWS)]
    names = [name for name in names if name] + [name for name in SWITCHES if generator.random() < 0.35]
    if "no softmax" in names and "hiding score" in names:  # Its weights would be infinite.
        names.remove("hiding score")

    def layout():
        sizes = [generator.choice([0, 1, 2, 17, 33, 64, 90]) for _ in range(2)] + [generator.randint(3, 140)]
        generator.shuffle(sizes)
        return Layout(sizes, *(generator.choice([0, 3]) for _ in range(3)), generator.choice(_INDEX_DTYPES))

    heads, widths = (
        generator.choice([(1, 1), (2, 1), (4, 2)]),
        generator.choice([(16, 16), (16, 16), (5, 19)]),
    )
    return Case(layout(), layout() if generator.random() < 0.5 else None, heads, widths), names


_INDEX_DTYPES = [torch.int32, torch.int64]
