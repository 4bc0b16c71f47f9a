"""For `explain`: the multiplications of one call, wherever they run. A plan knows its own, and the rest are counted here."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from ..emit.compiler import Compiled
from ..guard.eager import Traced
from ..nodes import Note, aten, name_of, ops
from ..rule import rule_of
from . import recurrences
from .call import Call

_RECURRENT = ops("mkldnn_rnn_layer _cudnn_rnn miopen_rnn _lstm_mps")
_OUTSIDE = "it runs outside the graphs that unpad rewrites"


class Census(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        # Of eager ops on the rows of guarded tensors, in the padded model's count.
        self._packed = 0
        self._others: Counter[Note] = Counter()
        self._is_paused = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextmanager
    def taken(self) -> Iterator[Census]:
        run_graph, run_op = Compiled.run, Traced.run

        def graph(compiled: Compiled, args: list[Any]) -> Any:
            with self._paused(compiled.backend is not None):  # Any other is a check, or a second run.
                return run_graph(compiled, args)

        def op(traced: Traced, rewrite: Any, *others: Any) -> Any:
            with self._paused(True):
                forms = run_op(traced, rewrite, *others)
            for node in traced.nodes:
                if node in rewrite.values.rows:
                    self._packed += rule_of(node).work()
                else:
                    self._add(name_of(node), rule_of(node).work())
            return forms

        def recurrence(forward: Any, x: Any) -> Any:
            with self._paused(True):
                return forward(x)

        with (
            patch.object(Compiled, "run", graph),
            patch.object(Traced, "run", op),
            patch.object(recurrences, "packed", recurrence),
            self,
        ):
            yield self

    def packed_share(self, call: Call) -> float:
        packed = sum(count for plan in call.plans for _, count, is_packed in plan.work() if is_packed)
        in_graphs = sum(
            rule_of(node).work() for plan in call.plans for node in plan.setting.analysis.graph.nodes
        )
        eager = self._packed + sum(count for count, is_packed in call.recurrences if is_packed)
        total = in_graphs + eager + self._others.total()
        return (packed + eager) / total if total else 0.0

    def padded_places(self, call: Call) -> list[Note]:
        return call.padded_places() + [note for note, _ in self._others.most_common()]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        if not self._is_paused and tensors and not any(x.is_meta or is_fake(x) for x in tensors):
            self._add(func.overloadpacket.__name__, _work(func.overloadpacket, args, kwargs or {}, result))
        return result

    def _add(self, op: str, count: int) -> None:
        if count:
            self._others[Note(op, "".join(traceback.format_stack()), _OUTSIDE)] += count

    @contextmanager
    def _paused(self, is_paused: bool) -> Iterator[None]:
        before, self._is_paused = self._is_paused, self._is_paused or is_paused
        try:
            yield
        finally:
            self._is_paused = before


def _work(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if op in _RECURRENT:
        weights = args[1:3] if op is aten.mkldnn_rnn_layer else args[2 if op is aten._lstm_mps else 1]
        return args[0].shape[:-1].numel() * sum(x.numel() for x in weights if x.dim() == 2)
    if op is aten._scaled_dot_product_flash_attention_for_cpu:
        return args[0].shape[:-1].numel() * args[1].shape[-2] * (args[1].shape[-1] + args[2].shape[-1])
    given = {name: x for name, x in kwargs.items() if name != "out"}
    return flop_registry[op](*args, **given, out_val=result) // 2 if op in flop_registry else 0
