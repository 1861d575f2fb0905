"""Puts job scripts in the queue."""

from dataclasses import dataclass
from pathlib import Path

from megatron_ext.files import write_text
from megatron_ext.slurm.environment import slurm_command
from megatron_ext.slurm.script import log_path


@dataclass(frozen=True)
class Job:
    recipe: str
    folder: Path
    script: str


def submit(job: Job, after: str | None) -> str:
    """Returns the job's id. It starts once the job `after` has succeeded, and is cancelled if that fails."""
    path = job.folder / "slurm" / f"{job.recipe}.sbatch"
    write_text(path, job.script)
    waits = [f"--dependency=afterok:{after}", "--kill-on-invalid-dep=yes"] if after else []
    number = slurm_command("sbatch", "--parsable", *waits, str(path)).split()[-1].partition(";")[0]
    print(f"Submitted job {number} ({job.recipe}). Log: {log_path(job.folder, job.recipe, number)}", flush=True)
    return number
