import pytest

from megatron_ext.slurm.config import SlurmConfig
from megatron_ext.slurm.cores import share_of_a_node

NODES = """\
NodeName=a CPUEfctv=220 CPUTot=224 Gres=gpu:h100:8(S:0-1),nic:4 ThreadsPerCore=2 Partitions=big,all,capped,site
NodeName=b CPUTot=48 Gres=gpu:a100:2(S:0),gpu:1g.10gb:2 ThreadsPerCore=1 Partitions=all
NodeName=c CPUTot=64 Gres=(null) ThreadsPerCore=1 Partitions=cpu
"""
PARTITIONS = """\
PartitionName=big Default=YES MaxCPUsPerNode=UNLIMITED JobDefaults=(null)
PartitionName=all Default=NO
PartitionName=cpu Default=NO
PartitionName=capped Default=NO MaxCPUsPerNode=64
PartitionName=site Default=NO JobDefaults=DefCpuPerGPU=4
"""


@pytest.mark.parametrize(
    ("settings", "cores"),
    [
        ({}, 26),
        ({"gpus_per_node": 1}, 26),
        ({"partition": "all"}, 26),
        ({"partition": "cpu,all", "gpus_per_node": 4}, 12),
        ({"partition": "cpu", "gpus_per_node": 0}, 64),
        ({"partition": "capped"}, 8),
        ({"options": {"hint": "nomultithread"}}, 13),
        ({"options": {"cpus_per_gpu": 2}}, None),
        ({"partition": "site"}, None),
        ({"partition": "cpu"}, None),
    ],
    ids=str,
)
def test_a_tasks_share_of_a_node(settings, cores):
    assert share_of_a_node(SlurmConfig(**settings), {}, NODES, PARTITIONS, "") == cores


def test_sbatchs_variable_overrules_the_partition():
    assert share_of_a_node(SlurmConfig(partition="big"), {"SBATCH_PARTITION": "capped"}, NODES, PARTITIONS, "") == 8
