"""The report's runner and summary, on parts that misbehave. CI runs all the real parts, with `make gpu-report`."""

import json
import math

import psutil
import pytest
import torch

from megatron_ext.files import read_journal
from megatron_ext.gpu_report import checks, speed
from megatron_ext.gpu_report.contestants import Ours
from megatron_ext.gpu_report.part import Journal
from megatron_ext.gpu_report.runner import Part, write_report
from megatron_ext.gpu_report.summary import LONG, summarise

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
        write_report(folder / "report.json", [*parts, Part("peer", "no:where", 1, needs="no_such_peer")], 160)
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
    assert list(seen.values()) == ["failed", "failed", "timed out", "not run", "skipped"]


def timed(*times, status="passed"):
    return {"status": status, "steps": {f"draft, {LONG}, {ms}": {"status": "passed", "ms": ms} for ms in times}}


def test_the_speed_up_is_against_the_fastest_setting_of_the_fastest_peer_and_needs_all_of_them():
    parts = {"torch": timed(300), "triton": timed(200), "speculators": timed(500), "specforge": timed(400, 310)}
    assert summarise(parts)["times_as_fast_as_the_fastest_peer"] == 1.55
    assert summarise(parts | {"speculators": timed(status="failed")})["times_as_fast_as_the_fastest_peer"] is None
    assert summarise(parts | {"specforge": timed(400, status="timed out")})["times_as_fast_as_the_fastest_peer"] is None
    assert summarise({"torch": timed(300)})["times_as_fast_as_the_fastest_peer"] is None


def test_the_gradient_check_passes_and_fails_when_the_step_is_wrong(monkeypatch):
    assert checks.gradient_is_the_cpus("cpu", "torch", "float32")["error"] < 1e-5
    honest = Ours.prepare

    def forgetful(self, conversations):
        return honest(self, conversations[:1] if self.case.dtype == torch.bfloat16 else conversations)

    monkeypatch.setattr(Ours, "prepare", forgetful)
    with pytest.raises(AssertionError, match="relative error"):
        checks.gradient_is_the_cpus("cpu", "torch", "bfloat16")


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU it would run at full size")
def test_the_summary_has_the_torch_paths_timings(tmp_path):
    speed.time_ours(Journal(tmp_path / "torch.jsonl", math.inf))
    steps = dict(read_journal(tmp_path / "torch.jsonl"))
    assert [step["status"] for step in steps.values()] == ["passed"] * 7, steps
    assert steps["target, new lengths"].keys() >= {"ms", "ms_with_cudnn"}
    summary = summarise({"torch": {"status": "passed", "steps": steps}})
    assert summary["tokens_per_s"] == {"torch": steps[f"both, {LONG}"]["tokens_per_s"]}
    assert summary["draft_step_ms"] == {"torch": steps[f"draft, {LONG}"]["ms"]}
