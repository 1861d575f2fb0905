"""One optimizer step of the GPU report's runs, on meta tensors, with the settings that the rules give on an H100."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron_ext.recipes.overrides import literal, load_config

from benchmarks import tally
from megatron_ext.config import Config
from megatron_ext.data.chat.rows import Example
from megatron_ext.data.corpus.order import pack
from megatron_ext.drafting.protocols import Seeded
from megatron_ext.drafting.spec import Spec
from megatron_ext.features.live import LiveFeatures
from megatron_ext.files import write_text
from megatron_ext.gpu_report.stages import LONG_RUNS
from megatron_ext.gpu_report.workload import Workload
from megatron_ext.methods import METHODS
from megatron_ext.run.dry_run import dry_run
from megatron_ext.run.session import open_session
from megatron_ext.target.fp8 import Fp8Copy
from megatron_ext.target.loading import random_target

META = torch.device("meta")


@dataclass(frozen=True)
class CountedStep:
    """The work of one step, without the optimizer's."""

    config: Config
    tokens: int
    targets: list[tally.Tally]
    """The target's work for each micro-batch, including the upload."""
    drafts: list[tally.Tally]

    @property
    def launches(self) -> int:
        return sum(part.launches.total() for part in self.targets + self.drafts)

    @property
    def waits(self) -> int:
        return sum(part.waits for part in self.targets + self.drafts)


def resolved(workload: Workload, method: str, folder: Path, *overrides: str) -> tuple[Config, Spec]:
    """Returns what a dry run for one GPU resolves. The kernel trial needs a GPU, where it chose Triton."""
    workload.config().save_pretrained(folder / "target")
    workload.tokenizer().save_pretrained(folder / "target")
    write_text(folder / "train.jsonl", "".join(json.dumps(row) + "\n" for row in workload.rows()))
    paths = {"target.name": "target", "data.train": "train.jsonl", "output_dir": method}
    settings = [*LONG_RUNS[method], *(literal(key, str(folder / name)) for key, name in paths.items())]
    settings += ["dry_run=true", "slurm.gpus_per_node=1", "draft.kernels=triton", "draft.block.mask_token_id=0"]
    with open_session(load_config([*settings, *overrides])) as session:
        return dry_run(session)


def count_step(workload: Workload, config: Config, spec: Spec, tokens: int) -> CountedStep:
    """Counts one step, made of the first conversations that hold that many tokens."""
    target = random_target(workload.config(), META, torch.bfloat16, spec.taps, config.draft.kernels)
    source = LiveFeatures(target, Fp8Copy(target).in_use) if config.target.fp8 else LiveFeatures(target)
    method = METHODS[config.draft.method]()
    with META:
        draft = method.draft_type(spec, torch.arange(spec.vocab_size)).to(torch.bfloat16)
    objective = method.objective(draft, target.embedding_and_head, config.draft)

    rows = workload.rows()
    lengths = np.array([len(row["input_ids"]) for row in rows])
    lengths = lengths[: lengths.cumsum().searchsorted(tokens) + 1]
    rows = rows[: len(lengths)]
    step = [Seeded(Example(np.array(row["input_ids"]), np.array(row["loss_mask"], bool)), (0,)) for row in rows]
    packs = [[step[index] for index in one] for one in pack(range(len(step)), lengths, config.train.micro_batch_tokens)]
    counted = CountedStep(config, int(lengths.sum()), [], [])
    for planned in objective.plan([one.outline for one in step], packs):
        with tally.tallied(float(planned.positions.double().mean()) + 1, tally.TARGET_LAUNCH_S) as reading:
            batch, _ = source.finish(planned.to(META))
        with tally.tallied(float(planned.positions[planned.supervised].double().mean()) + 1) as training:
            train(objective, batch)
        counted.targets.append(reading)
        counted.drafts.append(training)
    return counted


def train(objective: Any, batch: Any) -> None:
    objective(batch).loss.backward()
    for parameter in objective.parameters():
        if parameter.grad is not None:  # megatron-core's hook adds it to a buffer in fp32.
            torch.empty_like(parameter, dtype=torch.float32).add_(parameter.grad)
            parameter.grad = None
