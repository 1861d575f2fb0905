"""Tests that run Triton kernels: on a GPU, or with TRITON_INTERPRET=1, as `test_interpreter.py` runs them."""

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from megatron_ext.kernels.launch import INTERPRETED

collect_ignore_glob = [] if INTERPRETED or torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture(params=["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    """The interpreter patches all of triton.language again at each call within a kernel, which is most of its time."""
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            call, patched = InterpretedFunction.__call__, set()

            def call_patching_once(self, *args, **kwargs):
                if self in patched:
                    return self.rewrite()(*args, **kwargs)
                patched.add(self)
                return call(self, *args, **kwargs)

            patch.setattr(InterpretedFunction, "__call__", call_patching_once)
        yield
