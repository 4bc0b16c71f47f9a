"""``python -m devices.build DEVICE CACHE``: build each kernel of standard input, and answer with a line of JSON."""

from __future__ import annotations

import hashlib
import json
import linecache
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget

from .kernels import Built, Spec

_INTEL_FEATURES = ("subgroup_matrix_multiply_accumulate", "subgroup_2d_block_io", "bfloat16_conversions")


def _run(*command: Any, cwd: str | None = None) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout


class Nvidia:
    def __init__(self, device: str) -> None:
        self.target = GPUTarget("cuda", int(device.removeprefix("sm_")), 32)
        self.version = f"Triton {triton.__version__}"

    def spilled(self, kernel: Any, folder: str) -> int:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(kernel.asm["cubin"])
        usage = _run(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary)
        return max(map(int, re.findall(r"STACK:(\d+)", usage)))


class Amd:
    def __init__(self, device: str) -> None:
        self.target = GPUTarget("hip", device, 64 if device.startswith("gfx9") else 32)
        self.version = f"Triton {triton.__version__}"

    def spilled(self, kernel: Any, folder: str) -> int:
        return max(map(int, re.findall(r"\.private_segment_fixed_size: +(\d+)", kernel.asm["amdgcn"])))


class Intel:
    def __init__(self, device: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            extensions = _run("ocloc", "query", "CL_DEVICE_EXTENSIONS", "-device", device, cwd=folder).split()
        properties = {
            **{f"has_{name}": f"cl_intel_{name}" in extensions for name in _INTEL_FEATURES},
            "has_fp64": "cl_khr_fp64" in extensions,
            "sub_group_sizes": [8, 16, 32] if device == "dg2" else [16, 32],
            "name": device,
        }
        self.device, self.target = device, GPUTarget("xpu", properties, 32)
        self.version = f"Intel's Triton {triton.__version__}, ocloc {_run('ocloc', '--version').strip()}"
        # The back end would build a SYCL module, only to ask it for the name of the device.
        nameless = SimpleNamespace(parse_device_arch=lambda number: "")
        backends["intel"].compiler.__init__.__globals__["compile_module_from_src"] = lambda *_: nameless

    def spilled(self, kernel: Any, folder: str) -> int:
        Path(folder, "kernel.spv").write_bytes(kernel.asm["spv"])
        command = f"ocloc compile -spirv_input -file kernel.spv -output kernel -output_no_suffix -device {self.device}"
        # Intel's Triton turns to the large register file by itself, when a kernel spills 1,000 bytes without it.
        _run(*command.split(), "-options", "-cl-intel-256-GRF-per-thread", cwd=folder)
        sizes = re.findall(rb"spill_size: +(\d+)", Path(folder, "kernel.bin").read_bytes())
        return max(map(int, sizes), default=0)


def _build(spec: Spec, compiler: Nvidia | Amd | Intel) -> Built:
    file, scope = f"<{spec.key}>", {"__name__": __name__}
    linecache.cache[file] = (len(spec.module), None, (spec.module + "\n").splitlines(keepends=True), file)
    try:
        exec(compile(spec.module, file, "exec", dont_inherit=True), scope)
        aligned = {(index,): [["tt.divisibility", 16]] for index in spec.aligned}
        function, reader = scope[spec.name], triton.compiler.ASTSource
        if "gluon" in scope:  # Intel's Triton is too old to be asked.
            from triton.experimental.gluon._runtime import GluonASTSource as reader
        source = reader(function, spec.signature, spec.constants, aligned)
        kernel = triton.compile(source, compiler.target, {**spec.options, "sanitize_overflow": False})
        with tempfile.TemporaryDirectory() as folder:
            return Built(kernel.metadata.shared, compiler.spilled(kernel, folder))
    except Exception as error:  # Whatever a compiler says belongs in the report.
        return Built(error="".join(traceback.format_exception(error, limit=0))[-1500:])


def main(device: str, cache: str) -> None:
    compiler = (Nvidia if device.startswith("sm_") else Amd if device.startswith("gfx") else Intel)(device)
    print(json.dumps(compiler.version), flush=True)
    stamp = hashlib.sha256((compiler.version + Path(__file__).read_text()).encode()).hexdigest()[:12]
    folder = Path(cache, f"{device}-{stamp}")
    folder.mkdir(parents=True, exist_ok=True)
    for line in sys.stdin:
        spec = Spec(*json.loads(line))
        stored = folder / spec.key
        built = Built(*json.loads(stored.read_text())) if stored.exists() else _build(spec, compiler)
        if built.error is None:
            stored.write_text(json.dumps(built))
        print(json.dumps(built), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
