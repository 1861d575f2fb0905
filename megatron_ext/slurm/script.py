"""Writes the sbatch script for one recipe."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from megatron_ext.errors import require
from megatron_ext.slurm.config import SlurmConfig, exit_margin, require_directive, seconds_of

REQUEUE_FILE = "MEGATRON_EAGLE_REQUEUE_FILE"
"""The environment variable with the path of a file that a recipe creates to ask for a requeue."""

_FIND_FIRST_NODE = """\
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')"""

_RUN_AND_REQUEUE = """\
# A signal that was sent to this script alone is passed on to the ranks.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
{srun} &
step=$!
while wait "$step" && status=0 || status=$?; kill -0 "$step" 2>/dev/null; do :; done

# An error or a cancellation ends the job. Only ranks that saved and asked to go on are requeued.
if [ "$status" -ne 0 ] || [ ! -e "${marker}" ]; then exit "$status"; fi
rm "${marker}"
if [ "${{SLURM_RESTART_COUNT:-0}}" -ge {max_requeues} ]; then
  echo "Not requeued: slurm.max_requeues={max_requeues} is used up. Submit it again to go on." >&2
  exit 1
fi
scontrol requeue "$SLURM_JOB_ID"
"""


def log_path(folder: Path, recipe: str, job: str) -> Path:
    return folder / "slurm" / f"{recipe}-{job}.log"


def job_script(config: SlurmConfig, recipe: str, command: Sequence[str], folder: Path, margin_s: float) -> str:
    """Returns the sbatch script. `command` runs once for each device, and `folder` is the run's absolute path."""
    require_directive("output_dir", str(folder))
    places = [str(Path.cwd()), config.master_addr or "", config.container_image or "", *config.container_mounts]
    for word in (*command, *places):
        require(word.isprintable(), f"{word!r} has a line break or a control character, which a job script can't show.")
    address = f"MASTER_ADDR={shlex.quote(config.master_addr)}" if config.master_addr else _FIND_FIRST_NODE
    lines = [
        "#!/bin/bash",
        *_directives(config, recipe, folder, margin_s),
        "",
        "set -e",
        "unset SLURM_PTY_PORT RANK WORLD_SIZE LOCAL_RANK  # From the shell that submitted this, if that was a task.",
        f"cd {shlex.quote(str(Path.cwd()))}",
        *config.setup,
        # Where Slurm binds no task to cores of its own, each rank would start a thread for every core of the node.
        f'export OMP_NUM_THREADS="${{OMP_NUM_THREADS:-$((SLURM_CPUS_ON_NODE / {config.tasks_per_node}))}}"',
        address,
        "export MASTER_ADDR PYTHONUNBUFFERED=1",
        f'export {REQUEUE_FILE}={shlex.quote(str(folder / "slurm" / "requeue-"))}"$SLURM_JOB_ID"',
        f'rm -f "${REQUEUE_FILE}"',
        "",
        _RUN_AND_REQUEUE.format(srun=_srun(config, command), marker=REQUEUE_FILE, max_requeues=config.max_requeues),
    ]
    return "\n".join(lines)


def _directives(config: SlurmConfig, recipe: str, folder: Path, margin_s: float) -> list[str]:
    options = {
        "job-name": config.job_name or recipe,
        "nodes": config.nodes,
        "ntasks-per-node": config.tasks_per_node,
        "gpus-per-node": config.gpus_per_node or None,
        "cpus-per-task": config.cpus_per_task,
        "partition": config.partition,
        "account": config.account,
        "time": config.time,
        "output": log_path(Path(str(folder).replace("%", "%%")), recipe, "%j"),
        "open-mode": "append",
        "requeue": True,
        "signal": f"USR1@{exit_margin(margin_s, seconds_of(config.time) or 0):.0f}",
        **config.named_options,
    }
    return [
        f"#SBATCH --{name}" if value is True else f'#SBATCH --{name}="{value}"'
        for name, value in options.items()
        if value is not None and value is not False
    ]


def _srun(config: SlurmConfig, command: Sequence[str]) -> str:
    options = {
        "cpus-per-task": config.cpus_per_task,  # Slurm 22.05 doesn't pass this on from sbatch.
        "container-image": config.container_image,
        "container-mounts": ",".join(config.container_mounts),
        "container-workdir": config.container_image and Path.cwd(),
    }
    # Without --export=ALL, srun takes the job's own --export, and the ranks lose what this script exported.
    flags = ["srun", "--export=ALL", "--kill-on-bad-exit=1", "--label"]
    flags += [f"--{name}={value}" for name, value in options.items() if value]
    return " \\\n  ".join([shlex.join(flags), shlex.join(command[:3]), *map(shlex.quote, command[3:])])
