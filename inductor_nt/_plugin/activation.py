"""Switch between the plugin and stock PyTorch.

Each layer is installed when the part of PyTorch that it changes is first imported. Importing Inductor takes
seconds, and programs that never compile should not pay for it.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
from functools import partial

from .clone import find_lowerings
from .import_hook import when_imported
from .patches import Patches, import_feature

# The module that a layer waits for -> the layer, a module with `install(patches)`.
_LAYERS = {
    "torch": "inductor_nt._aten",
    "torch.nested": "inductor_nt._compat.devices",
    "torch.nested._internal.ops": "inductor_nt._njt",
    "torch.utils.flop_counter": "inductor_nt._primitives.attention.flops",
    "torch._dynamo.backends.distributed": "inductor_nt._compat.ddp",
    "fbgemm_gpu": "inductor_nt._fbgemm",
    "torch._functorch.aot_autograd": "inductor_nt._compat.tracing",
    "torch._inductor.compile_fx": "inductor_nt.lowerings",
}

_lock = threading.RLock()
_enabled = False
_ready: list[str] = []
_installed: dict[str, Patches] = {}


def is_enabled() -> bool:
    """Whether the plugin is switched on."""
    return _enabled


def enable() -> None:
    """Switch the plugin on, for all threads. Functions that were compiled before are compiled again."""
    _switch(True)


def disable() -> None:
    """Go back to stock PyTorch, for all threads. Functions that were compiled before are compiled again.

    The plugin's own functions keep working, without fusion.
    """
    _switch(False)


def start() -> None:
    find_lowerings()
    _switch(os.environ.get("INDUCTOR_NT_DISABLE", "").strip().lower() in ("", "0", "false", "no"))
    for trigger, layer in _LAYERS.items():
        when_imported(trigger, partial(_layer_is_ready, layer))


def _layer_is_ready(layer: str) -> None:
    if import_feature(layer) is None:  # Outside our lock, which must never wait for an import lock.
        return
    with _lock:
        if layer not in _ready:
            _ready.append(layer)
        _apply()


def _switch(enabled: bool) -> None:
    global _enabled
    with _lock:
        if enabled == _enabled:
            return
        _enabled = enabled
        _apply()
    # Dynamo's guards do not see the switch, so what it has compiled would keep running.
    if "torch._dynamo" in sys.modules:
        importlib.import_module("torch._dynamo").reset_code_caches()


def _apply() -> None:
    if not _enabled:
        while _installed:
            _installed.popitem()[1].undo()
        return
    for layer in _ready:
        if layer not in _installed:
            patches = _installed[layer] = Patches()
            with patches.feature(layer):
                sys.modules[layer].install(patches)
