"""Asks Slurm how many of a node's CPUs go with each of its GPUs. By default, Slurm gives a task only one CPU."""

import re
from collections.abc import Mapping

from megatron_ext.slurm.config import SlurmConfig
from megatron_ext.slurm.environment import slurm_command

_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=[,(]|$)")


def cores_per_task(config: SlurmConfig, env: Mapping[str, str]) -> int | None:
    """Returns the value for --cpus-per-task, or None if the site or `slurm.options` already sets the CPUs per GPU."""
    parts = ("nodes", "partitions", "config")
    return share_of_a_node(
        config, env, *(slurm_command("scontrol", "--oneliner", "show", part, env=env) for part in parts)
    )


def share_of_a_node(config: SlurmConfig, env: Mapping[str, str], nodes: str, partitions: str, site: str) -> int | None:
    """Computes the CPUs per task from scontrol's output.

    It takes the minimum over the nodes that the job may get, so that none of them is ruled out.
    """
    options = config.named_options
    named = env.get("SBATCH_PARTITION") or config.partition
    chosen = [
        partition
        for partition in _records(partitions, "PartitionName")
        if (partition["PartitionName"] in named.split(",") if named else partition.get("Default") == "YES")
    ]
    site_decides = re.search(r"DefCpuPerGPU\s*=\s*[1-9]", site + str(chosen))
    if options.get("cpus-per-gpu") or (config.gpus_per_node and site_decides):
        return None
    one_thread = options.get("hint") in ("nomultithread", "compute_bound") or options.get("threads-per-core") == 1
    one_thread = one_thread or "CR_ONE_TASK_PER_CORE" in site
    shares = [
        _share(node, partition, config.gpus_per_node, one_thread)
        for node in _records(nodes, "NodeName")
        for partition in chosen
        if partition["PartitionName"] in node.get("Partitions", "").split(",") and _gpus(node) >= config.gpus_per_node
    ]
    return min(shares, default=None)  # If no node fits, sbatch reports the problem.


def _share(node: Mapping[str, str], partition: Mapping[str, str], gpus: int, one_thread: bool) -> int:
    """Returns one task's share of a node's CPUs, in whole cores. A job with no GPUs has one task on a node."""
    cpus, threads = int(node.get("CPUEfctv", node["CPUTot"])), int(node["ThreadsPerCore"])
    if partition.get("MaxCPUsPerNode", "").isdigit():
        cpus = min(cpus, int(partition["MaxCPUsPerNode"]))
    cores = cpus // threads // (_gpus(node) if gpus else 1)
    return max(cores if one_thread else cores * threads, 1)


def _gpus(node: Mapping[str, str]) -> int:
    return sum(map(int, _GPUS.findall(node.get("Gres", ""))))


def _records(shown: str, key: str) -> list[dict[str, str]]:
    return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in shown.splitlines() if line.startswith(f"{key}=")]
