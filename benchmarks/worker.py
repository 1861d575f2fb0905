"""Serves one contestant: reads a call as a line of JSON, and answers with one."""

import json
import math
import random
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contestants import CONTESTANTS, Case
from benchmarks.gauges import LiveBytes, extra_peak_bytes, seconds


class Worker:
    def load(self, name: str, folder: str, device: str, depth: int, chunk_rows: int) -> list[str]:
        self.case = Case(Path(folder), device, torch.float32 if device == "cpu" else torch.bfloat16)
        self.contestant = CONTESTANTS[name](self.case, depth, chunk_rows)
        return self.contestant.batchings

    def time(self, indices: list[int], batching: str) -> float:
        return seconds(partial(self._step, self._batches(indices, batching)), self.case.device)

    def memory(self, indices: list[int]) -> int:
        return extra_peak_bytes(partial(self._step, self._batches(indices, "together")), self.case.device)

    def count(self, indices: list[int]) -> list[int]:
        """FLOPs and peak bytes."""
        batches = self._batches(indices, "together")
        in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as flops, LiveBytes() as live:
            self._step(batches)
        return [flops.get_total_flops(), live.peak]

    def gradient(self, indices: list[int], path: str) -> None:
        self._step(self._batches(indices, "together"))
        save_file({name: weight.grad.float().cpu() for name, weight in self.contestant.named().items()}, path)

    def train(self, budget: float, lr: float, batch_size: int, batching: str, seed: int, path: str) -> int:
        """AdamW with warm-up and a cosine over `budget` seconds. Making the batches is not on the clock."""
        weights, members = self.contestant.named(), self.case.members.tolist()
        masters = [weight.detach().float() for weight in weights.values()]  # In fp32, these are the weights.
        optimizer = torch.optim.AdamW(masters, betas=(0.9, 0.95), weight_decay=0, fused=True)

        def step(batches: list[Any]) -> None:
            self._step(batches)
            for master, weight in zip(masters, weights.values(), strict=True):
                master.grad = weight.grad.float()
            torch.nn.utils.clip_grad_norm_(masters, 1.0)
            optimizer.step()
            for master, weight in zip(masters, weights.values(), strict=True):
                weight.data.copy_(master)

        generator, order, spent, tokens = random.Random(seed), [], 0.0, 0
        while (done := spent / budget) < 1:
            order = order or generator.sample(members, len(members))
            indices, order = order[:batch_size], order[batch_size:]
            optimizer.param_groups[0]["lr"] = lr * min(0.01 + done / 0.05, 0.55 + 0.45 * math.cos(math.pi * done))
            spent += seconds(partial(step, self._batches(indices, batching)), self.case.device)
            tokens += sum(int(self.case.conversations[index].mask.sum()) for index in indices)
        save_file({name: master.cpu() for name, master in zip(weights, masters, strict=True)}, path)
        return tokens

    def _batches(self, indices: list[int], batching: str) -> list[Any]:
        chosen = [self.case.conversations[index] for index in indices]
        return [
            self.contestant.prepare(part) for part in ([chosen] if batching == "together" else [[c] for c in chosen])
        ]

    def _step(self, batches: list[Any]) -> None:
        self.contestant.module.zero_grad()
        for batch in batches:
            (self.contestant.loss(batch) / len(batches)).backward()


if __name__ == "__main__":
    worker, answers, sys.stdout = Worker(), sys.stdout, sys.stderr
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(**arguments)), file=answers, flush=True)
