"""Starts the contestants, and lays out the cases that they all read."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.workload import Workload
from megatron_ext.data.chat.rows import Example
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.errors import require
from megatron_ext.methods import METHODS
from megatron_ext.target.embedding_and_head import EmbeddingAndHead
from megatron_ext.target.served import ServedTarget

ROOT = Path(__file__).parents[1]
PEERS = ("nemo-automodel", "speculators")


@dataclass(frozen=True)
class Remote:
    """A contestant in another process, whose `Worker` it calls."""

    name: str
    ask: Callable[[str], str]
    """A function that sends a line of JSON, and returns the worker's answer."""

    def call(self, method: str, **arguments: Any) -> Any:
        if not (answer := self.ask(json.dumps([method, arguments], default=str))):
            raise RuntimeError(f"{self.name} failed in `{method}`. Its error is above.")
        return json.loads(answer)

    def load(self, folder: Path, device: str, depth: int, chunk_rows: int = 1, kernels: str = "torch") -> list[str]:
        """Returns the ways in which the contestant can batch. The last two settings apply only to ours."""
        settings = {"depth": depth, "chunk_rows": chunk_rows, "kernels": kernels}
        return self.call("load", name=self.name, folder=folder, device=device, **settings)


@contextmanager
def worker_process(name: str) -> Iterator[Callable[[str], str]]:
    """A peer runs in the environment that `make bench` gives it."""
    python = sys.executable if name == "ours" else ROOT / ".tools" / name / "bin" / "python"
    env = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads()), "PYTHONWARNINGS": "ignore"}
    command = [str(python), "-m", "benchmarks.worker"]
    with subprocess.Popen(command, cwd=ROOT, env=env, stdin=PIPE, stdout=PIPE, text=True) as process:

        def ask(line: str) -> str:
            assert process.stdout is not None
            print(line, file=process.stdin, flush=True)
            return process.stdout.readline()

        yield ask


@contextmanager
def contestant(name: str) -> Iterator[Remote]:
    with worker_process(name) as ask:
        yield Remote(name, ask)


def write_case(
    folder: Path,
    draft: Drafter,
    frozen: EmbeddingAndHead,
    examples: Sequence[Example],
    shards: Sequence[Path],
    members: np.ndarray,
    method: str = "eagle3",
) -> Path:
    """`members` are the conversations to train on."""
    METHODS[method]().export(draft, folder / "draft", torch.float32, ServedTarget("target"))
    tensors = {
        "embedding": frozen.embedding.cpu().clone(),
        "head": frozen.head.weight.cpu().clone(),
        "vocabulary": draft.vocabulary.cpu(),
        "members": torch.from_numpy(members),
        "lengths": torch.tensor([len(example.tokens) for example in examples]),
        "tokens": torch.from_numpy(np.concatenate([example.tokens for example in examples])).long(),
        "mask": torch.from_numpy(np.concatenate([example.mask for example in examples])),
    }
    save_file(tensors, folder / "case.safetensors")
    (folder / "spec.json").write_text(json.dumps(asdict(draft.spec)))
    (folder / "shards.json").write_text(json.dumps([str(path.absolute()) for path in shards]))
    return folder


def corpus_case(folder: Path, workload: Workload) -> Path:
    require(workload.session.config.draft.method == "eagle3", "This benchmark is EAGLE-3's. Remove draft.method.")
    shards, members = sorted(workload.cache.folder.glob("shard-*")), workload.members
    if workload.cache.prefixes.shared.any():  # A contestant reads whole conversations, in the corpus's order.
        folder.mkdir(parents=True, exist_ok=True)
        shards = [folder / f"row-{index}.safetensors" for index in range(len(workload.corpus))]
        for index, path in enumerate(shards):
            save_file(workload.cache.fetch([index]).as_stored(), path)
    return write_case(
        folder, workload.new_draft(), workload.session.embedding_and_head, list(workload.corpus), shards, members
    )


def made_up_case(
    folder: Path, draft: Drafter, frozen: EmbeddingAndHead, lengths: Sequence[int], method: str = "eagle3"
) -> Path:
    """Makes conversations of these lengths from the target's choices. Their last three quarters are supervised."""
    spec, total, dtype = draft.spec, sum(lengths), frozen.embedding.dtype
    taps, final = (torch.randn(total, count * spec.hidden_size).to(dtype) for count in (len(spec.taps), 1))
    top = frozen.head.top_tokens(final.to(frozen.embedding.device)).cpu()
    examples = [Example(ids.roll(1).numpy(), np.arange(len(ids)) >= len(ids) // 4) for ids in top.split(list(lengths))]
    folder.mkdir()
    save_file({"taps": taps, "final": final, "top": top}, folder / "shard.safetensors")
    return write_case(folder, draft, frozen, examples, [folder / "shard.safetensors"], np.arange(len(lengths)), method)
