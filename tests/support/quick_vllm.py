"""The Python of an environment that has vLLM, for a fixture."""

import os

import pytest


def quick_vllm_python():
    assert os.environ.get("VLLM_PYTHON"), "Set VLLM_PYTHON to the Python of an environment that has vLLM."
    with pytest.MonkeyPatch.context() as patch:  # For a quicker start on a CPU: one process fewer, and a small cache.
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        yield os.environ["VLLM_PYTHON"]
