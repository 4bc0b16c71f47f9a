"""Answer Inductor's questions about a device that is not there."""

import contextlib
import ctypes
import functools
from types import SimpleNamespace
from unittest import mock

import pytest
from torch._dynamo.device_interface import get_interface_for_device
from torch._inductor.runtime.hints import DeviceProperties

from . import cache

# An H100, and an Intel GPU with sub-groups of 16 and no float64.
_PROPERTIES = {
    "cuda": SimpleNamespace(
        name="emulated H100",
        major=9,
        minor=0,
        multi_processor_count=132,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        shared_memory_per_block_optin=232448,
        total_memory=80 << 30,
        L2_cache_size=50 << 20,
        warp_size=32,
        gcnArchName="",
    ),
    "xpu": SimpleNamespace(
        name="emulated Intel GPU",
        has_fp64=False,
        gpu_subslice_count=32,
        max_work_group_size=1024,
        total_memory=16 << 30,
    ),
}
_HINTS = {
    "cuda": DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32),
    "xpu": DeviceProperties("xpu", 0, 32, 0, None, None, None, 1024, 16),
    "mps": DeviceProperties("mps", 0, 8, 0, None, None, None, 1024, 32),
}

_GUARDS = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
template <c10::DeviceType type> static void add() {
  static c10::impl::NoOpDeviceGuardImpl<type> guard;
  if (!c10::impl::hasDeviceGuardImpl(type)) c10::impl::DeviceGuardImplRegistrar(type, &guard);
}
extern "C" void add_guards() { add<c10::kCUDA>(); add<c10::kXPU>(); add<c10::kMPS>(); }
"""


@functools.cache
def _add_device_guards():
    """Indexing even a fake tensor takes its device's guard, which a build without that device lacks."""
    source = cache.written(f"guards_{cache.digest(_GUARDS)}.cpp", _GUARDS)
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{cache.TORCH}/include", f"-L{cache.TORCH}/lib", "-lc10"]
    library = cache.built(f"{source.stem}.so", lambda path: cache.gxx(source, *flags, "-o", path))
    ctypes.CDLL(library).add_guards()


@contextlib.contextmanager
def pretend(name):
    if name != "mps":
        pytest.importorskip("triton", reason=f"emulating {name} needs Triton")
    _add_device_guards()
    answers = {
        "torch._inductor.runtime.hints.DeviceProperties.create": _HINTS[name],
        "torch._inductor.compile_fx._check_triton_bf16_support": None,
        # It allocates on the fake tensor's device, if the machine has a GPU of any kind.
        "torch._subclasses.fake_tensor.init_gpu_context": None,
    }
    if name != "mps":
        answers |= {
            "torch._inductor.scheduler.has_triton": True,
            "torch.utils._triton.triton_hash_with_backend": "emulated",
            f"torch.{name}.get_device_properties": _PROPERTIES[name],
            f"torch.{name}.current_device": 0,
        }
    if name == "cuda":
        answers["torch.cuda.get_device_capability"] = (9, 0)
    with contextlib.ExitStack() as stack:
        for function, answer in answers.items():
            stack.enter_context(mock.patch(function, lambda *args, answer=answer, **kwargs: answer))
        if name != "mps":
            from .triton_driver import stub_driver

            stack.enter_context(stub_driver())
            interface = get_interface_for_device(name)
            for owner in (interface, interface.Worker):
                stack.enter_context(
                    mock.patch.object(owner, "get_device_properties", lambda device=None: _PROPERTIES[name])
                )
            stack.enter_context(mock.patch.object(interface, "is_triton_capable", lambda device=None: True))
            stack.enter_context(
                mock.patch.object(interface, "raise_if_triton_unavailable", lambda d=None: None)
            )
        yield
