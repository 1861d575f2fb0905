"""Compiles a watched launch for a GPU that isn't there, through Triton's own handling of its arguments."""

import re
import subprocess
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

SHARED_KB = {80: 99, 90: 227, 100: 227}
"""The most that one program may have. sm_80 has 163, but its tiles also serve sm_86 and sm_89, which have 99."""
TENSOR_MEMORY_COLUMNS = 512


def compile_for(architecture, launch):
    gpu = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps its compiled kernels by device.
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    with patch.object(triton.runtime.driver, "_active", gpu):
        return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)


def problems_of(kernel, architecture):
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.check_output(command, text=True)
    used = {
        "spills, in bytes": (int(re.search(r"STACK:(\d+)", report)[1]), 0),  # Triton has no other use for a stack.
        "shared memory": (kernel.metadata.shared, SHARED_KB[architecture] * 1024),
        "tensor memory": (kernel.metadata.tmem_size or 0, TENSOR_MEMORY_COLUMNS),
    }
    return [f"{name}: {found}, over {most}" for name, (found, most) in used.items() if found > most]
