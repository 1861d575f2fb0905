"""The report's runner and summary, on parts that misbehave. CI runs all the real parts, with `make gpu-report`."""

import json
import math
from dataclasses import replace

import psutil
import pytest
import torch

from benchmarks.peer_report import time_peer
from benchmarks.peers import PEERS
from benchmarks.tally import tallied
from megatron_ext.files import read_journal
from megatron_ext.gpu_report import checks, passes, runner, speed, stages
from megatron_ext.gpu_report.contestants import Ours
from megatron_ext.gpu_report.part import Journal
from megatron_ext.gpu_report.runner import Part, choose_parts, write_report
from megatron_ext.gpu_report.summary import LONG, OUT_OF_TIME, summarise
from megatron_ext.gpu_report.workload import WORKLOADS
from megatron_ext.target.decoding import Sampling, Scheduler
from megatron_ext.training.preemption import StopRequest

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU it would run at full size")

PARTS = """
import json, os, signal, subprocess, sys, time

def raises(journal):
    with journal.step("wrong") as result:
        result["error"] = float("nan")
        raise ValueError("the cause")
    with journal.step("the next"):
        pass

def is_killed(journal):
    with journal.step("greedy"):
        os.kill(os.getpid(), signal.SIGKILL)

def hangs(journal):
    with journal.step("quick") as result:
        result["child"] = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid
    with journal.step("stuck"):
        time.sleep(600)

def looks_at_the_report(journal):
    with journal.step("look") as result:
        result["seen"] = {name: part["status"] for name, part in json.load(open(os.environ["REPORT"]))["parts"].items()}
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "misbehaving.py").write_text(PARTS)
    shares = {"raises": 50, "is_killed": 50, "hangs": 1, "looks_at_the_report": 50}
    parts = [Part(name, f"misbehaving:{name}", share) for name, share in shares.items()]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"PYTHONPATH": folder, "REPORT": folder / "report.json", "HF_TOKEN": "hf_secret"}.items():
            patch.setenv(name, str(value))
        parts += [Part("peer", "no:where", 1, needs="no_such_peer"), Part("late", "no:where", 1, least_left_s=200)]
        write_report(folder / "report.json", parts, 160)
    text = (folder / "report.json").read_text()
    assert "hf_secret" not in text
    return json.loads(text, parse_constant=pytest.fail)


def test_a_failing_step_keeps_its_figures_and_its_error_and_the_next_one_runs(report):
    steps = report["parts"]["raises"]["steps"]
    assert (steps["wrong"]["error"], steps["wrong"]["traceback"][-1]) == ("NaN", "ValueError: the cause")
    assert steps["the next"]["status"] == "passed"


def test_a_crash_and_a_hang_are_named_and_the_rest_goes_on(report):
    assert report["summary"]["problems"] == [
        "raises: failed (wrong)",
        "is_killed: failed (greedy)",
        "hangs: timed out (stuck)",
    ]
    assert report["parts"]["is_killed"]["exit_status"] == -9
    assert any("in hangs" in line for line in report["parts"]["hangs"]["log"])


def test_nothing_outlives_a_hung_part(report):
    child = report["parts"]["hangs"]["steps"]["quick"]["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_the_file_is_current_after_each_part(report):
    seen = report["parts"]["looks_at_the_report"]["steps"]["look"]["seen"]
    assert list(seen.values()) == ["failed", "failed", "timed out", "not run", "skipped", "not run"]
    assert report["parts"]["late"] == {"status": "skipped", "reason": OUT_OF_TIME}


def timed(*times, status="passed"):
    return {"status": status, "steps": {f"draft, {LONG}, {ms}": {"status": "passed", "ms": ms} for ms in times}}


def test_the_speed_up_is_against_the_fastest_setting_of_the_fastest_peer_and_needs_all_of_them():
    parts = {"torch": timed(300), "triton": timed(200), "speculators": timed(500), "specforge": timed(400, 310)}
    assert summarise(parts)["times_as_fast_as_the_fastest_peer"] == 1.55
    assert summarise(parts | {"speculators": timed(status="failed")})["times_as_fast_as_the_fastest_peer"] is None
    assert summarise(parts | {"specforge": timed(400, status="timed out")})["times_as_fast_as_the_fastest_peer"] is None
    cut_short = timed(400)
    cut_short["steps"]["compiled"] = {"status": "skipped", "reason": OUT_OF_TIME}
    assert summarise(parts | {"specforge": cut_short})["times_as_fast_as_the_fastest_peer"] is None
    assert summarise({"torch": timed(300)})["times_as_fast_as_the_fastest_peer"] is None


def test_the_gradient_check_passes_and_fails_when_the_step_is_wrong(monkeypatch):
    assert checks.gradient_is_the_cpus("cpu", "torch", "float32")["error"] < 1e-5
    honest = Ours.prepare

    def forgetful(self, conversations):
        return honest(self, conversations[:1] if self.case.dtype == torch.bfloat16 else conversations)

    monkeypatch.setattr(Ours, "prepare", forgetful)
    with pytest.raises(AssertionError, match="relative error"):
        checks.gradient_is_the_cpus("cpu", "torch", "bfloat16")


@without_a_gpu
def test_the_summary_has_the_torch_paths_timings(tmp_path):
    speed.time_ours(Journal(tmp_path / "torch.jsonl", math.inf))
    steps = dict(read_journal(tmp_path / "torch.jsonl"))
    assert [step["status"] for step in steps.values()] == ["passed"] * 7, steps
    assert steps["target, new lengths"].keys() >= {"ms", "ms_with_cudnn"}
    summary = summarise({"torch": {"status": "passed", "steps": steps}})
    assert summary["tokens_per_s"] == {"torch": steps[f"both, {LONG}"]["tokens_per_s"]}
    assert summary["draft_step_ms"] == {"torch": steps[f"draft, {LONG}"]["ms"]}


def test_the_comparisons_need_a_longer_budget_and_a_named_part_brings_what_it_reads():
    def names(*arguments):
        return [part.name for part in choose_parts(*arguments)]

    assert set(names([], 20)) - set(names([], 8)) == {"torch", "triton", *PEERS}
    assert names(["dspark", "triton"], 8) == ["device", "workload", "dspark", "triton"]
    assert [part.least_left_s for part in choose_parts(["job"], 1)] == [0, 0]


def steps_of(function, folder, name):
    function(Journal(folder / f"{name}.jsonl", math.inf))
    return dict(read_journal(folder / f"{name}.jsonl"))


def test_the_peers_are_timed_from_a_checkout_in_any_folder_and_a_wheel_says_why_it_cannot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    peer = replace(choose_parts(["specforge"], 8)[-1], name="no_such_peer", needs=None)
    ran = write_report(tmp_path / "report.json", [peer], 300)["parts"][peer.name]
    assert ran["log"][-1] == "KeyError: 'no_such_peer'"  # It got as far as the table of peers.

    monkeypatch.setattr(runner, "_CHECKOUT", tmp_path)
    skipped = write_report(tmp_path / "report.json", [peer], 300)["parts"][peer.name]
    assert (skipped["status"], "make gpu-report" in skipped["reason"]) == ("skipped", True)


class HalfBrokenPeer(Ours):
    """Our own step in a peer's place, with one setting that doesn't compile."""

    compiles_itself = True

    def __init__(self, case, depth, kernels):
        super().__init__(case, depth, "torch")
        self.is_broken = kernels == "fused"

    @staticmethod
    def kernel_choices(device):
        return ["fused", "plain"]

    def loss(self, batch):
        assert not self.is_broken, "no such kernel"
        return super().loss(batch)


@without_a_gpu
def test_a_peer_fails_only_if_none_of_its_settings_runs(tmp_path, monkeypatch):
    monkeypatch.setitem(PEERS, "peer", HalfBrokenPeer)
    fused, plain = steps_of(time_peer, tmp_path, "peer").values()
    assert (fused["status"], "no such kernel" in fused["reason"], plain["status"]) == ("skipped", True, "passed")
    monkeypatch.setattr(HalfBrokenPeer, "kernel_choices", lambda _: ["fused"])
    with pytest.raises(AssertionError, match="none of its settings"):
        steps_of(time_peer, tmp_path, "peer")


@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_the_step_whose_waits_are_checked_ends_chains_and_reaches_every_depth(method):
    objective, batch = checks.default_step(method, "torch", "cpu")
    _, counted = objective(batch).ratios["accuracy"]
    assert (objective.settings.chain_top_k, objective.draft.spec.window) == (1, 64)
    assert 0.2 < counted[-1] / counted[0] < 0.6


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_on_meta_tensors_that_step_waits_once_between_two_depths(method, kernels):
    objective, batch = checks.default_step(method, kernels, "meta")
    with tallied(0):
        objective(batch)  # The first call uploads the made-up ends of the chains.
    with tallied(0) as counted:
        objective(batch).loss.backward()
        assert counted.waits == objective.settings.guesses - 1
        torch.ones(3).to("meta")
    assert counted.waits == objective.settings.guesses


@pytest.fixture
def workload(tmp_path):
    assert steps_of(stages.prepare, tmp_path, "workload")["write"]["status"] == "passed"
    return tmp_path


@without_a_gpu
def test_the_summary_has_the_figures_of_the_recipes_with_their_defaults(workload, log):
    functions = {"eagle3": stages.time_eagle3, "dspark": stages.time_dspark}
    functions |= {"generate": stages.time_generation, "passes": passes.time_passes}
    parts = {name: {"status": "passed", "steps": steps_of(one, workload, name)} for name, one in functions.items()}
    figures = summarise(parts)["with_defaults"]
    assert [name for name, figure in figures.items() if figure is None] == ["process_groups_gb"], parts
    assert figures["generate_answers"] == WORKLOADS["cpu"].answers
    settings = parts["eagle3"]["steps"]["train"]["settings"]
    assert (settings["draft.chain_top_k"], settings["draft.window"]) == (1, 128)


@without_a_gpu
def test_a_decoder_that_gives_wrong_tokens_has_no_speed(workload, monkeypatch):
    monkeypatch.setattr(Sampling, "choose", lambda _, logits, *__: logits.argmin(-1))
    step = steps_of(stages.time_generation, workload, "generate")["generate"]
    assert ("tokens_per_s" in step, "did not count down" in step["traceback"][-1]) == (False, True)


@without_a_gpu
def test_generation_that_is_stopped_reports_the_answers_so_far(workload, monkeypatch):
    steps, honest = [], Scheduler._step
    monkeypatch.setattr(Scheduler, "_step", lambda self: steps.append(self) or honest(self))
    monkeypatch.setattr(StopRequest, "reason", lambda _: "time" if steps and steps[-1].steps >= 10 else None)
    step = steps_of(stages.time_generation, workload, "generate")["generate"]
    assert (step["status"], 0 < step["answers"] < step["of_answers"], step["tokens_per_s"] > 0) == (
        "passed",
        True,
        True,
    )


def test_launches_and_waits_are_counted_in_a_trace(tmp_path):
    kinds = ["kernel", "gpu_memcpy", "gpu_memset", "cpu_op", "cuda_runtime", "cuda_runtime"]
    names = ["gemm", "Memcpy HtoD", "Memset", "aten::mm", "cudaLaunchKernel", "cudaStreamSynchronize"]
    events = [{"ph": "X", "cat": kind, "name": name, "dur": 1000} for kind, name in zip(kinds, names, strict=True)]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": [*events, {"ph": "M", "name": "process_name"}]}))
    assert stages.count_in_trace(tmp_path / "trace.json") == {"launches": 3, "waits": 1, "busy_s": 0.003}
