"""A call of ``nn.RNN``, ``nn.GRU`` or ``nn.LSTM`` in an unpadded model. It runs between graphs, as under ``torch.compile``.

`guard/recurrences.py` runs it on rows. This gives it rows where its input is plain, and says why if it cannot have any.
"""

from __future__ import annotations

import functools
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..emit import runtime
from ..emit.modes import in_checkpoint
from ..guard import tensor
from ..guard.form import Form, Layout, Mask
from ..guard.guarded import Guarded
from ..guard.recurrences import Recurrence, geometry, lengths_of, packed_lengths
from ..guard.steps import Step, Watched, copied, history
from ..guard.tensor import Wrapper
from ..nodes import Note, stride_order
from .call import Call
from .masks import map_tensors
from .telling import warn_of_padding

RNN_IS_READ = "an RNN's last state or its result at padded positions is read"
_FORWARDS = nn.RNN.forward, nn.GRU.forward, nn.LSTM.forward


def is_stock(module: Any) -> bool:
    return isinstance(module, nn.RNNBase) and type(module).forward in _FORWARDS


def run(call: Call, module: nn.RNNBase, forward: Callable[[Any], Any], x: Any) -> Any:
    """`forward` calls the module on an input."""
    weights = sum(one.numel() for one in module._flat_weights if one is not None and one.dim() == 2)
    if isinstance(x, PackedSequence) and call.hints:
        lengths = _lengths(x)
        call.hints.add_lengths(lengths)
        call.recurrences.append((weights * len(lengths) * len(x.batch_sizes), True))
        return packed(forward, x)
    batch = 0 if module.batch_first else 1
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        call.notes.append(_note("an RNN runs under torch.func or forward-mode AD"))
        return forward(x)
    if type(x) not in (Tensor, Guarded) or x.is_nested or x.dim() != 3 or not (mask := _mask(call, x, batch)):
        return forward(x)
    x, key, work = tensor.current(x), (call.mode, len(call.recurrences)), weights * x.shape[:2].numel()
    keep = mask.tensor != 0
    has_rows = (
        type(x) is Guarded and not module.bidirectional and packed_lengths(x, module.batch_first) is not None
    )
    # With no padding there is nothing to skip.
    is_full = not has_rows and bool(keep.all() | ~keep.any())
    reason = None if has_rows or is_full else _obstacle(module, keep, key in call.memory.read_recurrences)
    call.recurrences.append((work, reason is None))
    if reason:
        call.notes.append(_note(reason))
        with call.quietly(True):
            return forward(x)
    if not (has_rows or is_full):
        x = _as_rows(tensor.plain(x), mask, keep, batch)
    results = packed(forward, x)
    on_read = functools.partial(_on_read, call.memory.read_recurrences, key, call.token)
    map_tensors(functools.partial(_listen, on_read), results)
    return results


def _listen(on_read: Callable[[], Any], x: Tensor) -> None:
    """A hook may have made `x` from the RNN's own results."""
    cells = (
        history(x.state.cell, lambda cell: isinstance(cell.step, Recurrence)) if type(x) is Guarded else ()
    )
    for cell in cells:
        if isinstance(cell.step, Recurrence) and cell.step.on_read is None:
            cell.step.on_read = on_read


def settle_states(call: Call, made: Sequence[weakref.ref[Wrapper]], padding: str) -> None:
    """Computes each last state that outlives the call, in a result or anywhere else, if that cannot wait.

    In training it may be read after the step, when other layers have changed. And since it has no padded
    positions, zeros would stand where the user has no reason to look away.
    """

    def is_due(x: Wrapper) -> bool:
        if x.state.form.layout or x.state.memory.is_settled:
            return False
        cells = history(x.state.cell)
        has_state = any(isinstance(one.step, Recurrence) and one.index > 0 for one in cells)
        has_copies = all(isinstance(one.step, (Recurrence, _Rows)) for one in cells)
        return has_state and (padding == "zeros" or not has_copies)

    if call.recurrences and (padding == "zeros" or (padding == "exact" and torch.is_grad_enabled())):
        for one in made:
            if isinstance(x := one(), Wrapper) and is_due(x):
                tensor.settle(x)


def packed(forward: Callable[[Any], Any], x: Any) -> Any:
    """`explain` counts no work in here."""
    return forward(x)


def _lengths(x: PackedSequence) -> Tensor:
    lengths = (x.batch_sizes > torch.arange(int(x.batch_sizes[0]), device="cpu")[:, None]).sum(1)
    lengths = lengths.to(x.data.device)
    return lengths if x.unsorted_indices is None else lengths[x.unsorted_indices]


def _mask(call: Call, x: Tensor, batch: int) -> Mask | None:
    return call.hints.mask_of(x, batch) or call.hints.last_resort(x, batch) if call.hints else None


def _obstacle(module: nn.RNNBase, keep: Tensor, was_read: bool) -> str | None:
    if module.bidirectional:
        return "a bidirectional RNN starts in the padding"
    if lengths_of(keep) is None:
        return "an RNN passes through padding that comes before real positions"
    if in_checkpoint():  # It would run again after the call, when nothing gives it rows.
        return "an RNN takes a plain tensor inside a checkpoint"
    if _has_hooks(module):  # Rows would be a copy, so a write or a gradient's hook would miss the tensor.
        return "an RNN with a hook takes a plain tensor"
    return RNN_IS_READ if was_read else None


def _has_hooks(module: nn.Module) -> bool:
    """Torch's own, such as ``weight_norm``, leave the input alone."""
    shared = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    tables = module._forward_pre_hooks, module._forward_hooks, *shared
    homes = (getattr(hook, "__module__", None) or "" for table in tables for hook in table.values())
    return not all(home.startswith("torch.") for home in homes)


def _note(reason: str) -> Note:
    return Note("rnn", "".join(traceback.format_stack()), reason)


def _on_read(read: set[Any], key: Any, token: Any) -> Callable[[], None] | None:
    is_news = key not in read and not token.is_quiet
    read.add(key)
    if call := Call.active():
        call.notes.append(_note(RNN_IS_READ))
    return functools.partial(warn_of_padding, _note(RNN_IS_READ), ()) if is_news else None


def _as_rows(x: Tensor, mask: Mask, keep: Tensor, batch: int) -> Tensor:
    offsets, order = runtime.index(keep)
    kept, at = int(offsets[-1]), geometry(x.shape, batch, stride_order(x))
    layout = Layout(mask, keep, offsets, order[:kept], kept)
    form = Form(runtime.gather(x, layout.slots, *at), layout, at)
    return tensor.wrap(Guarded, _Rows(x, form), {0: form}, [x])[0]


class _Rows(Step):
    """Takes the rows of a plain tensor."""

    def __init__(self, x: Tensor, form: Form) -> None:
        super().__init__([copied(x)], Watched(), x.device, False)
        self._form = form.holding(None)

    def again(self, inputs: list[Any]) -> tuple[Sequence[Form | None], Sequence[Tensor]]:
        return [self._form.holding(self._form.like_data(inputs[0]))], ()

    def padded(self, inputs: list[Any]) -> Sequence[Any]:
        return inputs
