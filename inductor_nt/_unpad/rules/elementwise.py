"""Ops whose every result comes from the elements that broadcast to it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..analysis.facts import Facts, hides
from ..dims import Dims, Fact, broadcast, lift, union, whole
from ..emit import runtime
from ..emit.values import Values
from ..nodes import (
    Proxy,
    arguments,
    aten,
    constant,
    first,
    is_float,
    is_tensor,
    op_of,
    operands,
    rank,
    value,
    wide_dims,
)
from ..rule import Rule, Source, rule_for, rule_of

# These lack the tag in some release.
_UNTAGGED = """gelu silu relu relu6 leaky_relu elu selu celu mish softplus hardtanh hardswish hardsigmoid log_sigmoid
threshold hardshrink softshrink rrelu floor_divide true_divide multiply divide subtract square clip __or__ __xor__
__lshift__ __rshift__ rand_like randn_like randint_like zeros_like ones_like full_like bernoulli poisson type_as polar
complex real imag conj _conj resolve_conj resolve_neg conj_physical special_erf special_erfc special_erfinv
special_expit special_logit special_exp2 special_expm1 special_log1p special_gammaln special_digamma special_psi
special_polygamma special_sinc special_round special_ndtr special_i0 special_xlogy special_multigammaln special_gammainc
special_gammaincc isfinite isclose isreal absolute negative positive fix arccos arcsin arctan arctan2 arccosh arcsinh
arctanh greater greater_equal less less_equal not_equal alpha_dropout float_power ldexp fill"""


@rule_for(torch.Tag.pointwise, _UNTAGGED)
class Elementwise(Rule):
    is_elementwise = True

    def find_dims(self) -> list[Dims]:
        return [broadcast(x, self.node) for x in self.operands]

    def needs_exact(self) -> Collection[Node]:
        return ()

    def dense(self, facts: Facts, given: list[Proxy], flags: Sequence[Fact | None]) -> Proxy:
        """At a zero that stands in, a derivative may be infinite. So nothing gets a gradient from there."""
        where = self.reads(facts, flags)
        is_alone = sum(map(is_float, self.operands)) < 2

        def safe(x: Node, dense: Proxy, flag: Fact | None) -> Proxy:
            if not is_float(x):  # It could be a divisor.
                return dense if flag is None else dense.masked_fill(flag, 1)
            is_safe = is_alone or x in facts.known
            return dense if is_safe else facts.call(torch.where, where, dense.detach(), dense)

        result = facts.values.repeat(self.node, list(map(safe, self.operands, given, flags)))
        return result if is_alone else facts.values.cast(self.node, result)


class _Smooth(Elementwise):
    """Its derivatives are finite at zero."""

    def dense(self, facts: Facts, given: list[Proxy], flags: Sequence[Fact | None]) -> Proxy:
        return facts.values.repeat(self.node, given)


@rule_for("alias clone contiguous to _to_copy detach lift_fresh_copy")
class Copy(_Smooth):
    is_copy = keeps_zero = True

    @classmethod
    def claims(cls, node: Node) -> bool:
        return len(operands(node)) == 1

    def zeros(self, facts: Facts) -> Fact | None:
        return facts.zeros(self.operands[0])

    def terms(self) -> list[tuple[Any, float]]:
        keeps_gradient = op_of(self.node) is not aten.detach
        return [(self.operands[0], 1)] if keeps_gradient and is_float(self.operands[0]) else []


@rule_for("dropout neg")
class KeepsZeros(_Smooth):
    keeps_zero = True

    def zeros(self, facts: Facts) -> Fact | None:
        return facts.zeros(self.operands[0])


@rule_for("full")
class Full(Elementwise):
    def on_compact(self, values: Values, given: list[Fact]) -> Fact:
        sizes = (1,) * rank(self.node)
        return values.call(self.node.target, sizes, *self.node.args[1:], **self.node.kwargs)


@rule_for("ones zeros")
class Filled(Full):
    pass


@rule_for("add sub rsub")
class Sum(_Smooth):
    def terms(self) -> list[tuple[Any, float]]:
        (a, b), alpha = self.node.args[:2], constant(arguments(self.node)["alpha"])
        if alpha is None:
            return []
        if op_of(self.node) is aten.rsub:
            a, b = b, a
        return [(a, 1), (b, alpha if op_of(self.node) is aten.add else -alpha)]


@rule_for("mul __and__ bitwise_and logical_and")
class Product(_Smooth):
    masks_by_zero = keeps_zero = True

    def guesses(self, analysis: Any) -> Iterable[Source]:
        """With no other mask in sight, (B, S) flags that the call gives and that multiply features are taken for one."""
        axes, node = analysis.axes, self.node
        for x in self.operands if rank(node) > 2 and not analysis.is_from_call(node) else ():
            is_flags = not is_float(x) or (rule_of(x).is_copy and not is_float(first(x)))
            is_flat = rank(x) == rank(node) and wide_dims(x) == {0, 1} and len(axes.factors[x]) == 2
            if is_flags and is_flat and analysis.is_from_call(x):
                yield Source(x, 0, 1, functools.partial(_nonzero, x))

    def keeps_blank(self, is_blank: Callable[[Node], bool]) -> bool:
        return any(map(is_blank, self.operands))

    def zeros(self, facts: Facts) -> Fact | None:
        return union(lift(facts.zeros(x), x, self.node) for x in self.operands)

    def terms(self) -> list[tuple[Any, float]]:
        pairs = (self.node.args, self.node.args[::-1])
        found = ((x, constant(other)) for x, other in pairs if is_tensor(x))
        return [(x, number) for x, number in found if number][:1]


def _nonzero(flags: Node, rewrite: Any) -> Proxy:
    values = rewrite.values
    return values.call(runtime.widened, values.dense(flags).flatten(1), values.builder.input("widening", [3]))


@rule_for("div")
class Quotient(Elementwise):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._divisor = None if node.kwargs.get("rounding_mode") else constant(node.args[1])
        self.keeps_zero = bool(self._divisor)

    def zeros(self, facts: Facts) -> Fact | None:
        x = self.node.args[0]
        return lift(facts.zeros(x), x, self.node)  # type: ignore[arg-type]

    def terms(self) -> list[tuple[Any, float]]:
        return [(self.node.args[0], 1 / self._divisor)] if self._divisor else []


@rule_for("maximum max min clamp_min clamp")
class Bound(Elementwise):
    @classmethod
    def claims(cls, node: Node) -> bool:
        return op_of(node) not in (aten.max, aten.min) or len(operands(node)) == 2

    def terms(self) -> list[tuple[Any, float]]:
        """A floor that only keeps masked scores from overflowing changes nothing that counts."""
        is_floor = op_of(self.node) is not aten.min and len(self.node.args) == 2 and not self.node.kwargs
        return [(self.node.args[0], 1)] if is_floor and hides(self.node.args[1]) else []


@rule_for("where masked_fill")
class Choose(_Smooth):
    @classmethod
    def claims(cls, node: Node) -> bool:
        return len(node.args) == 3

    def branches(self) -> tuple[Node, Any, Any]:
        a, b, c = self.node.args
        return (a, b, c) if op_of(self.node) is aten.where else (b, c, a)  # type: ignore[return-value]

    def reads(self, facts: Facts, flags: Sequence[Fact | None]) -> Fact:
        if not facts.branches(self.node):
            return super().reads(facts, flags)
        condition, *sides = self.branches()
        holds, flag_of = lift(facts.compact(condition), condition, self.node), dict(zip(self.operands, flags))
        return union(
            lift(flag_of[x], x, self.node) & (~holds if is_other else holds)
            for is_other, x in enumerate(sides)
            if is_tensor(x) and flag_of[x] is not None
        )

    def zeros(self, facts: Facts) -> Fact | None:
        if not facts.branches(self.node):
            return None
        condition, *sides = self.branches()
        holds = lift(facts.compact(condition), condition, self.node)

        def where_zero(x: Any, side: Fact) -> Fact | None:
            if constant(x) is not None:
                return side if constant(x) == 0 else None
            zeros = facts.zeros(x)
            return None if zeros is None else lift(zeros, x, self.node) & side

        return union(map(where_zero, sides, (holds, ~holds)))


@rule_for("masked_scatter")
class FillInOrder(Rule):
    """Where the mask is false the first operand stays, as text does between the tokens of an image."""

    def find_dims(self) -> list[Dims]:
        x, *others = self.operands
        return [broadcast(x, self.node), *map(whole, others)]

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        yield self.operands[1], self.node, broadcast(self.operands[1], self.node)

    def runs_on_rows(self, position: int) -> bool:
        return False


@rule_for("isin")
class Membership(Rule):
    def find_dims(self) -> list[Dims] | None:
        if not is_tensor(self.node.args[0]):
            return None
        return [broadcast(self.operands[0], self.node), *((None,) * rank(x) for x in self.operands[1:])]


@rule_for("prelu")
class ByChannel(Rule):
    def find_dims(self) -> list[Dims]:
        x, weight = self.operands
        is_shared = value(weight).numel() == 1
        return [
            tuple(dim if is_shared or dim != 1 else None for dim in range(rank(x))),
            (None,) * rank(weight),
        ]
