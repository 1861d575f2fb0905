"""The host's time for served hidden states: from the engine's files to the tensors that go to the device."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.gauges import spread
from megatron_ext.features.remote import RemoteTarget
from megatron_ext.serving.prompts import EnginePrompt
from megatron_ext.serving.states import StatesClient

_CONVERSATIONS, _TAPS = 8, 3


class _Answered(StatesClient):
    """The client, with the engine's work done already: a request only gives its file its name."""

    def __init__(self, folder: Path, width: int) -> None:
        super().__init__([], _TAPS + 1, width, timeout_s=60, advice="")
        server: Any = SimpleNamespace(post=self._answer, without_key=str, close=lambda: None)
        self.folder, self._urls, self._servers = folder, ["nowhere"], {"nowhere": server}

    def _answer(self, route: str, body: Mapping[str, Any]) -> Any:
        path = (self.folder / str(body["prompt"][0])).rename(self.folder / body["request_id"])
        path.with_name(f"{path.name}.lock").touch()
        return {"choices": [{"token_ids": [0]}], "kv_transfer_params": {"hidden_states_path": str(path)}}


def measure(scratch: Path, device: str, rounds: int, tiny: bool) -> None:
    """Times reading states at an 8B target's width, in bf16.

    Both sides allocate their result, pinned if there is a GPU.
    """
    tokens, width = (64, 32) if tiny else (8192, 4096)
    states = torch.randn(tokens, _TAPS + 1, width, dtype=torch.bfloat16)
    conversations = [[number] * (tokens // _CONVERSATIONS) for number in range(_CONVERSATIONS)]
    frozen: Any = SimpleNamespace(embedding=states[0].to(device))
    ours, plain = [], []
    with closing(_Answered(scratch, width)) as client:
        target = RemoteTarget(client, frozen, _TAPS)
        for _ in range(rounds):
            for ids, part in zip(conversations, states.chunk(_CONVERSATIONS), strict=True):
                save_file({"hidden_states": part, "token_ids": torch.tensor(ids)}, scratch / str(ids[0]))
            ours.append(_seconds(lambda: target.read_packed(list(map(EnginePrompt, conversations)))))
            plain.append(_seconds(lambda: torch.empty_like(states, pin_memory=device == "cuda").copy_(states)))
    print(f"States of {tokens:,} tokens, {states.nbytes / 1e6:.0f} MB, in {_CONVERSATIONS} files:")
    print(f"  to the batch's tensors: {spread(ours, '.3f')} s; one plain copy: {spread(plain, '.3f')} s")
    print(f"  against one plain copy: {spread([a / b for a, b in zip(ours, plain, strict=True)])} times")


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    _kept = work()  # Freeing it is not timed.
    return time.perf_counter() - started
