"""A formula as lines of a kernel.

The template defines the variables by their names, each size as ``size0``, ``size1`` and so on, each captured
tensor as ``captured0`` with its strides ``captured0_step0``, and their gradients likewise as ``grad0``. In C++
the variables and terms are vectors whose lanes are queries.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ...._kernels import metal_text, spelling
from .bounds import Verdict
from .formula import Formula
from .operations import ON_INTEGERS, OPERATIONS
from .terms import VARIABLES, Term, in_order

_DEFINED = (*VARIABLES, "grad")  # By the template.
_CPP_TYPES = {
    torch.bool: "int32_t",  # 0 or -1, as a comparison of vectors gives.
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float32: "float",
    torch.float64: "double",
}


def axes_of(term: Term) -> set[str]:
    """Which of "query" and "key" it varies along."""
    return {"query", "key"} if term.uses & {"score", "grad"} else {"query", "key"} & term.uses


class Source:
    language: str

    def __init__(self, formula: Formula, wanted: Sequence[int] = ()) -> None:
        """`wanted` are the captured tensors that get a gradient."""
        self.contributions = [x for x in formula.contributions if x.load.value in wanted]
        self.roots = [formula.mask, formula.score, formula.grad_score]
        self.roots += (term for load, grad in self.contributions for term in (*load.args, grad))
        self._numbers = {term: number for number, term in enumerate(in_order(self.roots))}

    axes = staticmethod(axes_of)

    def __call__(self, term: Term) -> str:
        """Its name."""
        if term.op in _DEFINED:
            return f"the_{term.op}"
        return f"term{self._numbers[term]}"

    def before_loop(self, axis: str, roots: Sequence[Term | None]) -> str:
        """The lines for those terms of `roots` that stay the same along `axis`."""
        return self._lines([term for term in in_order(roots) if axis not in axes_of(term)])

    def in_loop(self, axis: str, roots: Sequence[Term | None], done: Sequence[Term | None] = ()) -> str:
        """The lines for the others, unless they are part of `done`."""
        known = set(in_order(done))
        return self._lines([term for term in in_order(roots) if axis in axes_of(term) and term not in known])

    def address(self, load: Term, tensor: str) -> str:
        """The offset of the element that `load` reads, in the strides of `tensor`: "captured" or "grad"."""
        indices = sorted(enumerate(load.args), key=lambda pair: len(axes_of(pair[1])))
        return " + ".join(f"{self._index(x)} * {tensor}{load.value}_step{dim}" for dim, x in indices) or "0"

    def _lines(self, terms: list[Term]) -> str:
        return "\n".join(self._define(x, self._text(x)) for x in terms if x.op not in _DEFINED)

    def _text(self, term: Term) -> str:
        if term.op in ("constant", "size", "load"):
            return self._leaf(term)
        table = ON_INTEGERS if term.op in ON_INTEGERS and not term.dtype.is_floating_point else OPERATIONS
        return getattr(table[term.op], self.language).format(
            *map(self, term.args), type=self._type(term.dtype)
        )

    def _type(self, dtype: torch.dtype) -> str:
        raise NotImplementedError

    def _define(self, term: Term, text: str) -> str:
        raise NotImplementedError

    def _leaf(self, term: Term) -> str:
        raise NotImplementedError

    def _index(self, term: Term) -> str:
        return self(term)


def _in_range(term: Term) -> float:
    """A constant as its dtype holds it."""
    is_beyond = term.dtype == torch.float32 and abs(term.value) > torch.finfo(torch.float32).max
    return math.copysign(math.inf, term.value) if is_beyond else term.value


class TritonSource(Source):
    language = "triton"

    def __init__(self, formula: Formula, wanted: Sequence[int], direct: Sequence[torch.dtype | None]) -> None:
        """A tensor that has its dtype in `direct` is gathered with NVIDIA's own instruction. Triton would lay the
        elements out for coalescing, and then move them through shared memory to where their scores are."""
        super().__init__(formula, wanted)
        self._direct = direct

    def _type(self, dtype: torch.dtype) -> str:
        return spelling.triton_type(dtype)

    def _define(self, term: Term, text: str) -> str:
        return f"{self(term)} = {text}"

    def _index(self, term: Term) -> str:
        return f"{self(term)}.to(INDEX_DTYPE)"

    def _text(self, term: Term) -> str:
        # Triton's own division is approximate, and a quotient may go on to choose a bucket.
        if term.op == "div" and term.dtype == torch.float32 and not term.uses & {"score", "grad"}:
            return f"tl.div_rn(*tl.broadcast({self(term.args[0])}, {self(term.args[1])}))"
        return super()._text(term)

    def _leaf(self, term: Term) -> str:
        if term.op == "size":
            return f"size{term.value}"
        if term.op == "constant":
            literal = "float('nan')" if term.value != term.value else spelling.triton_literal(_in_range(term))
            return f"tl.full([], {literal}, {self._type(term.dtype)})"
        pointer, stored = f"captured{term.value} + {self.address(term, 'captured')}", self._direct[term.value]
        text = (
            _direct_load(pointer, stored) if stored is not None and axes_of(term) else f"tl.load({pointer})"
        )
        return f"{text} != 0" if term.dtype == torch.bool else f"{text}.to({self._type(term.dtype)})"


class VerdictSource(TritonSource):
    """A mask's verdict on many steps at once. Their positions along `axis` are ``scanned``, a row for each step."""

    def __init__(self, verdict: Verdict, axis: str, captured: int) -> None:
        self._numbers = {term: number for number, term in enumerate(in_order(verdict))}
        self._direct, self._axis = [None] * captured, axis
        self.lines = self._lines(list(self._numbers))

    def __call__(self, term: Term) -> str:
        # Triton wants one shape for each name within a loop.
        return "scanned" if term.op == self._axis else super().__call__(term).replace("term", "bound")

    def _text(self, term: Term) -> str:
        if term.op not in ("lowest", "highest"):
            return super()._text(term)
        fold = "tl.min" if term.op == "lowest" else "tl.max"
        across = f"{fold}({self(term.args[0])}, 1)"
        return across if self._axis in term.uses else f"{fold}({across}, 0)"


def _direct_load(pointer: str, dtype: torch.dtype) -> str:
    bits = 8 * dtype.itemsize
    register, word = ("l", "tl.int64") if bits == 64 else ("r", "tl.int32")
    text = (
        f"tl.inline_asm_elementwise('ld.global.nc.u{bits} $0, [$1];', '={register},l', "
        f"[({pointer}).to(tl.int64)], {word}, True, 1)"
    )
    return (
        text
        if dtype == torch.bool
        else f"{text}.to(tl.int{bits}).to({spelling.triton_type(dtype)}, bitcast=True)"
    )


class CppSource(Source):
    language = "cpp"

    def _type(self, dtype: torch.dtype) -> str:
        return _CPP_TYPES[dtype]

    def _define(self, term: Term, text: str) -> str:
        return f"const lanes::Of<{self._type(term.dtype)}> {self(term)} = {text};"

    def _index(self, term: Term) -> str:
        return f"{self(term)}[{'lane' if 'query' in axes_of(term) else 0}]"

    def _text(self, term: Term) -> str:
        if term.op == "cast" and term.args[0].dtype == torch.bool:
            return f"lanes::cast<{self._type(term.dtype)}>(-{self(term.args[0])})"
        return super()._text(term)

    def _leaf(self, term: Term) -> str:
        if term.op == "load":
            text = f"captured{term.value}[{self.address(term, 'captured')}]"
        elif term.op == "size":
            text = f"size{term.value}"
        else:
            value = int(term.value) if term.dtype == torch.bool else _in_range(term)
            text = "NAN" if value != value else spelling.cpp_literal(value)
        text = f"{self._type(term.dtype)}({text})"
        text = f"-{text}" if term.dtype == torch.bool else text
        return (
            f"lanes::each([&](int lane) {{ return {text}; }})"
            if "query" in axes_of(term)
            else f"lanes::all({text})"
        )


class MetalSource(Source):
    language = "metal"

    def _type(self, dtype: torch.dtype) -> str:
        return metal_text.TYPES[dtype]

    def _define(self, term: Term, text: str) -> str:
        return f"const {self._type(term.dtype)} {self(term)} = {text};"

    def _leaf(self, term: Term) -> str:
        if term.op == "load":
            return f"{self._type(term.dtype)}(captured{term.value}[{self.address(term, 'captured')}])"
        return f"size{term.value}" if term.op == "size" else metal_text.literal(_in_range(term), term.dtype)


SOURCES = {source.language: source for source in (TritonSource, CppSource, MetalSource)}
