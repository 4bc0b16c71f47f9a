"""Mods under Dynamo, which must see their Python to guard on it, and to find the tensors that they capture.

So Dynamo traces them, on ordinary scalars, as the body of a higher-order operator. Whoever runs its graph
then traces that body like any other mod. No later graph holds the operator.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.variables import higher_order_ops
from torch._ops import HigherOrderOperator

from . import op
from .mods.indexing import ScalarIndices
from .mods.tracing import checked

Results = tuple[Tensor, Tensor]


class _Variable(higher_order_ops.BaseHOPVariable):
    """How Dynamo traces a call: the body with what it captures as operands, and the keywords as they are."""

    supports_aliasing = supports_input_mutation = True

    def _call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        # A symbolic float gets its node where it is first used, which must not be in the body.
        for option in kwargs.values():
            option.as_proxy()
        with ScalarIndices():  # For the fake tensors from which Dynamo learns shapes.
            return super()._call_function(tx, args, kwargs)


class WithMods(HigherOrderOperator):
    """Stands for `attend`, a function of named arguments that returns a result and its lse."""

    def __init__(self, name: str, attend: Callable[..., Results]) -> None:
        super().__init__(name, cacheable=True)
        self._attend = attend
        # No patch: like a schema, it concerns only our operator, which must work after `disable()` too.
        higher_order_ops._hop_name_to_variable_class[name] = _Variable

    @torch.compiler.disable
    def __call__(
        self, body: Any, *operands: Any, scalars: list[Tensor], mods: list[str], **options: Any
    ) -> Any:
        def mod(number: int, *traced: Tensor) -> Any:
            # Dynamo keeps only the operands that the body uses, in an order of its own. A mask gets no score.
            stand_ins = dict(zip(map(id, reversed(scalars)), reversed(traced)))
            arguments = [stand_ins.get(id(x), x) for x in operands]
            if isinstance(body, fx.GraphModule):
                return _part(body, number)(*arguments)
            return body(*arguments, only=mods[number])  # Dynamo gave up on it.

        options.update((name, functools.partial(mod, number)) for number, name in enumerate(mods))
        return *self._attend(**options), *scalars[: len(mods)]


def _part(body: fx.GraphModule, number: int) -> fx.GraphModule:
    """The nodes of one mod: those after the previous result of `body`, up to its own."""
    graph = copy.deepcopy(body.graph)
    output: Any = graph.output_node()
    previous, result = output.args[0][number + 1 : number + 3]
    output.args = (result,)
    for node in reversed(graph.nodes):
        if node.op not in ("placeholder", "output") and not (node.users or previous < node < result):
            graph.erase_node(node)
    return fx.GraphModule(body, graph)


def call(operator: WithMods, like: Callable[[], Results], options: dict[str, Any]) -> Results:
    """``attend(**options)``. Dynamo learns the shapes of the results from `like`, which never runs."""
    mods = {name: options.pop(name) for name in ("score_mod", "mask_mod") if options[name] is not None}
    query = options["query"]
    # With a gradient, or Dynamo would keep just the forward pass of an autograd.Function.
    values = query.values() if query.layout == torch.jagged else query
    score = values[:0].sum(dtype=torch.promote_types(query.dtype, torch.float32))
    scalars = [score, *[score.new_zeros((), dtype=torch.int32) for _ in range(4)]]

    def run(name: str, given: Sequence[Tensor]) -> Tensor:
        # Copies, so that each result is a node of its own, and no mod changes another's arguments.
        result = checked(name, mods[name](*[x.clone() for x in given[name == "mask_mod" :]]))
        return result.clone() if isinstance(result, Tensor) else torch.tensor(result)

    def body(*given: Tensor, only: str | None = None) -> Any:
        if only is not None:
            return mods[only](*given[only == "mask_mod" :])
        return *like(), *[run(name, given) for name in mods]

    results = operator(body, *scalars, scalars=scalars, mods=list(mods), **options)
    return results[0], results[1]


PLAIN = WithMods("inductor_nt_attention", op.attend)
