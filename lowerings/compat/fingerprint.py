"""Put the plugin's sources into Inductor's and AOTAutograd's cache keys.

None of the tables that we change is part of those keys, so a warm cache would hide the plugin, or serve its
code to a process without it. Back-end passes are part of both, and one filed under a device that does not
exist never runs.
"""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

import torch
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass

import inductor_nt
from inductor_nt._plugin.patches import Patches


@functools.cache
def _source_hash() -> str:
    digest = hashlib.sha256()
    for root in (Path(inductor_nt.__file__).parent, Path(__file__).parents[1]):
        for path in sorted(root.rglob("*")):
            if path.suffix in (".py", ".jinja", ".metal", ".h"):
                digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


class _Fingerprint(CustomGraphModulePass):
    def __init__(self) -> None:
        self.source_hash = _source_hash()  # Now, so that it describes the code that this process runs.

    def __call__(self, gm: torch.fx.GraphModule) -> None:
        """Never called: no tensor lives on the device that this pass is filed under."""

    def uuid(self) -> str:
        return self.source_hash


def install(patches: Patches) -> None:
    patches.set_item(custom_backend_passes, "inductor_nt", _Fingerprint())
