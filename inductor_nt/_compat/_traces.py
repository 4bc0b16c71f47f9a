"""What Dynamo has made of one call of a layer, and its copy for another layer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.guards import install_guard
from torch._dynamo.source import LocalSource
from torch._dynamo.variables import ConstantVariable, ListVariable, TensorVariable, TupleVariable
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder, handle_traced_output
from torch.fx import Node
from torch.fx.node import map_arg

from ._siblings import Move, Sizes, counterparts, described, holds_at, require, value_at

_LEAST_LAYERS = 3
_MODULE = variables.UnspecializedNNModuleVariable


@dataclass
class Traces:
    """Those of one graph. They are dropped when Python changes a container that a layer could read."""

    found: list[Trace] = field(default_factory=list)
    # Objects that the graph has made, and that a layer can reach.
    reachable: dict[int, Any] = field(default_factory=dict)
    changes: int = 0
    # While a layer is traced, all that its code has had on the stack.
    handled: list[Any] | None = None

    def is_shared(self, x: Any) -> bool:
        return not _is_new(x) or id(x) in self.reachable


@dataclass
class _Same:
    """Equal for one object, which it keeps alive."""

    value: Any

    def __eq__(self, other: Any) -> bool:
        return self.value is getattr(other, "value", None)


def _within(values: Any) -> dict[int, Any]:
    found: dict[int, Any] = {}
    VariableTracker.visit(lambda x: found.update({id(x): x}), values)
    return found


def _stored(tx: Any) -> dict[int, Any]:
    """All that the graph has put where a layer can find it without an argument."""
    effects = tx.output.side_effects
    older = (x for x in effects.id_to_variable.values() if not _is_new(x))
    changed = [x for x in older if effects.is_modified(x)]
    return _within([*effects.store_attr_mutations.values(), *changed, *_modes(tx)])


def _modes(tx: Any) -> Any:
    return tx.symbolic_torch_function_state.mode_stack


def _is_new(x: Any) -> bool:
    return isinstance(x.mutation_type, (AttributeMutationNew, ValueMutationNew))


def _example(node: Node) -> Any:
    return node.meta["example_value"]


class Layer:
    """One call of a module."""

    def __init__(self, traces: Traces, tx: Any, module: Any, args: Any, kwargs: Any) -> None:
        siblings = _siblings_of(tx.output, module)
        self.tx, self.output, self.module, self.source = tx, tx.output, module.value, module.source
        self.given = [*args, *kwargs.values()]
        self._names = tuple(kwargs)
        self.stored = _stored(tx)
        self.traces, self.siblings = traces, siblings
        self.relative = Move(self.source, LocalSource("layer"))
        traces.reachable |= self.stored | _within(self.given)
        self.key = self.read()

    def read(self) -> tuple[Any, ...]:
        """The arguments, modes and assigned attributes. `tensors` gets those arguments for which any like them would do."""
        self.tensors: list[Any] = []
        modes: dict[str, Any] = {}
        self.output.save_global_state(modes)
        stacks = list(map(_Same, _modes(self.tx))), torch._C._functorch.maybe_current_level()
        assigned = {
            (id(owner), name): repr(x.value) if type(x) is ConstantVariable else _Same(x)
            for owner, own in self.output.side_effects.store_attr_mutations.items()
            if self.traces.is_shared(owner)
            for name, x in own.items()
        }
        state = [own for _, own in modes.values()], stacks, assigned
        return self._names, tuple(map(self._key, self.given)), state

    def _key(self, x: Any) -> Any:
        x = x.unwrap()
        if type(x) is ConstantVariable:
            return repr(x.value)
        if type(x) is TensorVariable:
            require(x not in self.output.side_effects.store_attr_mutations)
            is_free = x.source is None and id(x) not in self.stored
            if is_free and x.proxy.node not in self.nodes():
                self.tensors.append(x)
            return self.nodes().index(x.proxy.node) if is_free else id(x), described(_example(x.proxy.node))
        if type(x) is variables.SymNodeVariable:
            return type(x.sym_num), Sizes([x.sym_num])
        if x.source is not None:
            return id(x)
        require(type(x) in (TupleVariable, ListVariable))
        return type(x), tuple(map(self._key, x.items))

    def nodes(self) -> list[Node]:
        return [x.proxy.node for x in self.tensors]

    def effects(self) -> list[Any]:
        """All that a trace can leave behind, but for nodes, guards and changes to objects."""
        output, effects = self.output, self.output.side_effects
        lists: Any = output.random_calls, output.root_tx.debug_locals, output.backward_state
        lists += effects.tensor_hooks, effects.save_for_backward, vars(output).get("leaves", ())
        unbacked = [symbol for symbol in output.shape_env.var_to_range if symbol.name.startswith(("u", "zu"))]
        return [*map(len, (*lists, unbacked)), [described(_example(node)) for node in self.nodes()]]

    def owns(self, source: Any) -> bool:
        return source is not None and self.relative(source).name != source.name


class Trace:
    def __init__(self, layer: Layer, nodes: list[Node], result: Any, handled: Iterable[Any]) -> None:
        self.layer, self.nodes, self.is_confirmed = layer, nodes, False
        self.result = self._outline(result)
        self.key = layer.read()  # Some arguments have become known.
        others, output = {id(part) for one in layer.siblings for part in one.modules()}, layer.output
        others -= set(map(id, layer.module.modules()))
        handled = _within(list(handled)).values()
        require(others.isdisjoint(id(x.value) for x in handled if issubclass(type(x), _MODULE)))
        require(not _tell_apart(handled, layer.module))
        self.guards = [guard for guard in output.guards if layer.owns(guard.originating_source)]
        self.ordered = list(filter(layer.owns, output.guard_on_key_order))
        self.taken = {x for node in nodes for x in node.all_input_nodes}.difference(nodes)
        examples = [x for x in map(_example, self.taken - self._subgraphs()) if isinstance(x, torch.Tensor)]
        results = {x for x in torch.utils._pytree.tree_leaves(self.result) if isinstance(x, Node)}
        self.results = [node for node in nodes if node in results]
        memories = [_example(node).untyped_storage()._cdata for node in self.results]
        require(len({*memories} - {x.untyped_storage()._cdata for x in examples}) == len(memories))
        require(results <= {*nodes, *layer.nodes()})
        # Later layers may change what these describe.
        self.forms = {node: described(_example(node)) for node in self.results}
        self.lines = self._lines()

    def _subgraphs(self) -> set[Node]:
        return {node for node in self.taken if node.op == "get_attr"}

    def _outline(self, x: Any) -> Any:
        x = x.realize()
        if type(x) in (TupleVariable, ListVariable):
            require(x.source is None and id(x) not in self.layer.stored | _within(self.layer.given))
            return (tuple if type(x) is TupleVariable else list)(map(self._outline, x.items))
        require(type(x) in (TensorVariable, ConstantVariable))
        require(x not in self.layer.output.side_effects.store_attr_mutations)
        return x.proxy.node if type(x) is TensorVariable else x

    def _lines(self) -> str:
        layer = self.layer
        numbers = {node: at for at, node in enumerate([*layer.nodes(), *self.nodes])}

        def name(x: Node) -> Any:
            source = x.meta["grapharg"].source if x.op == "placeholder" else None
            return layer.relative(source).name if layer.owns(source) else numbers.get(x, x.name)

        def target(node: Node) -> Any:
            own = layer.output.nn_modules.get(node.target) if node.op == "get_attr" else None
            return len(own.graph.nodes) if isinstance(own, torch.fx.GraphModule) else node.target

        lines = [(target(node), map_arg((node.args, node.kwargs), name)) for node in self.nodes]
        return repr((lines, map_arg(self.result, name)))

    def carried_to(self, layer: Layer) -> tuple[list[Any], dict[Node, Node]]:
        """The guards of that layer, and its nodes for those that this trace takes."""
        old, output, effects = self.layer, layer.output, layer.output.side_effects
        require(layer.key == self.key)
        pairs = counterparts(old.module, layer.module, {}).values()
        require(len({id(b) for _, b in pairs}) == len(pairs))  # Or it ties parts that are apart here.
        for a, b in pairs:
            require(not any(x in effects and effects.is_modified(effects[x]) for x in (a, b)))
            require(all(x not in effects or one.owns(effects[x].source) for x, one in ((a, old), (b, layer))))
        guards, weights, moved = [], [], Move(old.source, layer.source)
        for guard in self.guards:
            source = moved(guard.originating_source)
            if guard.create_fn_name() == "TENSOR_MATCH":
                weights.append((guard.originating_source, source))
            else:
                require(holds_at(output, guard, source))
                guards.append(source.make_guard(guard.create_fn))
        new = dict(zip(old.nodes(), layer.nodes()))
        for pair in weights:
            a, b = (VariableBuilder(layer.tx, source)(value_at(output, source)).realize() for source in pair)
            require(type(a) is type(b) is TensorVariable)
            require(described(_example(a.proxy.node)) == described(_example(b.proxy.node)))
            new[a.proxy.node] = b.proxy.node
        inputs = (node for node in self.taken - new.keys() if node.op == "placeholder")
        require(not any(old.owns(node.meta["grapharg"].source) for node in inputs))
        return guards, new

    def copied_for(self, layer: Layer) -> Any:
        (guards, new), output = self.carried_to(layer), layer.output
        with output.fake_mode:
            examples = {node: _like(_example(node)) for node in self.results}
        require(all(described(examples[node]) == form for node, form in self.forms.items()))
        install_guard(*guards)
        output.guard_on_key_order.update(map(Move(self.layer.source, layer.source), self.ordered))
        for node in self.nodes:
            new[node] = output.graph.node_copy(node, lambda x: new.get(x, x))
        found = dict(zip(self.layer.nodes(), layer.tensors))
        for node, example in examples.items():
            proxy = torch.fx.Proxy(new[node], output.current_tracer)
            found[node] = handle_traced_output(example, layer.tx, proxy, {}, None, TensorVariable)

        def built(x: Any) -> Any:
            if type(x) is list:
                return ListVariable(list(map(built, x)), mutation_type=ValueMutationNew())
            return TupleVariable(list(map(built, x))) if type(x) is tuple else found.get(x, x)

        return built(self.result)


def _tell_apart(handled: Iterable[Any], module: torch.nn.Module) -> bool:
    """Dynamo takes an object's hash and its text from the real one, with no guard."""
    if any(type(x).__name__ == "FakeIdVariable" or vars(x).get("fn") is hash for x in handled):
        return True
    constants = [x.value for x in handled if type(x) is ConstantVariable]
    hashes = set(map(object.__hash__, module.modules()))
    texts = list(map(str, module.modules())) if any(vars(x).get("fn") is str for x in handled) else []
    return any(x in hashes if type(x) is int else any(text in str(x) for text in texts) for x in constants)


def _like(x: torch.Tensor) -> torch.Tensor:
    new = torch.empty_strided(
        x.shape, x.stride(), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad
    )
    with torch.enable_grad():
        return new if x.is_leaf else new.clone()


def _siblings_of(output: Any, module: Any) -> list[torch.nn.Module]:
    """The modules of its class in the container from which it was taken."""
    source = module.source
    while getattr(source, "base", None) and source.base.name == source.name:
        source = source.base
    require(module.value._modules and hasattr(source, "index"))
    held = value_at(output, source.base)
    require(isinstance(held, (dict, list, tuple, torch.nn.ModuleList, torch.nn.Sequential)))
    found = [x for x in (held.values() if isinstance(held, dict) else held) if type(x) is type(module.value)]
    require(len(found) >= _LEAST_LAYERS)
    return found
