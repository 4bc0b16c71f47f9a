"""Files that are built once and shared by every test process."""

import getpass
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from .errors import Rejected

ROOT = Path(tempfile.gettempdir()) / f"inductor_nt_harness_{getpass.getuser()}" / torch.__version__
TORCH = Path(torch.__file__).parent
QUICK = False  # Set by `pytest --quick`, which builds less.


def digest(*parts):
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]


def built(name, build):
    """The path of the file `name`. If it is missing, `build(path)` writes it first."""
    path = ROOT / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{os.getpid()}_{path.name}")
        build(unfinished)
        unfinished.replace(path)
    return path


def written(name, text):
    return built(name, lambda path: path.write_text(text))


def gxx(*arguments):
    if sys.platform != "linux":
        pytest.skip("emulation needs Linux, for g++")
    result = subprocess.run(["g++", *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        errors = [
            line for line in result.stderr.splitlines() if "error" in line or "required from here" in line
        ]
        raise Rejected("the kernel does not compile:\n" + "\n".join(errors[:12]))


def import_source(source, **names):
    """Run `source` as a new module. It gets a file, because Triton and tracebacks read from there."""
    path = written(f"python/m{digest(source)}.py", source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    vars(module).update(names)
    spec.loader.exec_module(module)
    return module
