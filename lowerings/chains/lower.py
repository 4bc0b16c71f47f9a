"""Turns a recipe into kernels. Its elementwise ops go through Inductor's own lowerings, on held tensors."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import lowering
from torch.fx.node import map_arg

from inductor_nt import _primitives
from inductor_nt._layout.dtypes import accumulator
from inductor_nt._primitives.pool.plan import POOL
from inductor_nt._primitives.reduce.chain import Chain, Member
from inductor_nt._primitives.reduce.folds import FOLDS, Fold
from inductor_nt._primitives.reduce.plan import CHAIN

from ..codegen.launcher import GraphLauncher
from ..ir import builder
from ..ir.held import Formula, held
from ..ir.operand import GraphOperand
from ..ir.sequences import GraphSequences
from ..passes.fx_nodes import aten
from ..primitives import reduce
from .elementwise import Node, value
from .recipe import Recipe, recipe_of

_FOLD_NAMES = {
    _primitives.segment_moments: "moments",
    _primitives.segment_softmax: "softmax",
    _primitives.segment_ties: "ties",
    _primitives.segment_shares: "ties",
}
PER_ROW = (_primitives.segment_softmax, _primitives.segment_ties, _primitives.segment_shares)
# Of a kernel's 31 buffers, the others are for outputs, partial results, the layout, scalars and errors.
MOST_METAL_INPUTS = 12


def fold_of(node: Node) -> Fold:
    return FOLDS[_FOLD_NAMES.get(node.target) or node.args[3]]


def lower_chain(inputs: list[Any], offsets: Any, lengths: Any, key: int) -> list[Any]:
    """The first input has a row for each row."""
    recipe, sequences = recipe_of(key), GraphSequences(offsets, lengths, inputs[0].get_size()[0])
    builder.specialise_alignment(inputs[0])
    # A formula cannot be computed first, so whatever must be is now.
    operands = [GraphOperand(x) for x in inputs]
    if (
        sequences.device.type == "mps"
        and len({b.get_name() for x in operands for b in x.buffers()}) > MOST_METAL_INPUTS
    ):
        for operand in operands:
            operand.compute_first()
    known = dict(zip(recipe.graph.find_nodes(op="placeholder", sort=True), inputs))
    results = recipe.lower(recipe, sequences, known)
    return [builder.view(x, builder.size_of(like)) for x, like in zip(results, recipe.results)]


def _step(node: Node, known: dict[Node, Any]) -> Any:
    """An elementwise op, in the shape of its held operands, which may have other dims of size 1."""
    if node.target is aten.alias.default:
        return known[node.args[0]]
    if node.target is operator.getitem:
        return known[node.args[0]][node.args[1]]
    size = next(known[x].get_size() for x in node.all_input_nodes if x.op != "placeholder")

    def operand(x: Node) -> Any:
        if x.op != "placeholder" or value(x).dim() == 0:  # Those take less part in type promotion.
            return known[x]
        return builder.view(lowering.expand(known[x], builder.size_of(value(node))), size)

    args, kwargs = map_arg(node.args, operand), map_arg(node.kwargs, operand)
    result = lowering.lowerings[node.target](*args, **kwargs)
    assert not isinstance(getattr(result.data, "data", None), torch._inductor.ir.Buffer), node.target
    return builder.cast(result, value(node).dtype)


class _Folds:
    def __init__(self, sequences: GraphSequences, row: Sequence[sympy.Expr]) -> None:
        self.sequences = sequences
        self.dense_size, self.rows_size = [sequences.batch, *row], [sequences.total, *row]
        self.members: list[Member] = []
        self.operands: dict[str, GraphOperand] = {}
        self.dense: dict[str, Formula] = {}
        self._names: dict[Any, str] = {}

    def fold(self, node: Node, known: dict[Node, Any]) -> Any:
        values, key = builder.view(known[node.args[0]], self.rows_size), node.args[0]
        if fold_of(node) is FOLDS["ties"]:
            values, key = reduce.comparable(values, largest=node.args[3]), node
        name = self._names.setdefault(key, f"values{len(self._names) or ''}")
        self.operands[name] = self.sequences.operand(values)
        self.members.append(
            member := Member(f"m{len(self.members)}", fold_of(node), values.get_dtype(), (name,))
        )
        results = [
            held(*result, self.dense_size, self.sequences.offsets) for result in member.results.items()
        ]
        if node.target is _primitives.segment_moments:
            return results
        if node.target is _primitives.segment_reduce:
            return builder.cast(results[0], node.args[4])
        (peak, weight), values = results, builder.cast(values, member.wide)
        if node.target is _primitives.segment_shares:
            weight = lowering.lowerings[aten.reciprocal.default](
                lowering.lowerings[aten.maximum.default](weight, builder.full(weight, self.dense_size, 1))
            )
        if member.fold is FOLDS["ties"]:
            return reduce.per_element(
                reduce.count_ties, value(node).dtype, values, self.spread(peak), self.spread(weight)
            )
        scale = lowering.lowerings[aten.log.default if node.args[3] else aten.reciprocal.default](weight)
        spread = map(self.spread, (peak, scale, builder.full(peak, self.dense_size, 1)))
        return reduce.per_element(reduce.normaliser(node.args[3]), value(node).dtype, values, *spread)

    def keep(self, dense: Any) -> str:
        """The variable that the kernel computes it into."""
        if id(dense) not in self._names:
            self._names[id(dense)] = f"dense{len(self.dense)}"
            self.dense[self._names[id(dense)]] = Formula(dense)
        return self._names[id(dense)]

    def spread(self, dense: Any) -> Any:
        return held(self.keep(dense), dense.get_dtype(), self.rows_size, self.sequences.offsets)


def folds(recipe: Recipe, sequences: GraphSequences, known: dict[Node, Any]) -> list[Any]:
    *steps, output = (node for node in recipe.graph.nodes if node.op != "placeholder")
    chain = _Folds(sequences, known[steps[0].args[0]].get_size()[1:])
    per_row: set[Node] = set()
    for node in steps:
        if node.target is _primitives.broadcast:
            known[node] = chain.spread(known[node.args[0]])
        elif node.target is _primitives.segment_reduce or node.target in _FOLD_NAMES:
            known[node] = chain.fold(node, known)
        else:
            known[node] = _step(node, known)
        if node.target in (_primitives.broadcast, *PER_ROW) or per_row.intersection(node.all_input_nodes):
            per_row.add(node)
    row_ids = sequences.row_ids_name()
    rows = {f"rows{i}": Formula(known[x], row_ids) for i, x in enumerate(output.args[0]) if x in per_row}
    # A copy each, since a cast that changes nothing is the same tensor.
    stored = [lowering.clone(known[x]) for x in output.args[0] if x not in per_row]
    results = {chain.keep(x): x.get_dtype() for x in stored}
    return CHAIN(
        GraphLauncher(sequences.device),
        sequences,
        Chain(chain.members, chain.operands, results, chain.dense, rows),
    )


def pool(recipe: Recipe, sequences: GraphSequences, known: dict[Node, Any]) -> list[Any]:
    """The graph gives the values, and goes from the sum of some terms to the scores."""
    dot, *steps, output = (node for node in recipe.graph.nodes if node.op != "placeholder")
    values, scores = output.args[0]
    heads = sympy.prod(known[values].get_size()[1:-1])
    terms, values = (
        builder.view(known[x], [sequences.total, heads, known[x].get_size()[-1]])
        for x in (dot.args[0], values)
    )
    wide = held(
        "dot", accumulator(terms.get_dtype()), [sequences.total, heads], sequences.offsets, per_row=True
    )
    known[dot] = builder.cast(wide, value(dot).dtype)
    for node in steps:
        known[node] = _step(node, known)
    operands = (
        sequences.operand(values),
        sequences.operand(terms),
        Formula(known[scores], sequences.row_ids_name()),
    )
    dtypes = [result.dtype for result in recipe.results]
    return POOL(GraphLauncher(sequences.device), sequences, *operands, dtypes=dtypes)
