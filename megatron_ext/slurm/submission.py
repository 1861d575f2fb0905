"""Puts job scripts in the queue."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron_ext.slurm.config import SlurmConfig
from megatron_ext.slurm.cores import cores_per_task
from megatron_ext.slurm.environment import slurm_command
from megatron_ext.slurm.script import job_script, log_path

# Matches the variables that Slurm, its MPI plugins and torchrun set for a task: its rank, CPUs, GPUs and terminal.
_TASK_VARIABLES = re.compile(
    r"(SLURMD?|SRUN|PMIX?|TORCHELASTIC)_.*|MASTER_(ADDR|PORT)|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
_FINDS_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_ASKS_FOR_GPUS = re.compile(r"SBATCH_.*(GPU|GRES).*")
_CORES_TO_PREPARE = 16  # This is the most workers that prepare_data starts by default.


@dataclass
class Job:
    """One job script to queue. Constructing it refuses any value that can't be written in a script."""

    recipe: str
    folder: Path
    slurm: SlurmConfig
    command: Sequence[str]
    margin_s: float
    uses_gpus: bool
    script: str = field(init=False)

    def __post_init__(self) -> None:
        self.script = job_script(self.slurm, self.recipe, self.command, self.folder, self.margin_s)


def submit(job: Job, after: str | None, save: Callable[[Job], Path]) -> str:
    """Submits the job, and returns its id.

    It starts once the job `after` has succeeded, and is cancelled if that fails.
    """
    env = _environment(job, os.environ)
    if job.slurm.cpus_per_task is None and (cores := cores_per_task(job.slurm, env)):
        cores = cores if job.uses_gpus else min(cores, _CORES_TO_PREPARE)
        job = replace(job, slurm=replace(job.slurm, cpus_per_task=cores))
    waits = [f"--dependency=afterok:{after}", "--kill-on-invalid-dep=yes"] if after else []
    said = slurm_command("sbatch", "--parsable", *waits, str(save(job)), env=env)
    number = said.split()[-1].partition(";")[0]
    print(f"Submitted job {number} ({job.recipe}). Log: {log_path(job.folder, job.recipe, number)}", flush=True)
    return number


def _environment(job: Job, env: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment for sbatch. The job inherits it, and `SBATCH_` variables override the script."""
    unwanted = set() if job.uses_gpus else set(filter(_ASKS_FOR_GPUS.fullmatch, env))
    if "SLURM_JOB_ID" in env:
        unwanted |= set(filter(_TASK_VARIABLES.fullmatch, env)).difference(_FINDS_THE_CLUSTER)
    return {name: value for name, value in env.items() if name not in unwanted}
