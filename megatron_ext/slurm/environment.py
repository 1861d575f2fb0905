"""Reads a process's rank, the rendezvous address and the job's deadline from torchrun's or Slurm's environment."""

import logging
import os
import re
import shutil
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_ext.errors import UserError, require
from megatron_ext.slurm.config import seconds_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    """A process's rank, and the ranks' rendezvous address."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    address: str = "127.0.0.1"
    port: int = 0
    hosted: bool = False
    """True if the launcher already runs the rendezvous store."""


def find_placement(env: Mapping[str, str] = os.environ) -> Placement:
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, size, local_rank = int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0))
        if size == 1:
            return Placement(local_rank=local_rank)
        require(
            "MASTER_ADDR" in env and "MASTER_PORT" in env,
            "RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. Set those too, or use torchrun.",
        )
        hosted = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return Placement(rank, size, local_rank, env["MASTER_ADDR"], int(env["MASTER_PORT"]), hosted)
    # SLURM_NTASKS is also set in a batch script and under salloc, so the step's task count is used. Only srun's tasks
    # have a step of their own, and under `srun --pty` only the first task has a shell.
    size = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1:
        return Placement()
    rank = int(env["SLURM_PROCID"])
    if "SLURM_PTY_PORT" in env:
        if rank == 1:
            logger.warning(
                "Each task runs alone, as if it were an interactive shell. Unset SLURM_PTY_PORT before srun."
            )
        return Placement()
    share_a_node = size > int(env.get("SLURM_STEP_NUM_NODES", size))
    if rank == 0 and share_a_node and re.fullmatch(r"[^,]+", env.get("CUDA_VISIBLE_DEVICES", "")):
        logger.warning(
            "srun shows each task only its own GPU, with which NCCL can fail or be slow. "
            "Ask for --gpus-per-node in place of --gpus-per-task or --gpu-bind."
        )
    # The port is below the ephemeral range, and differs between jobs and steps that share a node.
    port = env.get("MASTER_PORT") or 20_000 + (int(env["SLURM_JOB_ID"]) * 17 + int(env["SLURM_STEP_ID"])) % 10_000
    address = env.get("MASTER_ADDR") or _first_node_address(env["SLURM_STEP_NODELIST"])
    return Placement(rank, size, int(env["SLURM_LOCALID"]), address, int(port))


def _first_node_address(nodes: str) -> str:
    """Returns the first node's address. It asks Slurm, because a node's name may not resolve."""
    require(shutil.which("scontrol"), "scontrol is not on the PATH. Set MASTER_ADDR to the first node's address.")
    first = slurm_command("scontrol", "show", "hostnames", nodes).split()[0]
    return re.findall(r"NodeAddr=(\S+)", slurm_command("scontrol", "show", "node", first))[0]


def job_deadline(env: Mapping[str, str] = os.environ) -> float | None:
    """Returns the `time.time()` at which Slurm will end this job, or None if there is no known limit."""
    if "SLURM_JOB_END_TIME" in env:  # Slurm 23.02 and later set this.
        return float(env["SLURM_JOB_END_TIME"]) or None
    if "SLURM_JOB_ID" not in env or not shutil.which("squeue"):
        return None
    try:
        left = slurm_command("squeue", "--noheader", "--format=%L", f"--jobs={env['SLURM_JOB_ID']}").strip()
    except UserError as error:  # A busy controller is no reason to lose the allocation.
        logger.warning("The time limit is unknown, so only a signal will stop this run in time: %s", error)
        return None
    seconds = seconds_of(left)  # This is None for UNLIMITED.
    return None if seconds is None else time.time() + seconds


def slurm_command(*command: str, env: Mapping[str, str] | None = None) -> str:
    require(shutil.which(command[0]), f"{command[0]} is not on the PATH. Run this where Slurm is, or add dry_run=true.")
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"{command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout
