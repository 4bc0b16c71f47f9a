"""Custom ``autograd.Function``s. One runs on rows if its forward and its backward both work element by element."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from ..dims import Dims
from ..emit.custom import custom_function
from ..nodes import arguments, aten, constant, is_shaped_as, is_tensor, op_of, ops, rank
from ..rule import Rule, rule_for, rule_of
from .along import same_places
from .elementwise import Elementwise, Sum

_CLAMPS = ops("clamp clip clamp_min clamp_max")


@rule_for(custom_function)
class Opaque(Rule):
    is_costly = True

    def aligned(self) -> Iterable[tuple[Node, Node, Dims]]:
        return same_places(self.operands[0], self.node) if self.operands else []

    def work(self) -> int:
        return sum(rule_of(x).work() for x in self.node.meta["body"].forward)

    def complaint(self) -> str:
        return "a custom autograd.Function may read across positions, padded ones included"

    @property
    def is_random(self) -> bool:
        return any(rule_of(x).is_random for x in self.node.meta["body"].forward)


@rule_for(custom_function)
class ByElement(Elementwise, Opaque):
    @classmethod
    def claims(cls, node: Node) -> bool:
        """Its backward must also give zeros for zeros, or padded positions would add to the gradients."""
        body = node.meta["body"]
        zeros = {body.gradient}
        for step in body.backward:
            zeros |= {step} if _stays_zero(step, zeros) else set()
        steps = [*body.forward, *body.backward]
        tensors = [*node.all_input_nodes, *steps]
        return (
            zeros.issuperset(body.gradients)
            and all(rule_of(x).is_elementwise and (rule_of(x).operands or not rank(x)) for x in steps)
            and all(is_tensor(x) and (not rank(x) or is_shaped_as(x, node)) for x in tensors)
        )


def _stays_zero(node: Node, zeros: set[Node]) -> bool:
    rule = rule_of(node)

    def is_zero(x: object) -> bool:
        return x in zeros or constant(x) == 0

    if chosen := rule.branches():
        return all(map(is_zero, chosen[1:]))
    if isinstance(rule, Sum):
        return all(map(is_zero, node.args[:2]))
    if op_of(node) in _CLAMPS:
        given = arguments(node)
        low, high = (0 if given.get(name) is None else constant(given[name]) for name in ("min", "max"))
        return is_zero(node.args[0]) and low is not None and high is not None and low <= 0 <= high
    if op_of(node) is aten.div:
        return is_zero(node.args[0])
    return op_of(node) is aten.zeros_like or rule.keeps_blank(is_zero)
