"""Which ATen operators have a kernel for a device, by the table that torch's builds are generated from.

An emulated fallback runs the CPU kernel, which would hide that the device has none.
"""

import functools
import re
from pathlib import Path

import torch
import torchgen

from .errors import Rejected

_COMPOSITE = "CompositeImplicitAutograd"


@functools.cache
def _table():
    """``name.overload`` -> its dispatch keys."""
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    keys, delegates = {}, {}
    for entry in re.sub(r" *#.*", "", text).split("\n- func: ")[1:]:
        op = entry[: entry.index("(")]
        op = op if "." in op else f"{op}.default"
        rows = re.findall(r"^    ([\w, ]+):", entry.partition("\n  dispatch:")[2], re.M)
        keys[op] = {key.strip() for row in rows for key in row.split(",")}
        if "ufunc_inner_loop:" in entry:
            keys[op] |= {"CPU", "CUDA"}
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            delegates[op] = delegate[1]
        elif not keys[op]:
            keys[op] = {_COMPOSITE}
    for op, delegate in delegates.items():
        keys[op] |= keys[delegate]
    return keys


def lists_xpu():
    """Before torch 2.14, most XPU kernels are listed in another project."""
    return "XPU" in _table()["index_select.default"]


def has_kernel(op, device):
    """`op` is ``aten.name.overload``, or ``aten.name`` for any overload. `device` is a device type."""
    namespace, name, *overload = op.split(".")
    key = device.upper()
    overloads = overload or getattr(getattr(torch.ops, namespace), name).overloads()
    for overload in overloads:
        keys = _table().get(f"{name}.{overload}", set()) if namespace == "aten" else set()
        if key in keys or any(found.startswith("Composite") and "Nested" not in found for found in keys):
            return True
        # Where the table leaves XPU out, take an operator that both other GPUs have as portable.
        if key == "XPU" and not lists_xpu() and {"CUDA", "MPS"} <= keys:
            return True
        qualified = f"{namespace}::{name}" + ("" if overload == "default" else f".{overload}")
        registered = (key, _COMPOSITE, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
        if torch._C._dispatch_has_kernel(qualified) and any(
            torch._C._dispatch_has_kernel_for_dispatch_key(qualified, found) for found in registered
        ):
            return True
    return False


def require_kernel(op, device):
    op = {"aten.bias_addmm": "aten.addmm", "aten.mm_dtype": "aten.mm", "aten.bmm_dtype": "aten.bmm"}.get(
        op, op
    )
    if not has_kernel(op, device):
        raise Rejected(f"the graph falls back to {op}, which has no {device} kernel")
