"""Build the Triton kernels ahead of time, with each vendor's compiler, for GPUs that need not be present."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # For the harness, which emulates the devices.
