"""Triton reads TRITON_INTERPRET once, when it is imported, so the tests that need it get a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_kernels_pass_their_tests_under_the_interpreter(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", str(Path(__file__).parent / "on_device")]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
