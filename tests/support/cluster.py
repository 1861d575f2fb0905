"""A private two-node Slurm on loopback."""

import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.ranks import free_port
from tests.support.runs import wait_until


class Cluster:
    def __init__(self, configuration):
        self.env = {"SLURM_CONF": str(configuration)}

    def run(self, *command, check=True):
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True, timeout=600)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.run("scontrol", "show", "job", job))[1]

    def outcome(self, job):
        """The final state, and the number of requeues."""
        wait_until(lambda: not self.run("squeue", "--noheader", f"--jobs={job}"), seconds=900, pause=0.5)
        return self.field(job, "JobState"), int(self.field(job, "Restarts"))


def _settings(folder, more):
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": "root",
        # A requeued job waits for its credentials to expire, which by default takes two minutes.
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",
        "StateSaveLocation": folder,
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "SlurmdSpoolDir": folder / "%n",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,bf_interval=1",
        "MailProg": "/bin/true",
        "KillWait": 20,
        "GresTypes": "gpu",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        **more,
    }
    node = "NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2"
    nodes = [f"NodeName=n{n} Port={free_port()} {node}" for n in (1, 2)]
    partitions = ["PartitionName=test Nodes=ALL Default=YES", "PartitionName=urgent Nodes=ALL PriorityTier=2"]
    return "\n".join([*(f"{key}={value}" for key, value in settings.items()), *nodes, *partitions, ""])


@contextmanager
def private_cluster(**more):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # munge insists.
        (folder / "slurm.conf").write_text(_settings(folder, more))
        # Slurm hands out any device file as a GPU.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        cluster, log = Cluster(folder / "slurm.conf"), stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(command, env=os.environ | cluster.env, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        cluster.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, seconds=30)
        start("slurmctld", "-D", "-c")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: cluster.run("sinfo", "-h", "-o", "%D %t", check=False) == "2 idle\n", seconds=60, pause=0.2)
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--user=root")
            wait_until(lambda: not cluster.run("squeue", "--noheader"), pause=0.2)
