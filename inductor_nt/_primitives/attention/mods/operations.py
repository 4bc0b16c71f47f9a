"""The operations that terms are made of. A new one is one row here.

Arguments have the result's dtype, except in comparisons, casts and the condition of "where". On integers, "div"
and "fmod" round toward zero. "within" is not here, because formula.py writes it in terms of the others.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .terms import Term, where


class Operation(NamedTuple):
    aten: Callable[..., Any]
    triton: str
    cpp: str  # On vectors; see lanes.h.
    metal: str
    # (gradient, result, *arguments) -> the gradient of each argument. None for a step function.
    derivative: Callable[..., Sequence[Term | None]] | None = None


def _alike(aten: Callable[..., Any], text: str, derivative: Any = None) -> Operation:
    return Operation(aten, text, text, text, derivative)


def _infix(aten: Callable[..., Any], symbol: str, derivative: Any = None) -> Operation:
    return _alike(aten, f"{{0}} {symbol} {{1}}", derivative)


def _comparison(aten: Callable[..., Any], symbol: str) -> Operation:
    return _infix(aten, symbol)._replace(cpp=f"lanes::cast<int32_t>({{0}} {symbol} {{1}})")


def _function(name: str, slope: Callable[[Term, Term], Term] | None = None, **texts: str) -> Operation:
    """A function of one float. `slope` takes the argument and the result."""
    usual = {"triton": f"libdevice.{name}({{0}})", "cpp": f"LANES_MAP({name}, {{0}})"}
    texts = {**usual, "metal": f"metal::precise::{name}({{0}})", **texts}
    derivative = None if slope is None else lambda g, y, x: [g * slope(x, y)]
    return Operation(getattr(torch, name), **texts, derivative=derivative)


def _extreme(name: str, symbol: str, wins: Callable[[Term, Term], Term]) -> Operation:
    """NaN wins, and a tie shares the gradient."""
    better = f"({{0}} {symbol} {{1}}) | ({{0}} != {{0}})"

    def derivative(g: Term, y: Term, a: Term, b: Term) -> list[Term]:
        shared, zero = where(a.apply("eq", b), g * 0.5, g), g.like(0)
        return [where(wins(b, a), zero, shared), where(wins(a, b), zero, shared)]

    select = f"({better}) ? {{0}} : {{1}}"
    triton = f"tl.{name}({{0}}, {{1}}, tl.PropagateNan.ALL)"
    return Operation(getattr(torch, name), triton, select, select, derivative)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _power_gradients(g: Term, y: Term, a: Term, b: Term) -> list[Term]:
    zero, at_zero = g.like(0), a.apply("eq", 0) & ~(b < 0)
    return [
        where(b.apply("eq", 0), zero, g * b * a.apply("pow", b - 1)),
        where(at_zero, zero, g * y * a.apply("log")),
    ]


def reciprocal(x: Term) -> Term:
    return x.like(1) / x


def sign(x: Term) -> Term:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


_LN_2 = math.log(2)

OPERATIONS = {
    "add": _infix(torch.add, "+", lambda g, y, a, b: [g, g]),
    "sub": _infix(torch.sub, "-", lambda g, y, a, b: [g, -g]),
    "mul": _infix(torch.mul, "*", lambda g, y, a, b: [g * b, g * a]),
    "div": _infix(_divide, "/", lambda g, y, a, b: [g / b, -g * y / b]),
    "fmod": Operation(
        torch.fmod,
        "libdevice.fmod({0}, {1})",
        "LANES_MAP2(fmod, {0}, {1})",
        "metal::precise::fmod({0}, {1})",
        lambda g, y, a, b: [g, -g * (a / b).apply("trunc")],
    ),
    "pow": Operation(
        torch.pow,
        "libdevice.pow({0}, {1})",
        "LANES_MAP2(pow, {0}, {1})",
        "metal::precise::pow({0}, {1})",
        _power_gradients,
    ),
    "neg": _alike(torch.neg, "-{0}", lambda g, y, x: [-g]),
    "abs": Operation(
        torch.abs, "tl.abs({0})", "{0} < 0 ? -{0} : {0}", "metal::abs({0})", lambda g, y, x: [g * sign(x)]
    ),
    "maximum": _extreme("maximum", ">", operator.gt),
    "minimum": _extreme("minimum", "<", operator.lt),
    "where": Operation(
        torch.where,
        "tl.where({0}, {1}, {2})",
        "lanes::where({0}, {1}, {2})",
        "{0} ? {1} : {2}",
        lambda g, y, condition, a, b: [None, where(condition, g, 0), where(condition, g.like(0), g)],
    ),
    "cast": Operation(
        Tensor.to,
        "{0}.to({type})",
        "lanes::cast<{type}>({0})",
        "{type}({0})",
        lambda g, y, x: [g.to(x.dtype)],
    ),
    "detach": _alike(Tensor.detach, "{0}"),
    "lt": _comparison(torch.lt, "<"),
    "le": _comparison(torch.le, "<="),
    "eq": _comparison(torch.eq, "=="),
    "ne": _comparison(torch.ne, "!="),
    "and": _infix(torch.bitwise_and, "&"),
    "or": _infix(torch.bitwise_or, "|"),
    "xor": _infix(torch.bitwise_xor, "^"),
    "shift_left": _infix(torch.bitwise_left_shift, "<<"),
    "shift_right": _infix(torch.bitwise_right_shift, ">>"),
    "floor": _function("floor", metal="metal::floor({0})"),
    "ceil": _function("ceil", metal="metal::ceil({0})"),
    "trunc": _function("trunc", metal="metal::trunc({0})"),
    "round": _function("round", triton="libdevice.nearbyint({0})", metal="metal::rint({0})"),
    "exp": _function("exp", lambda x, y: y, triton="tl.exp({0})"),
    "exp2": _function("exp2", lambda x, y: y * _LN_2, triton="tl.exp2({0})"),
    "expm1": _function("expm1", lambda x, y: y + 1, metal="c10::metal::expm1f({0})"),
    "log": _function("log", lambda x, y: reciprocal(x)),
    "log2": _function("log2", lambda x, y: reciprocal(x * _LN_2)),
    "log10": _function("log10", lambda x, y: reciprocal(x * math.log(10))),
    "log1p": _function("log1p", lambda x, y: reciprocal(x + 1), metal="c10::metal::log1p({0})"),
    "sqrt": _function("sqrt", lambda x, y: reciprocal(y * 2)),
    "sin": _function("sin", lambda x, y: x.apply("cos")),
    "cos": _function("cos", lambda x, y: -x.apply("sin")),
    "atan": _function("atan", lambda x, y: reciprocal(x * x + 1)),
    "tanh": _function("tanh", lambda x, y: 1 - y * y),
    "erf": _function(
        "erf", lambda x, y: (-x * x).apply("exp") * (2 / math.sqrt(math.pi)), metal="c10::metal::erf({0})"
    ),
    "sigmoid": _function(
        "sigmoid",
        lambda x, y: y * (1 - y),
        triton="1 / (1 + tl.exp(-{0}))",
        cpp="1 / (1 + LANES_MAP(exp, -{0}))",
        metal="1.0f / (1.0f + metal::precise::exp(-{0}))",
    ),
}

# Where the text for integers differs.
ON_INTEGERS = {"div": OPERATIONS["div"]._replace(triton="{0} // {1}"), "fmod": _infix(torch.fmod, "%")}
