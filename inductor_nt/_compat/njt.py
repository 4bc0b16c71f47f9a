"""Where the NJT front end takes over from stock's."""

from __future__ import annotations

from .. import _njt
from .._plugin.patches import Patch

FEATURES = {
    "NJT ops": [
        Patch(
            "torch.nested._internal.ops.jagged_torch_function",
            lambda log, owner, name: _njt.install(log),
            "Stock lacks most ops over the ragged dim, and pads for others.",
        )
    ]
}
