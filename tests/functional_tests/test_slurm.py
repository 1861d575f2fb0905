"""Jobs on a real Slurm."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.cluster import private_cluster
from tests.support.ranks import ROOT, on_ranks
from tests.support.runs import ENVIRONMENT, column, command, draft_difference, recipe, rows, train_on_rank, wait_until
from tests.support.states_server import stand_in_python
from tests.support.targets import write_lines
from tests.support.weeks import Site, predictable_target

pytestmark = pytest.mark.slurm
PROBE = ROOT / "tests" / "support" / "probe.py"
ENDLESS = "train.epochs=9999"


@pytest.fixture(scope="module")
def cluster():
    with private_cluster() as cluster:
        cluster.env = ENVIRONMENT | cluster.env
        yield cluster


@pytest.fixture
def probe(tmp_path):
    """An interpreter for `slurm.python` that runs `tests/support/probe.py` in place of a recipe, and starts at once."""
    (path := tmp_path / "probe").write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(PROBE)])} "$@"\n')
    path.chmod(0o755)
    return path


def probed(text):
    return [json.loads(found) for found in re.findall(r"probed (\{.*\})", text)]


def submit(cluster, *overrides, env=None, **options):
    """Gives each job's id and log."""
    output = recipe("submit", "slurm=cpu", "slurm.partition=test", *overrides, env=cluster.env | (env or {}), **options)
    return [(job, Path(log)) for job, log in re.findall(r"Submitted job (\d+) .*?Log: (.*)", output)]


def test_a_preempted_two_node_fsdp_run_ends_as_an_unbroken_one(cluster, plain_settings, tmp_path):
    folder = tmp_path / "it's a $(touch made) `touch made` [run] 100%j #1"
    settings = [*plain_settings, "parallel=fsdp", "target.shard=true", "train.global_batch_size=2", "train.epochs=8"]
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


def test_a_chain_from_prompts_to_a_draft(cluster, plain_run, tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": word} for word in "abcdef"])
    chain = [
        "recipe=[generate,prepare_data,cache_features,train]",
        f"generate.prompts={prompts}",
        "generate.max_new_tokens=8",
    ]
    jobs = submit(cluster, *plain_run, "data.train=null", *chain)
    assert [cluster.outcome(job) for job, _ in jobs] == [("COMPLETED", 0)] * 4
    assert "6 conversations" in jobs[1][1].read_text()
    assert "Loading the layers" not in jobs[3][1].read_text()
    assert (tmp_path / "run" / "draft" / "model.safetensors").exists()


def test_a_sweeps_runs_train_on_one_generated_corpus(cluster, plain_run, tmp_path):
    sweep = ["data.train=null", "generate.num_prompts=6", "generate.max_new_tokens=8", "generate.max_prompt_tokens=8"]
    jobs = submit(cluster, "-m", *plain_run, *sweep, "optimizer.lr=0.01,0.02")
    assert [cluster.outcome(job) for job, _ in jobs] == [("COMPLETED", 0)] * 3, [log.read_text() for _, log in jobs]
    assert len(list(tmp_path.rglob("conversations.jsonl"))) == len(list(tmp_path.rglob("corpus-*"))) == 1
    assert len(list(tmp_path.glob("run/*/draft/model.safetensors"))) == 2


def test_the_time_limit_requeues_a_bounded_number_of_times(cluster, plain_run, tmp_path):
    limits = ["slurm.time=1", "slurm.max_requeues=1", "log.every=20"]
    ((job, log),) = submit(cluster, *plain_run, ENDLESS, *limits)
    assert cluster.outcome(job) == ("FAILED", 1), log.read_text()
    assert log.read_text().count("Stopped for ") == 2
    assert "slurm.max_requeues=1 is used up" in log.read_text()


def test_a_sweep_whose_jobs_are_cancelled_or_fail_is_not_requeued(cluster, plain_run, tmp_path):
    (cancelled, _), (failed, log) = submit(cluster, "-m", *plain_run, ENDLESS, "data.max_length=4096,2")
    wait_until(lambda: rows(tmp_path / "run" / "data.max_length=4096"))
    cluster.run("scancel", cancelled)
    assert cluster.outcome(cancelled) == ("CANCELLED", 0)
    assert list(tmp_path.glob("run/data.max_length=4096/checkpoints/step-*"))
    assert cluster.outcome(failed) == ("FAILED", 0)
    assert "error: No supervised tokens" in log.read_text()


def test_a_rank_that_dies_ends_the_job(cluster, plain_run, tmp_path):
    ((job, log),) = submit(cluster, *plain_run, ENDLESS, "slurm.nodes=2")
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


def test_a_job_that_exports_nothing_is_requeued_after_a_warning_and_after_a_preemption(cluster, plain_run, probe):
    env = {"SBATCH_EXPORT": "NONE"}
    ((job, log),) = submit(cluster, *plain_run, f"slurm.python={probe}", "slurm.job_name=stops-twice", env=env)
    wait_until(lambda: log.exists() and probed(log.read_text()), pause=0.1)
    cluster.run("scancel", "--signal=USR1", job)
    wait_until(lambda: len(probed(log.read_text())) == 2 or cluster.field(job, "JobState") == "COMPLETED", pause=0.2)
    cluster.run("srun", "--partition=urgent", "--nodes=2", "--cpus-per-task=2", "true")
    assert cluster.outcome(job) == ("COMPLETED", 2), log.read_text()
    # Slurm's default is to preempt with no warning.
    assert re.findall(r"Stopped for (.*?)\. ", log.read_text()) == ["a warning signal (USR1)", "SIGTERM"]


def test_a_job_inherits_nothing_of_the_interactive_step_that_submits_it(cluster, plain_run, probe):
    submitting = command("submit", *plain_run, "slurm.nodes=2", "slurm.gpus_per_node=2", f"slurm.python={probe}")
    shell = f"export RANK=0 WORLD_SIZE=1 MINE=kept; {probe}; {shlex.join(submitting)}"
    step = shlex.join(["salloc", "--mem=1", "--gpus=1", "srun", "--pty", "--cpu-bind=none", "sh", "-c", shell])
    output = cluster.run("script", "--quiet", "--return", "--command", step, "/dev/null")  # It gives srun a terminal.
    assert len(probed(output)[0]["variables"]) == 6
    job, log = re.search(r"Submitted job (\d+) .*?Log: (\S+)", output).groups()
    assert cluster.outcome(job) == ("COMPLETED", 0), Path(log).read_text()
    ranks = probed(Path(log).read_text())
    assert sorted((found["rank"], found["size"], found["gpus"]) for found in ranks) == [(n, 4, "0,1") for n in range(4)]
    assert all(found["variables"] == ["MINE"] for found in ranks)
    assert "warning" not in Path(log).read_text()


def test_a_sweeps_jobs_wait_for_one_that_generates_and_preparing_holds_no_gpu(cluster, plain_run, probe):
    chain = ["recipe=[prepare_data,train]", "data.train=null", "optimizer.lr=0.1,0.2", "slurm.gpus_per_node=1"]
    jobs = submit(cluster, "-m", *plain_run, *chain, f"slurm.python={probe}", env={"SBATCH_GRES": "gpu:1"})
    assert [cluster.outcome(job) for job, _ in jobs] == [("COMPLETED", 0)] * 5
    found = [probed(log.read_text())[0] for _, log in jobs]
    assert [(log.name.split("-")[0], bool(job["gpus"])) for (_, log), job in zip(jobs, found, strict=True)] == [
        ("generate", True),
        *[("prepare_data", False), ("train", True)] * 2,
    ]
    assert all(job["time"] > found[0]["time"] for job in found[1:])


@pytest.mark.parametrize(("flags", "warnings"), [("--gpus-per-task=1", 1), ("--gpus-per-node=2", 0)])
def test_a_users_own_srun_is_warned_if_ranks_see_only_their_own_gpu(cluster, probe, flags, warnings):
    output = cluster.run("sh", "-c", f"srun --nodes=1 --ntasks=2 {flags} {probe} 2>&1")
    assert output.count("NCCL can fail") == warnings
    assert sorted(found["gpus"] for found in probed(output)) == (["0", "1"] if warnings else ["0,1"] * 2)


@pytest.fixture(scope="module")
def binding_cluster():
    """It binds each task to its own cores, as most sites do. A node has two."""
    with private_cluster(TaskPlugin="task/affinity") as cluster:
        cluster.env = ENVIRONMENT | cluster.env
        yield cluster


@pytest.mark.parametrize(("gpus", "shares"), [(0, [2]), (1, [1]), (2, [1, 1])])
def test_each_rank_has_its_share_of_the_nodes_cores(binding_cluster, plain_run, probe, gpus, shares):
    settings = [f"slurm.python={probe}", f"slurm.gpus_per_node={gpus}", "slurm.setup=['unset OMP_NUM_THREADS']"]
    ((job, log),) = submit(binding_cluster, *plain_run, *settings)
    assert binding_cluster.outcome(job) == ("COMPLETED", 0), log.read_text()
    ranks = probed(log.read_text())
    assert [len(rank["cores"]) for rank in ranks] == [int(rank["threads"]) for rank in ranks] == shares
    assert len({core for rank in ranks for core in rank["cores"]}) == sum(shares)
    assert next(log.parent.glob("*.sbatch")).stat().st_mode & 0o777 == 0o600


def test_an_engine_has_the_cores_of_all_its_ranks(binding_cluster, plain_run, tmp_path):
    layout = ["slurm.gpus_per_node=2", "engine.tensor_parallel=2"]
    python = stand_in_python(tmp_path, "env -u OMP_NUM_THREADS nproc")
    ((job, log),) = submit(binding_cluster, *plain_run, "recipe=cache_features", f"engine.python={python}", *layout)
    binding_cluster.outcome(job)
    assert "startup: 2 See" in log.read_text()


def test_the_script_of_a_printed_entry_submits_a_refresh_whose_status_is_the_jobs(cluster, tmp_path):
    site = Site(tmp_path / "it's a site", predictable_target(tmp_path / "target"))
    site.log(1, count=3)
    settings = ["recipe=refresh", "slurm=cpu", "slurm.nodes=2", *site.settings, "slurm.schedule=0 3 * * 1"]
    line = recipe("submit", *settings, "dry_run=true", env=cluster.env).splitlines()[-2]
    assert line.startswith("0 3 * * 1 ")
    subprocess.run(["/bin/sh", "-c", line.removeprefix("0 3 * * 1 ")], env={}, cwd="/", check=True)
    said = (site.home / "slurm" / "scheduled.log").read_text()
    job, log = re.search(r"Submitted job (\d+) .*?Log: (.*)", said).groups()
    assert (cluster.outcome(job), cluster.field(job, "ExitCode")) == (("FAILED", 0), "3:0"), Path(log).read_text()
    assert "too few" in Path(log).read_text()


@pytest.mark.skipif(not shutil.which("scrontab"), reason="Debian 12's Slurm comes without scrontab")
def test_a_scheduled_refresh_runs_and_its_entry_is_replaced_and_never_doubled(tmp_path):
    site = Site(tmp_path / "it's a site", predictable_target(tmp_path / "target"))
    site.log(1)
    with private_cluster(ScronParameters="enable") as cluster:
        cluster.env = ENVIRONMENT | cluster.env
        (tmp_path / "mine").write_text("@yearly /bin/true\n")
        cluster.run("scrontab", str(tmp_path / "mine"))
        for schedule in ("@weekly", "* * * * *"):
            submit(cluster, "recipe=refresh", *site.settings, f"slurm.schedule={schedule}")
        table = cluster.run("scrontab", "-l")
        assert ("@yearly" in table, "@weekly" in table, table.count("scheduled.sh")) == (True, False, 1)
        said = site.home / "slurm" / "scheduled.log"
        job = wait_until(lambda: said.exists() and re.search(r"Submitted job (\d+)", said.read_text()), 150, 0.5)[1]
        cluster.run("scrontab", "-r")
        assert cluster.outcome(job) == ("COMPLETED", 0)
    assert site.weights
