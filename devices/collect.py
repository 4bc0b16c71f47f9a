"""Find the kernels that a program would launch on a GPU, by running it in the tests' emulation with no launch."""

from __future__ import annotations

import contextlib
import re
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jinja2
import torch
from harness import Target, triton_kernel
from triton.runtime.jit import JITFunction, mangle_type

from inductor_nt._kernels import choice, limits, replay, triton_device
from inductor_nt._kernels.text import TEMPLATES
from inductor_nt._primitives.attention import choice as attention
from inductor_nt._primitives.attention.hopper import choice as hopper
from inductor_nt._primitives.attention.hopper import plan as hopper_plan

from .kernels import Spec
from .programs import Program

_SUFFIXES = (".triton.jinja", ".gluon.jinja")
_MARK = "# Template: "
_OPTIONS = ("num_warps", "num_stages", "maxnreg")
_collected: dict[tuple[str, limits.Limits | str], list[Spec]] = {}  # Most programs never ask for the limits.


class _MarkingLoader(jinja2.FileSystemLoader):
    """Ends each Triton template with its name."""

    def __init__(self, searchpath: list[str]) -> None:
        super().__init__(searchpath)
        self.loaded: set[str] = set()

    def get_source(self, environment: jinja2.Environment, template: str) -> Any:
        source, *rest = super().get_source(environment, template)
        self.loaded.add(template)
        mark = f"\n    {_MARK}{template.partition('.')[0]}\n" if template.endswith(_SUFFIXES) else ""
        return source + mark, *rest


_LOADER = TEMPLATES.loader = _MarkingLoader(TEMPLATES.loader.searchpath)


def unused_templates() -> list[str]:
    return [
        name for name in _LOADER.list_templates() if name.endswith(_SUFFIXES) and name not in _LOADER.loaded
    ]


def _definitions(function: JITFunction) -> dict[str, str]:
    """Source for the modules and functions that `function` names, and then for itself."""
    found = {}
    for name in function.fn.__code__.co_names:
        value = function.fn.__globals__.get(name)
        if isinstance(value, types.ModuleType):
            found[name] = f"import {value.__name__} as {name}"
        elif isinstance(value, JITFunction) and value is not function:
            found |= _definitions(value)
    decorator = "from triton.experimental import gluon\n@gluon.jit" if function.is_gluon() else "@triton.jit"
    return found | {function.__name__: f"{decorator}\n{function.src}"}


def _spec(
    function: JITFunction,
    signature: dict[str, str],
    constants: dict[str, Any],
    aligned: list[int],
    **options: Any,
) -> Spec:
    module = "\n".join(["import triton, triton.language as tl", *_definitions(function).values()])
    # Inductor numbers its kernels, and equal ones should be built once.
    module = module.replace(f"def {function.__name__}(", "def kernel(")
    kinds = re.findall(rf"{_MARK}(\S+)", function.src) or ["inductor"]
    return Spec(kinds[-1], module, "kernel", signature, constants, aligned, options)


def _compiled_launches(found: list[Spec]) -> contextlib.AbstractContextManager[Any]:
    class Recorder(triton_kernel.Kernel):
        def __init__(self, function: JITFunction, device: str, **launch: Any) -> None:
            # Told "cuda", the harness would build the kernel for sm_90 itself.
            super().__init__(function, None if device == "cuda" else device, **launch)

        def run(self, *args: Any, **kwargs: Any) -> None:
            meta = self.launch["triton_meta"]
            # Inductor tunes the blocks of its own kernels on the device. These are of a usual size: a reduction that
            # has no block of its own holds whole rows, and takes one.
            blocks = dict.fromkeys(self.blocks, 1)
            if blocks and ("r0_numel" not in self.signature or "R0_BLOCK" in blocks):
                blocks[self.blocks[-1]] = 256
            constants = {**meta["constants"], **self.config, **blocks}
            aligned = [index for (index,), facts in meta["configs"][0].items() if facts]
            found.append(_spec(self.function, self.signature, constants, aligned, debug=True, **self.options))

    return mock.patch.object(triton_kernel, "Kernel", Recorder)


@contextlib.contextmanager
def _eager_launches(found: list[Spec]) -> Iterator[None]:
    def record(function: JITFunction, *args: Any, grid: Any, warmup: bool, **named: Any) -> None:
        given = dict(zip(function.arg_names, args))
        special = {name: x for name, x in given.items() if name not in function.do_not_specialize}
        constants = {name: 1 for name, x in special.items() if type(x) is int and x == 1}
        signature = {name: "constexpr" if name in constants else mangle_type(x) for name, x in given.items()}
        aligned = [
            function.arg_names.index(name)
            for name, x in special.items()
            if isinstance(x, torch.Tensor) or (type(x) is int and x % 16 == 0)
        ]
        options = {name: named[name] for name in _OPTIONS if name in named}
        found.append(_spec(function, signature, constants, aligned, debug=bool(function.debug), **options))

    with (
        mock.patch.object(JITFunction, "run", record),
        mock.patch.object(triton_device, "launching_on", lambda device: contextlib.nullcontext()),
        mock.patch.object(choice, "_has_kernels", lambda device: True),
        mock.patch.object(replay, "_records", {}),  # They were planned for another device.
    ):
        yield


@contextlib.contextmanager
def _on_hopper() -> Iterator[None]:
    """Eager attention of any size takes Hopper's kernels."""
    with (
        mock.patch.object(attention, "_launcher", lambda device: choice.eager_launcher("triton")),
        mock.patch.multiple(hopper, kernels=lambda device: hopper_plan, LEAST_LENGTH=0, LEAST_WORK=0),
    ):
        yield


@contextlib.contextmanager
def _precision(name: str) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, name
    try:
        yield
    finally:
        matmul.fp32_precision = before


def collect(program: Program, device: str) -> list[Spec]:
    """The kernels of both passes, as planned for the row `device` of the table of limits."""
    row = limits.LIMITS[device]
    target = "xpu" if row.vendor == "intel" else "cuda"
    for key in ((program.name, target), (program.name, row)):
        if key in _collected:
            return _collected[key]
    found: list[Spec] = []
    torch._dynamo.reset()
    case = program.case
    run = case.program if program.eager else Target(target, True).compile(case.program, dynamic=case.dynamic)
    with (
        _precision(program.precision),
        _on_hopper() if program.on_hopper else contextlib.nullcontext(),
        mock.patch.object(limits, "limits_of", return_value=row) as asked,
        _eager_launches(found) if program.eager else _compiled_launches(found),
    ):
        result = run(case.batch.offsets(), *case.inputs())
        if result.requires_grad:
            result.backward(torch.ones_like(result))
    _collected[program.name, row if asked.called else target] = found
    return found
