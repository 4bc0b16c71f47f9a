"""Generate a graph's code for a device that is not there, and run that code on CPU tensors.

Dynamo and AOTAutograd trace CPU tensors. Each graph then moves to fake tensors of the device and goes through
Inductor's usual pipeline. Only loading the wrapper differs.
"""

import re
from unittest import mock

import torch
from torch._inductor.codegen.mps import MetalKernel
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._ordered_set import OrderedSet
from torch.utils._pytree import tree_map_only

from . import cache, dispatch, metal, triton_kernel, wrapper
from .absent_device import pretend


def compile_graph(target, gm, inputs, has_floats, **kwargs):
    mode = torch._guards.detect_fake_mode(inputs) or FakeTensorMode()
    constants = _lift_constants(gm, mode)
    with pretend(target.name):
        inputs = _move(gm, [*inputs, *constants], mode, torch.device(target.name, 0), has_floats)

    def compile_to_module(graph):
        source = graph.codegen()[0].value
        target.sources.append(source)
        for op in wrapper.fallbacks(source):
            dispatch.require_kernel(op, target.name)
        with unset_fake_temporarily():
            module = _load(source, target.name)
        target.watch_allocations(module)
        graph.cache_key, graph.cache_path, graph.cache_linemap = module.__name__, module.__file__, []
        return module

    # Older releases keep one set of Metal headers for all kernels.
    with (
        pretend(target.name),
        mock.patch.object(GraphLowering, "compile_to_module", compile_to_module),
        mock.patch.object(MetalKernel, "headers", OrderedSet(["utils"]), create=True),
    ):
        compiled = compile_fx_inner(gm, inputs, **kwargs)

    def run(args):
        args.extend(constants)
        return compiled(args) if getattr(compiled, "_boxed_call", False) else compiled(*args)

    run._boxed_call = True
    return run


def _lift_constants(gm, mode):
    """Turn tensor constants into trailing inputs: their data cannot move to the device."""
    constants = []
    first_op = next(node for node in gm.graph.nodes if node.op != "placeholder")
    for node in list(gm.graph.find_nodes(op="get_attr")):
        value = getattr(gm, node.target)
        if isinstance(value, torch.Tensor):
            with gm.graph.inserting_before(first_op):
                lifted = gm.graph.placeholder(f"constant_{len(constants)}")
            lifted.meta["val"] = mode.from_tensor(value, static_shapes=True)
            node.replace_all_uses_with(lifted)
            constants.append(value)
    for node in list(gm.graph.find_nodes(op="get_attr")):
        if not node.users:
            gm.graph.erase_node(node)
    return constants


def _move(gm, inputs, mode, device, has_floats):
    """Put the graph on `device`, and return its inputs there."""
    storages = {}

    def moved(tensor):
        if not isinstance(tensor, FakeTensor):
            tensor = mode.from_tensor(tensor, static_shapes=True)
        storage = tensor.untyped_storage()
        with unset_fake_temporarily(), mode.shape_env.suppress_guards():
            meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            at_start = statically_known_true(tensor.storage_offset() == 0)
            if storage._cdata in storages or not at_start or tensor._base is not None:
                with torch._dispatch.python.enable_python_dispatcher():
                    meta.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            storages[storage._cdata] = storage
            return FakeTensor(mode, meta, device)

    def is_python_float(node, value):
        is_scalar = isinstance(value, torch.Tensor) and value.dim() == 0 and value.dtype == torch.float64
        return has_floats and is_scalar and not node.name.startswith("tangents")

    placeholders = gm.graph.find_nodes(op="placeholder")
    inputs = [
        value if is_python_float(node, value) else tree_map_only(torch.Tensor, moved, value)
        for node, value in zip(placeholders, inputs, strict=True)
    ]
    for node, value in zip(placeholders, inputs):
        if isinstance(value, FakeTensor):
            node.meta["val"] = value
    for module in gm.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.args, node.kwargs = torch.fx.node.map_aggregate(
                    (node.args, node.kwargs),
                    lambda value: device if isinstance(value, torch.device) else value,
                )
            module.recompile()
    return inputs


def _poisoned_empty(size, stride, dtype, **_):
    """A new buffer full of NaN or of a large integer, so that an element which no kernel writes shows."""
    buffer = torch.empty_strided(size, stride, dtype=dtype)
    buffer.untyped_storage().fill_(1 if dtype == torch.bool else 0xFF if dtype.is_floating_point else 0x5A)
    return buffer


def _load(source, name):
    for pattern, replacement in {
        rf"device='{name}(:0)?'": "device='cpu'",
        rf"device\(type='{name}'(, index=0)?\)": "device(type='cpu')",
        r"from torch\._C import _\w+RawStream as get_raw_stream": "get_raw_stream = lambda index: 0",
        rf"with torch\.{name}\._DeviceGuard\(0\):": "if True:",
        rf"torch\.{name}\.set_device\(0\)": "pass",
        r"async_compile\.triton\(": "import_kernel(",
        r"@triton_heuristics\.\w+\(": "@emulated(",
        r"triton_helpers\.set_driver_to_gpu\(\)": "",
    }.items():
        source = re.sub(pattern, replacement, source)

    def emulated(**launch):
        return lambda function: triton_kernel.Kernel(function, name, **launch)

    def import_kernel(kernel_name, kernel_source, **_):
        return getattr(cache.import_source(kernel_source, emulated=emulated), kernel_name)

    with metal.shaders_on_cpu():
        module = cache.import_source(source, emulated=emulated, import_kernel=import_kernel)
    for allocator in ("empty_strided", f"empty_strided_{name}"):
        setattr(module, allocator, _poisoned_empty)
    return module
