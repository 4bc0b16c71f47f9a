"""Softmax and its gradient, in kernels that fold a sequence and read it again while it is still in the cache."""

from __future__ import annotations

from ..._kernels.launch import Buffer, Kernel, Launcher, Operand, Output, Plan
from ..._layout.sequences import Sequences
from ..reduce.chain import Chain, Member
from ..reduce.folds import FOLDS
from ..reduce.plan import triton_resident


def _resident(
    launch: Launcher, sequences: Sequences, template: str, chain: Chain, like: Operand, log: bool
) -> Buffer:
    kernel = triton_resident(launch, sequences, chain)
    kernel.template, kernel.outputs = template, {"out_result": Output(like.size, like.dtype)}
    kernel.context = {**kernel.context, "rows": ("result",), "log": log}
    return launch(kernel)[0]


def _triton(launch: Launcher, sequences: Sequences, values: Operand, log: bool) -> Buffer:
    chain = Chain.of(FOLDS["softmax"], values.as_matrix())._replace(results={})
    return _resident(launch, sequences, "softmax/softmax", chain, chain.values, log)


def _cpp(launch: Launcher, sequences: Sequences, values: Operand, log: bool) -> Buffer:
    outputs = {"out": Output(values.size, values.dtype)}
    return launch(Kernel("softmax/softmax", sequences, outputs, {"values": values}, context={"log": log}))[0]


def _gradient(launch: Launcher, sequences: Sequences, grad: Operand, result: Operand, log: bool) -> Buffer:
    operands = {"values": grad.as_matrix(), "softmax": result.as_matrix()}
    member = Member("m0", FOLDS["sum"], result.dtype, ("values",) if log else ("values", "softmax"))
    return _resident(
        launch, sequences, "softmax/gradient", Chain([member], operands, {}), operands["softmax"], log
    )


SOFTMAX = Plan(_triton, _cpp)
GRADIENT = Plan(_gradient)  # For eager mode. Compiled, the gradient's formula becomes a chain.
