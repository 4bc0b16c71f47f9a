"""Read Inductor's wrapper code."""

import ast
import re
import textwrap

_KERNEL_DEFINERS = {"triton", "metal", "cpp_pybinding", "compile_mps_shader", "compile_shader"}
_DATA_DEPENDENT = r"nonzero|masked_select|_?unique\w*|_local_scalar_dense|repeat_interleave|bincount"


def _calls(source):
    """Each call as (dotted name, node), in the order of the text, without the benchmark at the end."""
    body = [
        node
        for node in ast.parse(source).body
        if getattr(node, "name", "") not in ("get_args", "benchmark_compiled_module")
    ]
    calls = [node for top in body for node in ast.walk(top) if isinstance(node, ast.Call)]
    return [(ast.unparse(call.func), call) for call in sorted(calls, key=lambda call: call.lineno)]


def kernels(source):
    found = []
    for node in ast.parse(source).body:  # Later releases define Triton kernels in the wrapper itself.
        if isinstance(node, ast.FunctionDef) and len(node.decorator_list) > 1:
            found.append(_normalise(ast.get_source_segment(source, node)))
    for name, call in _calls(source):
        if name.rpartition(".")[2] in _KERNEL_DEFINERS:
            texts = [argument.value for argument in call.args if isinstance(argument, ast.Constant)]
            found.append(_normalise(max(texts, key=len)))
    return found


def _normalise(kernel):
    if "@triton.jit" in kernel:  # Drop the imports and the launch metadata.
        kernel = re.sub(r"^@triton_heuristics\..*?^\)\n", "", kernel, flags=re.S | re.M)
        kernel = kernel[kernel.index("@triton.jit") :].replace("@triton.jit\n", "")
    kernel = re.sub(r"^\s*#include .*\n", "", kernel, flags=re.M)
    kernel = re.sub(
        r"\b(triton_(poi|red|per|tem|spl|for|unk)|cpp_fused|generated_kernel)\w*", "kernel_", kernel
    )
    symbols = {}  # Dynamo numbers a size by a hash of the argument's name.
    kernel = re.sub(r"\bs\d+\b", lambda match: symbols.setdefault(match[0], f"s{len(symbols)}"), kernel)
    lines = [line.rstrip() for line in kernel.splitlines() if line.strip()]
    return textwrap.dedent("\n".join(lines)) + "\n"


def fallbacks(source):
    found = []
    for name, _ in _calls(source):
        if re.fullmatch(r"(torch\.ops|aten|extern_kernels)\.[\w.]+", name):
            found.append(name.removeprefix("torch.ops.").replace("extern_kernels.", "aten."))
    return found


def host_syncs(source):
    # `.item()` inside a kernel's arguments reads a Python float that never left the host.
    waits = rf"^\w+ = (\w+|reinterpret_tensor\(.*\))\.(item|tolist)\(\)|aten\.({_DATA_DEPENDENT})\.|\.synchronize\(\)"
    lines = source.splitlines()
    called = dict.fromkeys(lines[call.lineno - 1].strip() for _, call in _calls(source))
    return [line for line in called if re.search(waits, line)]
