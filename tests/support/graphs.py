"""What a CUDA graph does to a step, on a CPU: it keeps the step's operations, and none of its Python."""

from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

WAITS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default, torch.ops.aten.lift_fresh.default)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        assert op not in WAITS, f"{op} would make the host and the device wait for each other."
        result = op(*args, **kwargs or {})
        if not (op.is_view or op is torch.ops.aten._unsafe_view.default):
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for function, args, kwargs, first in self.calls:
            again = function(*args, **kwargs)
            for kept, new in zip(tree_leaves(first), tree_leaves(again), strict=True):
                if isinstance(kept, torch.Tensor) and kept is not new:
                    kept.copy_(new)


class RecordedGraphs:
    """Stands in for `Graphs`, under Triton's interpreter."""

    def __init__(self):
        self._recordings, self.replays = {}, 0

    def run(self, rows, step):
        if rows in self._recordings:
            self.replays += 1
            self._recordings[rows].replay()
            return
        recording, run_kernel = self._recordings.setdefault(rows, Recording()), InterpretedFunction.run

        def recorded(*args, **kwargs):
            with _disable_current_modes():
                recording.calls.append((run_kernel, args, kwargs, run_kernel(*args, **kwargs)))

        with recording, patch.object(InterpretedFunction, "run", recorded):
            step()
