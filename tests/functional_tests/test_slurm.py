"""Jobs on a real Slurm."""

import re
import shlex
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.cluster import private_cluster
from tests.support.ranks import on_ranks
from tests.support.runs import ENVIRONMENT, column, command, draft_difference, recipe, rows, train_on_rank, wait_until
from tests.support.targets import write_lines

pytestmark = pytest.mark.slurm
ENDLESS = "train.epochs=9999"


@pytest.fixture(scope="module")
def cluster():
    with private_cluster() as cluster:
        cluster.env = ENVIRONMENT | cluster.env
        yield cluster


def submit(cluster, *overrides, **options):
    """Gives each job's id and log."""
    output = recipe("submit", "slurm=cpu", "slurm.partition=test", *overrides, env=cluster.env, **options)
    return [(job, Path(log)) for job, log in re.findall(r"Submitted job (\d+) .*?Log: (.*)", output)]


def test_a_preempted_two_node_fsdp_run_ends_as_an_unbroken_one(cluster, tiny_settings, tmp_path):
    folder = tmp_path / "it's a $(touch made) `touch made` [run] 100%j #1"
    settings = [*tiny_settings, "parallel=fsdp", "target.shard=true", "train.global_batch_size=2", "train.epochs=8"]
    ((job, log),) = submit(cluster, *settings, "slurm.nodes=2", f"output_dir={folder}", cwd=tmp_path)
    wait_until(lambda: len(rows(folder)) >= 2)
    cluster.run("scancel", "--signal=USR1", job)
    assert cluster.outcome(job) == ("COMPLETED", 1), log.read_text()
    assert "on 2 x cpu: fsdp" in log.read_text()
    assert int(re.search(r"Resumed from .*step-(\d+)", log.read_text())[1]) < 96
    assert yaml.safe_load((folder / "config.yaml").read_text())["output_dir"] == str(folder)
    assert list(tmp_path.iterdir()) == [folder]
    on_ranks(2, train_on_rank, [*settings, f"output_dir={tmp_path / 'unbroken'}"])
    assert column(folder, "step") == list(range(1, 97))
    assert draft_difference(folder, tmp_path / "unbroken") == 0


def test_a_chain_from_prompts_to_a_draft(cluster, tiny_run, tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": word} for word in "abcdef"])
    chain = [
        "recipe=[generate,cache_features,train_eagle3]",
        f"generate.prompts={prompts}",
        "generate.max_new_tokens=8",
    ]
    jobs = submit(cluster, *tiny_run, "data.train=null", *chain)
    assert [cluster.outcome(job) for job, _ in jobs] == [("COMPLETED", 0)] * 3
    assert "Loading the layers" not in jobs[2][1].read_text()
    assert (tmp_path / "run" / "draft" / "model.safetensors").exists()


def test_the_time_limit_requeues_a_bounded_number_of_times(cluster, tiny_run, tmp_path):
    limits = ["slurm.time=1", "slurm.max_requeues=1", "log.every=20"]
    ((job, log),) = submit(cluster, *tiny_run, ENDLESS, *limits)
    assert cluster.outcome(job) == ("FAILED", 1), log.read_text()
    assert log.read_text().count("Stopped for ") == 2
    assert "slurm.max_requeues=1 is used up" in log.read_text()


def test_a_sweep_whose_jobs_are_cancelled_or_fail_is_not_requeued(cluster, tiny_run, tmp_path):
    (cancelled, _), (failed, log) = submit(cluster, "-m", *tiny_run, ENDLESS, "data.max_length=4096,2")
    wait_until(lambda: rows(tmp_path / "run" / "data.max_length=4096"))
    cluster.run("scancel", cancelled)
    assert cluster.outcome(cancelled) == ("CANCELLED", 0)
    assert list(tmp_path.glob("run/data.max_length=4096/checkpoints/step-*"))
    assert cluster.outcome(failed) == ("FAILED", 0)
    assert "error: No supervised tokens" in log.read_text()


def test_a_rank_that_dies_ends_the_job(cluster, tiny_run, tmp_path):
    ((job, log),) = submit(cluster, *tiny_run, ENDLESS, "slurm.nodes=2")
    wait_until(lambda: rows(tmp_path / "run"))
    psutil.Process(int((tmp_path / "run" / ".lock").read_text().split()[1])).kill()
    assert cluster.outcome(job) == ("FAILED", 0)
    assert "task 0: Killed" in log.read_text()


def test_a_users_own_srun_and_a_lone_process_in_an_allocation(cluster, tmp_path):
    preflight = shlex.join(command("preflight", f"output_dir={tmp_path}", "parallel=fsdp"))
    script = f"{preflight} && srun {preflight}"
    job = cluster.run("sbatch", "--parsable", "-N2", f"--output={tmp_path}/log", f"--wrap={script}").strip()
    assert cluster.outcome(job) == ("COMPLETED", 0), (tmp_path / "log").read_text()
    assert re.findall(r"Checking (\d) x", (tmp_path / "log").read_text()) == ["1", "2"]
