"""Adds steps up into one row of metrics."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.monitoring.straggler import Report
from megatron_ext.training.trainer import Step


class Meter:
    """An interval's sums and counts, on the device. Reading them resets them."""

    def __init__(self) -> None:
        self._reset()

    def add(self, step: Step) -> None:
        self._tokens += step.tokens
        self._all_tokens += step.all_tokens
        self._applied += step.update.applied
        self._last = step
        for sums in step.sums:
            for name, value in {"loss": sums.loss.double(), **sums.ratios}.items():
                counted = value if step.update.applied else torch.zeros_like(value)
                self._sums[name] = self._sums.get(name, 0) + counted

    def drain(self, report: Report) -> dict[str, Any]:
        """Returns the interval's metrics row, and resets the meter.

        All ranks must call this. The loss is the mean over the interval's steps, and the norms are from its last step.
        """
        flat = torch.cat([value.flatten().double() for value in self._sums.values()])
        dist.all_reduce(flat)
        totals = flat.cpu().split([value.numel() for value in self._sums.values()])
        ratios = dict(zip(self._sums, totals, strict=True))
        loss = ratios.pop("loss")
        global_batch, update = self._last.global_batch, self._last.update
        seconds = max(rank.wall for rank in report.ranks)
        row = {
            "step": global_batch.step,
            "epoch": global_batch.epoch + 1,
            "loss": float(loss / self._applied),
            "lr": update.lr,
            "grad_norm": update.grad_norm,
            "tokens": self._tokens,
            "tokens_per_s": self._tokens / seconds,
            "all_tokens": self._all_tokens,
            "all_tokens_per_s": self._all_tokens / seconds,
            "tflops": report.tflops,
            **{name: torch.div(*pair.chunk(2)).tolist() for name, pair in ratios.items()},
            "ranks": [{"host": rank.host, "tflops": rank.tflops, **rank.seconds} for rank in report.ranks],
            "stragglers": [{"rank": one.rank, "host": one.host, "cause": one.cause} for one in report.stragglers],
        }
        if update.loss_scale is not None:
            row["loss_scale"] = update.loss_scale
        self._reset()
        return row

    def _reset(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._tokens = self._all_tokens = self._applied = 0
