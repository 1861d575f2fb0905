"""The GPU report's parts that time the other trainers. The report runs them only from a checkout."""

from collections.abc import Sequence

import torch

from benchmarks.peers import PEERS
from megatron_ext.errors import one_line
from megatron_ext.gpu_report import made_up
from megatron_ext.gpu_report.cases import Conversation
from megatron_ext.gpu_report.contestants import Contestant
from megatron_ext.gpu_report.part import Journal
from megatron_ext.gpu_report.speed import SIZES, time_draft
from megatron_ext.gpu_report.summary import LONG, OUT_OF_TIME

_COMPILING_S = 240
"""A whole draft is compiled only if this many seconds are left."""


def time_peer(journal: Journal) -> None:
    """Times each of the peer's settings. The slowest to compile come last, so that running out of time loses least."""
    kind, device = PEERS[journal.part], made_up.device_type()
    size = SIZES[device]
    case = made_up.random_case(size.spec, device, size.dtype)
    pack = made_up.random_conversations(case, size.lengths[LONG])
    times: dict[str, dict[str, float]] = {}
    for kernels in kind.kernel_choices(device):
        peer, own = kind(case, size.depth, kernels), times.setdefault(kernels, {})
        for batching in ["together"] if peer.compiles_itself else peer.batchings:  # Each shape compiles anew.
            if ms := _try_setting(journal, f"{kernels}, {batching}", peer, pack, batching):
                own[batching] = ms
        if not peer.compiles_itself:
            batching = min(own, key=own.__getitem__, default=peer.batchings[-1])
            setting = f"{kernels}, {batching}, compiled"
            if journal.seconds_left() < _COMPILING_S and device == "cuda":
                journal.skip(f"draft, {LONG}, {setting}", OUT_OF_TIME)
                continue
            peer.compile()
            if ms := _try_setting(journal, setting, peer, pack, batching):
                own["compiled"] = ms
    if not any(times.values()):
        raise AssertionError(f"{journal.part} ran with none of its settings.")


def _try_setting(
    journal: Journal, setting: str, peer: Contestant, pack: Sequence[Conversation], batching: str
) -> float | None:
    """Returns the step's time in ms. A setting that doesn't run here is skipped, as the peer's users would do."""
    with journal.step(f"draft, {LONG}, {setting}") as result:
        try:
            time_draft(journal, result, peer, pack, batching)
        except torch.OutOfMemoryError:
            result.update(status="skipped", reason="it does not fit in the GPU's memory")
        except Exception as error:  # torch.compile and Triton fail in many ways.
            result.update(status="skipped", reason=f"it fails with {type(error).__name__}: {one_line(error)[:400]}")
    return result.get("ms")
