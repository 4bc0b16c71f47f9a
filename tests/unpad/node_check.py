"""Checks every node of a rewritten graph against the padded graph, so that a fault shows where it is made.

Rows must be the padded value at kept positions. A dense form must be the padded value where it is not in doubt,
and zero where it is. Where a fact says zero, the padded value must be.
"""

import contextlib
from unittest.mock import patch

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from inductor_nt._unpad.emit import runtime
from inductor_nt._unpad.emit.compiler import Compiled
from inductor_nt._unpad.guard import steps
from inductor_nt._unpad.nodes import SYMBOLS, is_tensor, is_tuple
from inductor_nt._unpad.run import region


class WrongNode(BaseException):
    """Not an Exception, which `unpad` might take for a reason to run padded."""


@contextlib.contextmanager
def nodes_checked(tolerance):
    run_graph = region.run_graph

    def checked(call, inputs, plan, verdict, choice, *others):
        with torch.no_grad(), torch.random.fork_rng([]):
            _check(inputs, plan, verdict, choice, tolerance)
        return run_graph(call, inputs, plan, verdict, choice, *others)

    with patch.object(region, "run_graph", checked):
        yield


def _check(inputs, plan, verdict, choice, tolerance):
    rewrite, *_, demand = plan.graphs.rewritten(choice.built.variant)
    demanded = {
        node: rewrite.values.call(runtime.spread, demand.flags, *rewrite.values.geometry(node))
        for node in (demand.nodes if choice.built.variant.is_narrow else ())
    }
    if not rewrite.values.rows and not rewrite.doubts.found:
        return
    given = verdict.added_to(inputs.given()) | choice.inputs
    written = plan.setting.traced.meta["written"]
    exact = {number: steps.exact(inputs.args[number].state.cell) for number in inputs.guarded}
    padded = _padded_values(plan.setting.traced, given | exact | {n: given[n].clone() for n in written})
    claims = {
        node: _claims(rewrite, node, demanded) for node in padded if is_tensor(node) and not is_tuple(node)
    }
    piece = rewrite.values.builder.cut([rewrite.late_flags(), *claims.values()], rewrite.effects.values())
    late, *ours = Compiled(piece, None, checkpoints=False)(given | {n: given[n].clone() for n in written})
    if any(late):  # This run will be thrown away.
        return
    for node, claim in zip(claims, ours):
        want = padded[node]
        if "rows" in claim:
            keep = claim["keep"].expand(want.shape)
            _expect(node, "its rows differ", claim["rows"][keep], want[keep], tolerance)
        if "dense" in claim and "demanded" in claim:  # Only the rows that something reads are there.
            read = claim["demanded"].expand(want.shape)
            _expect(node, "its demanded rows differ", claim["dense"][read], want[read], tolerance)
        elif "dense" in claim:
            doubt = claim.get("doubt", want.new_zeros((), dtype=torch.bool)).expand(want.shape)
            _expect(
                node, "it differs where it is not in doubt", claim["dense"][~doubt], want[~doubt], tolerance
            )
            _expect(
                node,
                "it is not zero where it is in doubt",
                claim["dense"][doubt].nan_to_num(),
                want[doubt].new_zeros(()),
                0,
            )
        if "zeros" in claim:
            zeros = want[claim["zeros"].expand(want.shape)]
            _expect(node, "it is not zero where a fact says so", torch.zeros_like(zeros), zeros, 0)


def _claims(rewrite, node, demanded):
    values, claims = rewrite.values, {}
    if node in values.rows and node not in demanded:
        rows = values.call(
            runtime.scatter, values.rows[node], values.packing(node).slots, None, *values.geometry(node)
        )
        claims |= {"rows": rows, "keep": values.spread(node)}
    if node in values.rows or node in values.computed:
        claims["dense"] = values.dense(node)
    if node in demanded:
        claims["demanded"] = demanded[node]
    if doubt := rewrite.doubts.of(node):
        claims["doubt"] = doubt.where
    if (zeros := rewrite.facts.found_zeros.get(node)) is not None:
        claims["zeros"] = zeros
    return claims


def _padded_values(traced, given):
    """Each node of the traced graph, run as it stands."""
    symbols = {symbol: given[key] for key, symbol in traced.meta["symbols"].items()}
    found = {node: given[number] for number, node in enumerate(traced.graph.find_nodes(op="placeholder"))}

    def real(x):
        if isinstance(x, SYMBOLS):
            return x.node.pytype(x.node.expr.subs(symbols))
        return found[x] if isinstance(x, Node) else x

    for node in traced.graph.nodes:
        if node.op == "get_attr":
            found[node] = getattr(traced, node.target)
        elif node.op == "call_function":
            with node.meta["modes"]._replace(grad=False).entered():
                args, kwargs = map_aggregate((node.args, node.kwargs), real)
                found[node] = node.target(*args, **kwargs)
    return found


def _expect(node, what, got, want, tolerance):
    want = want.expand(got.shape)
    if want.is_floating_point():  # Where the padded model breaks down, we may give what its author meant.
        got, want = got[~want.isnan()], want[~want.isnan()]
        usual = want[want.abs() < 1e3].abs()
        scale = max(1.0, float(usual.max()) if usual.numel() else 0)
        is_right = got.isclose(want, tolerance, tolerance * scale).all()
    else:
        is_right = (
            torch.equal(got, want)
            if not want.is_complex()
            else torch.allclose(got, want, tolerance, tolerance)
        )
    if not is_right:
        shapes = [tuple(x.shape) for x in tree_leaves(node.meta["val"])]
        raise WrongNode(f"{node.format_node()} {shapes}: {what}\n{node.meta.get('stack_trace') or ''}")
