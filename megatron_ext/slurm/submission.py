"""Puts job scripts in the queue."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.files import write_text
from megatron_ext.slurm.environment import slurm_command
from megatron_ext.slurm.script import log_path

# What Slurm, its MPI plugins and torchrun tell a task about its own allocation: its rank, CPUs, GPUs and terminal.
_OF_A_TASK = re.compile(
    r"(SLURMD?|SRUN|PMIX?|TORCHELASTIC)_.*|MASTER_(ADDR|PORT)|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
_FINDS_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_ASKS_FOR_GPUS = re.compile(r"SBATCH_.*(GPU|GRES).*")


@dataclass(frozen=True)
class Job:
    """One script to queue."""

    recipe: str
    folder: Path
    script: str
    uses_gpus: bool


def submit(job: Job, after: str | None) -> str:
    """Returns the job's id. It starts once the job `after` has succeeded, and is cancelled if that fails."""
    path = job.folder / "slurm" / f"{job.recipe}.sbatch"
    write_text(path, job.script)
    waits = [f"--dependency=afterok:{after}", "--kill-on-invalid-dep=yes"] if after else []
    said = slurm_command("sbatch", "--parsable", *waits, str(path), env=_environment(job, os.environ))
    number = said.split()[-1].partition(";")[0]
    print(f"Submitted job {number} ({job.recipe}). Log: {log_path(job.folder, job.recipe, number)}", flush=True)
    return number


def _environment(job: Job, env: Mapping[str, str]) -> dict[str, str]:
    """sbatch hands its environment to the job, and lets an `SBATCH_` variable overrule the script."""
    unwanted = set() if job.uses_gpus else set(filter(_ASKS_FOR_GPUS.fullmatch, env))
    if "SLURM_JOB_ID" in env:
        unwanted |= set(filter(_OF_A_TASK.fullmatch, env)).difference(_FINDS_THE_CLUSTER)
    return {name: value for name, value in env.items() if name not in unwanted}
