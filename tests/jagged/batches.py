"""Jagged batches in every form that an NJT can take, and the per-sequence loop that judges results."""

import itertools
from typing import NamedTuple

import torch


class Form(NamedTuple):
    sizes: tuple = (3, 0, 7, 1, 5)
    trailing: tuple = (6,)
    holes: bool = False  # Unused rows between sequences, described by `lengths`.
    margins: bool = False  # Unused rows before the first sequence and after the last.
    ragged_dim: int = 1
    index_dtype: torch.dtype = torch.int64
    max_seqlen: int | None = None

    @property
    def starts(self):
        steps = (size + (b % 3 if self.holes else 0) for b, size in enumerate(self.sizes))
        return list(itertools.accumulate(steps, initial=2 * self.margins))

    @property
    def total(self):
        return self.starts[-1] + 3 * self.margins

    def layout(self, device="cpu"):
        """The offsets, and the lengths or None."""
        lengths = torch.tensor(self.sizes, dtype=self.index_dtype, device=device) if self.holes else None
        return torch.tensor(self.starts, dtype=self.index_dtype, device=device), lengths

    def split(self, values):
        return [values[start : start + size] for start, size in zip(self.starts, self.sizes)]

    def inside(self):
        mask = torch.zeros(self.total, dtype=torch.bool)
        for rows in self.split(mask):
            rows.fill_(True)
        return mask

    def values(self, dtype=torch.float32, device="cpu", trailing=None):
        """Random rows. Those outside every sequence are NaN, where the dtype has one."""
        values = random((self.total, *(self.trailing if trailing is None else trailing)), dtype)
        if dtype.is_floating_point and dtype.itemsize > 1:
            values[~self.inside()] = torch.nan
        return values.to(device)

    def njt(self, values, offsets, lengths):
        values = values.movedim(0, self.ragged_dim - 1)
        return torch.nested.nested_tensor_from_jagged(
            values, offsets, lengths, self.ragged_dim, max_seqlen=self.max_seqlen
        )

    def join(self, sequences, like):
        """The rows of a result that is zero outside every sequence."""
        values = torch.zeros(self.total, *like.shape[1:], dtype=like.dtype)
        for rows, sequence in zip(self.split(values), sequences):
            rows.copy_(sequence)
        return values


def random(shape, dtype, device="cpu"):
    if dtype == torch.bool:
        return (torch.rand(shape) < 0.7).to(device)
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return torch.randn(shape, dtype=wide).to(dtype).to(device)
    return torch.randint(-3 if dtype.is_signed else 0, 4, shape).to(dtype).to(device)


def exact(tensor):
    """A leaf on the CPU for the loop to work on: float64, or the same integers."""
    copy = tensor.detach().cpu()
    return (copy.double() if copy.is_floating_point() else copy).clone().requires_grad_(tensor.requires_grad)


def sequences_of(result):
    """Each sequence's part of a result, without going through the NJT ops under test."""
    if not result.is_nested:
        return list(result)
    starts, values = result.offsets().tolist(), result.values()
    sizes = result.offsets().diff() if result.lengths() is None else result.lengths()
    return [values.narrow(result._ragged_idx - 1, start, size) for start, size in zip(starts, sizes.tolist())]


# By the precision of the data. Sums of a few hundred terms of size 1 are compared with float64.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def assert_matches(got, want, precision=None, label=""):
    got, want = got.detach().cpu(), want.detach()
    tolerance = TOLERANCE[precision or got.dtype] if got.is_floating_point() else 0
    if got.is_floating_point():
        got, want = got.double(), want.double()
    torch.testing.assert_close(
        got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{label}: {text}"
    )
