"""Settings for a Slurm job. Every value that reaches an #SBATCH line is checked here."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_ext.errors import require, require_at_least, require_positive

# The sbatch options that the script sets itself, or that would break its requeueing or its one task per device.
_OURS = {"nodes", "ntasks", "ntasks-per-node", "gpus-per-node", "cpus-per-task", "partition", "account", "time"}
_OURS |= {"job-name", "output", "open-mode", "signal", "requeue", "no-requeue", "wrap", "array", "gpus-per-task"}
# The sbatch options that ask for GPUs, depend on them, or are sized for the GPU job's nodes.
_FOR_GPUS = re.compile(r".*(gpu|gres|tres).*|exclusive|nodelist")


@dataclass
class SlurmConfig:
    """The `slurm` keys."""

    nodes: int = 1
    gpus_per_node: int = 8
    cpus_per_task: int | None = None
    partition: str | None = None
    cpu_partition: str | None = None
    account: str | None = None
    time: str = "04:00:00"
    job_name: str | None = None
    after: str | None = None
    container_image: str | None = None
    container_mounts: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    python: str | None = None
    master_addr: str | None = None
    max_requeues: int = 20
    schedule: str | None = None

    def __post_init__(self) -> None:
        require_positive("slurm", self, "nodes", "cpus_per_task")
        require_at_least(0, "slurm", self, "gpus_per_node", "max_requeues")
        require(seconds_of(self.time), f"slurm.time={self.time!r} must be like 4:00:00.")
        require(re.fullmatch(r"\d+(:\d+)*", self.after or "0"), f"slurm.after={self.after!r} must be a job id.")
        require(
            re.fullmatch(r"@[a-z]+|[\w*/,-]+( [\w*/,-]+){4}", self.schedule or "@weekly", re.ASCII),
            f"slurm.schedule={self.schedule!r} must be a time in cron's form, such as '0 3 * * 1' or @weekly.",
        )
        for key in ("partition", "cpu_partition", "account", "job_name"):
            require_directive(f"slurm.{key}", getattr(self, key) or "")
        for name, value in self.options.items():
            require(re.fullmatch(r"[a-z][a-z_-]+", name), f"slurm.options: {name!r} is not a long option of sbatch.")
            require(name.replace("_", "-") not in _OURS, f"slurm.options.{name} is set by the script. Remove it.")
            require(isinstance(value, str | int | float), f"slurm.options.{name} must be a text, a number or true.")
            require_directive(f"slurm.options.{name}", str(value))
        for mount in self.container_mounts:
            require("," not in mount, f"slurm.container_mounts: {mount!r} has a comma. Give one mount per item.")
        require(self.container_image or not self.container_mounts, "slurm.container_mounts needs a container_image.")

    @property
    def tasks_per_node(self) -> int:
        return max(self.gpus_per_node, 1)

    @property
    def named_options(self) -> dict[str, Any]:
        """The `options`, under the names that Slurm uses for them."""
        return {name.replace("_", "-"): value for name, value in self.options.items()}

    def for_one_engine(self, gpus: int) -> "SlurmConfig":
        """Returns the settings for a job that runs a single engine on one node."""
        options = {name: value for name, value in self.options.items() if name != "nodelist"}
        return replace(
            self, nodes=1, gpus_per_node=gpus if self.gpus_per_node else 0, options=options, master_addr=None
        )

    def without_gpus(self, cpus: int | None) -> "SlurmConfig":
        """Returns the settings for a one-task job that needs only CPUs: `cpus` of them, or else `cpus_per_task`."""
        options = {name: value for name, value in self.options.items() if not _FOR_GPUS.fullmatch(name)}
        if self.cpu_partition:  # The GPU nodes' features and reservations don't apply there.
            options = {name: value for name, value in options.items() if name not in ("constraint", "reservation")}
        partition, cpus = self.cpu_partition or self.partition, cpus or self.cpus_per_task
        return replace(
            self, nodes=1, gpus_per_node=0, cpus_per_task=cpus, partition=partition, options=options, master_addr=None
        )


def seconds_of(duration: str) -> int | None:
    """Parses a Slurm duration (M, M:S, H:M:S, D-H, D-H:M or D-H:M:S) as seconds. Returns None for anything else."""
    match = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", duration, re.ASCII)
    if match is None:
        return None
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86_400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def exit_margin(wanted_s: float, time_left_s: float) -> float:
    """Returns how long before the time limit a run stops. It is capped, so that a short job still gets work done."""
    return min(wanted_s, time_left_s / 4)


def require_directive(key: str, value: str) -> None:
    """Refuses a value that would need escaping in an #SBATCH line, since no escape works in all sbatch versions."""
    require(
        value.isprintable() and not set('"\\') & set(value),
        f"{key}={value!r} can't be written in an #SBATCH line. Remove its line breaks, double quotes and backslashes.",
    )
