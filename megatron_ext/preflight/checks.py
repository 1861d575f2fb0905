"""The preflight checks. Every rank runs each one, and each reports its error and the most that it allows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from megatron_ext.monitoring.statistics import l2_norm
from megatron_ext.parallel.updater import Updater
from megatron_ext.preflight.reference import reference_run
from megatron_ext.preflight.tiny_run import EPOCHS, Outcome, TinyRun
from megatron_ext.training.feed import feed
from megatron_ext.training.task import LossSums


@dataclass(frozen=True)
class Finding:
    """One check's result."""

    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        return f"{'pass' if self.passed else 'FAIL'}  {self.name}: error {self.error:.1e} (at most {self.limit:.0e})"


def run_checks(
    tiny: TinyRun, folder: Path, exact: bool = True, reference: Callable[[TinyRun], Outcome] = reference_run
) -> Iterator[Finding]:
    """Yields the result of each check.

    `folder` is empty and shared by all ranks. `exact` says that the kernels give the same bits every time. A caller
    that checks many layouts can give a `reference` that caches its runs.
    """
    limit, unbroken = 3e-3 if tiny.is_in_16_bits else 1e-5, tiny.run(folder / "unbroken")
    expected = reference_run(tiny, beside=unbroken) if tiny.is_in_16_bits else reference(tiny)
    yield Finding("1. trailing window", _trailing_window(tiny, unbroken, expected), limit)
    yield Finding("2. boundary micro-batch", _boundary_micro_batch(tiny), 1e-5)
    yield Finding("3. gradient source", _gradient_source(tiny, unbroken, expected), limit)
    yield Finding("4. parameter norm", _parameter_norm(tiny, unbroken), 1e-5)
    before = tiny.run(folder / "broken", stop_at=2)
    after = tiny.run(folder / "broken")
    resumed = Outcome(before.rows + after.rows, before.weights + after.weights)
    yield Finding("5. throughput window", _throughput_window(tiny, resumed), 1e-2)
    comparable = unbroken if exact else reference_run(tiny, beside=resumed)
    yield Finding("save and resume", difference(resumed, comparable), 0.0 if exact else limit)


def _error(found: Sequence[float | None], expected: Sequence[float]) -> float:
    """Returns the largest relative error. A value that is missing or not finite gives an infinite error."""
    if len(found) != len(expected) or not all(value is not None and math.isfinite(value) for value in found):
        return math.inf
    return max(abs((a or 0) - b) / (abs(b) or 1) for a, b in zip(found, expected, strict=True))


def difference(found: Outcome, expected: Outcome) -> float:
    """Returns the largest error in any step's loss, rate or gradient norm, or in the weights that both runs kept."""
    errors = [
        _error(*([row[key] for row in run.rows] for run in (found, expected))) for key in ("loss", "lr", "grad_norm")
    ]
    steps = zip(reversed(found.weights), reversed(expected.weights), strict=False)
    distances = [float((ours[name] - w).norm() / w.norm()) for ours, theirs in steps for name, w in theirs.items()]
    return max(*errors, _error(distances, [0] * len(distances)))


def _trailing_window(tiny: TinyRun, found: Outcome, expected: Outcome) -> float:
    supervised = EPOCHS * sum(int(example.mask.sum()) for example in tiny.corpus)
    return max(difference(found, expected), _error([sum(row["tokens"] for row in found.rows)], [supervised]))


class _Probe(nn.Module):
    """A model whose gradient equals its input."""

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(8, 8)), nn.Parameter(torch.ones(8))

    def forward(self, gradient: float) -> LossSums:
        total = self.weight.float().sum() + self.bias.float().sum()
        return LossSums(total * gradient, {}, 0.0)


def _boundary_micro_batch(tiny: TinyRun) -> float:
    """Checks that the last micro-batch's gradient is counted whole in its own step, and not in the next."""
    world, steps = tiny.world, [[0.0, 0.0, 1.0], [0.0, 0.0], [2.0], [0.5, 0.25, 0.0]]
    updater, norms = Updater(_Probe(), tiny.layout, world, len(steps)), []
    for gradients in steps:
        updater.zero_grad()
        for number, gradient in enumerate(gradients, 1):
            updater.accumulate(gradient, last=number == len(gradients))
        norms.append(updater.update().grad_norm)
    return _error(norms, [sum(gradients) * world.size * 72**0.5 for gradients in steps])


def _gradient_source(tiny: TinyRun, found: Outcome, expected: Outcome) -> float:
    """Checks that the logged norms match the reference's, and that the moments get the clipped gradient."""
    reported, wanted = found.rows[0]["parameters"]["module_grad_norms"], expected.rows[0]["grad_norms"]
    by_module = _error([reported[name] for name in wanted], list(wanted.values()))
    trainer, config, world = tiny.trainer(), tiny.layout.optimizer, tiny.world
    trainer.step(feed([tiny.order.global_batch(1)], trainer.task, tiny.corpus.lengths, 24, world))
    decays = {"exp_avg": config.beta1, "momentum_buffer": config.muon_momentum}
    slices = [(key.partition("/")[0], tensor) for key, _, tensor in trainer.updater.slices()]
    square = sum(float(tensor.double().norm() / (1 - decays[kind])) ** 2 for kind, tensor in slices if kind in decays)
    clipped = min(config.clip_grad or math.inf, expected.rows[0]["grad_norm"])
    return max(by_module, _error([math.sqrt(sum(world.gather(square)))], [clipped]))


def _parameter_norm(tiny: TinyRun, found: Outcome) -> float:
    """Checks the norm of the sharded draft, and of a tensor whose sum in its own dtype would stall or overflow."""
    whole = math.sqrt(sum(float(weight.double().square().sum()) for weight in found.weights[-1].values()))
    device = tiny.world.device
    large = torch.full((3_000_017,), 99.0, dtype=tiny.layout.dtype(device), device=device)
    return _error([found.rows[-1]["param_norm"], float(l2_norm([large]))], [whole, 99 * len(large) ** 0.5])


def _throughput_window(tiny: TinyRun, found: Outcome) -> float:
    """Checks that rate x time is equal for both epochs, which do the same work, across a resume and an evaluation."""
    work = [0.0] * EPOCHS
    for row in found.rows:
        for rank in row["ranks"]:
            work[row["epoch"] - 1] += rank["tflops"] * sum(v for k, v in rank.items() if k not in ("host", "tflops"))
    return _error(work[1:], work[:1]) if work[0] else math.inf
