"""Serves one contestant: reads a call as a line of JSON, and answers with one."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.dspark_contestants import DSPARK_PEERS, OurDSpark, losses_in_training
from benchmarks.gauges import LiveBytes, extra_peak_bytes
from benchmarks.mtp_contestants import MTP_PEERS, OurMtp
from benchmarks.peers import PEERS, Speculators
from benchmarks.speculators_training import train_epoch
from megatron_ext.gpu_report.cases import Case, Conversation, seconds
from megatron_ext.gpu_report.contestants import Contestant, Ours


def read_conversations(folder: Path, stored: dict[str, torch.Tensor]) -> Iterator[Conversation]:
    lengths = stored["lengths"].tolist()
    shards, start = (load_file(path) for path in json.loads((folder / "shards.json").read_text())), 0
    shard = next(shards)
    for tokens, mask in zip(stored["tokens"].split(lengths), stored["mask"].split(lengths), strict=True):
        if start == len(shard["top"]):
            shard, start = next(shards), 0
        features = (shard[name][start : start + len(tokens)] for name in ("taps", "final", "top"))
        yield Conversation(tokens, mask, *features)
        start += len(tokens)


def _contestants_for(config: dict[str, Any]) -> tuple[type[Ours], dict[str, Any]]:
    if "mtp_num_hidden_layers" in config:
        return OurMtp, MTP_PEERS
    return (OurDSpark, DSPARK_PEERS) if "dflash_config" in config else (Ours, PEERS)


def _product_flops(_: torch.Size, left: torch.Size, right: torch.Size, *__: Any, **___: Any) -> int:
    return 2 * left[0] * left[1] * right[1]


class Worker:
    """A contestant, with the conversations of the case that `arena.write_case` laid out."""

    contestant: Contestant

    def answer(self, line: str) -> str:
        method, arguments = json.loads(line)
        return json.dumps(getattr(self, method)(**arguments))

    def load(self, name: str, folder: str, device: str, depth: int, chunk_rows: int, kernels: str) -> list[str]:
        path, dtype = Path(folder), torch.float32 if device == "cpu" else torch.bfloat16
        spec, config = (json.loads((path / file).read_text()) for file in ("spec.json", "draft/config.json"))
        exported, stored = load_file(path / "draft" / "model.safetensors"), load_file(path / "case.safetensors")
        weights = {key: weight for key, weight in exported.items() if key not in ("d2t", "t2d")}
        embedding, head = (stored[key].to(device, dtype) for key in ("embedding", "head"))
        self.case = case = Case(spec, config, weights, stored["vocabulary"], embedding, head, device, dtype)
        self.conversations, self.members = list(read_conversations(path, stored)), stored["members"].tolist()
        ours, peers = _contestants_for(config)
        self.contestant = ours(case, depth, kernels, chunk_rows) if name == "ours" else peers[name](case, depth)
        return list(self.contestant.batchings)

    def loss(self, index: int) -> float:
        return self.contestant.loss(self.contestant.prepare([self.conversations[index]])).item()

    def losses_in_training(self) -> list[float]:
        return losses_in_training(self.contestant, self.conversations)

    def time(self, indices: list[int], batching: str) -> float:
        return seconds(partial(self.contestant.step, self._batches(indices, batching)), self.case.device)

    def memory(self, indices: list[int]) -> int:
        return extra_peak_bytes(partial(self.contestant.step, self._batches(indices, "together")), self.case.device)

    def count(self, indices: list[int]) -> list[int]:
        """Returns a step's FLOPs and peak bytes."""
        batches = self._batches(indices, "together")
        # torch has no formula for the first, and its own for the second can't take an `out_dtype`.
        products = dict.fromkeys([torch.ops.aten.addmm_, torch.ops.aten.addmm], _product_flops)
        with FlopCounterMode(display=False, custom_mapping=products) as flops, LiveBytes() as live:
            self.contestant.step(batches)
        return [flops.get_total_flops(), live.peak]

    def gradient(self, indices: list[int], path: str) -> None:
        self.contestant.step(self._batches(indices, "together"))
        save_file({name: grad.float().cpu().contiguous() for name, grad in self.contestant.gradient().items()}, path)

    def train(self, rate: float, batch: int, dtype: str, seed: int, path: str) -> tuple[float, int]:
        """Trains speculators' draft for an epoch, and saves its weights. Returns the seconds and the answer tokens."""
        peer, members = self.contestant, [self.conversations[index] for index in self.members]
        assert isinstance(peer, Speculators)
        weights = peer.named()
        spent = train_epoch(peer, members, rate, batch, getattr(torch, dtype), seed)
        save_file({name: weight.detach().cpu() for name, weight in weights.items()}, path)
        return spent, sum(int(one.mask.sum()) for one in members)

    def _batches(self, indices: list[int], batching: str) -> list[Any]:
        return self.contestant.batches([self.conversations[index] for index in indices], batching)


if __name__ == "__main__":
    worker, answers, sys.stdout = Worker(), sys.stdout, sys.stderr
    for line in sys.stdin:
        print(worker.answer(line), file=answers, flush=True)
