"""Puts job scripts in the queue."""

from collections.abc import Sequence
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


def submit_chain(jobs: Sequence[Job], after: str | None) -> None:
    """Each job starts once the one before it has succeeded, and is cancelled if that fails."""
    for job in jobs:
        path = job.folder / "slurm" / f"{job.recipe}.sbatch"
        write_text(path, job.script)
        waits = [f"--dependency=afterok:{after}", "--kill-on-invalid-dep=yes"] if after else []
        after = slurm_command("sbatch", "--parsable", *waits, str(path)).split()[-1].partition(";")[0]
        print(f"Submitted job {after} ({job.recipe}). Log: {log_path(job.folder, job.recipe, after)}", flush=True)
