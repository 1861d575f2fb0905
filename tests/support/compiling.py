"""Compiles a watched launch for a GPU that isn't there, through Triton's own handling of its arguments."""

import re
import subprocess
from dataclasses import dataclass
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

SHARED_KB = {80: 163, 89: 99, 90: 227, 100: 227}
"""The most that one program may have, by the CUDA programming guide. sm_86 and sm_120 have what sm_89 has."""


@dataclass(frozen=True)
class Usage:
    registers: int
    spilled: int
    """Bytes of stack, which Triton uses only for registers that don't fit."""
    shared: int
    tensor_memory: int
    """Columns, of sm_100's 512."""


def compile_for(architecture, launch):
    gpu = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps its compiled kernels by device.
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    with patch.object(triton.runtime.driver, "_active", gpu):
        return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)


def usage_of(kernel):
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.check_output(command, text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK"))
    return Usage(registers, stack, kernel.metadata.shared, kernel.metadata.tmem_size or 0)
