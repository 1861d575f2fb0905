"""The package outside the checkout, with freshly resolved dependencies."""

import json
import subprocess
import sys
import zipfile

import pytest
import torch
from megatron_ext.recipes.cli import RECIPES

from tests.support.runs import ENVIRONMENT, ROOT

pytestmark = pytest.mark.wheel
UV = ROOT / ".tools" / "uv" / "bin" / "uv"
SAMPLE_REPORT = ROOT / "tests" / "stored" / "gpu-report-v1.json"


def fields(report):
    timings = report["parts"]["triton"]["steps"]
    figures = {(step, key) for step in timings for key in timings[step]}
    return {*report, *report["parts"], *report["summary"], *figures} - {"note"}


def test_the_wheel_and_a_git_url_install_and_train(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, timeout=1800)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    run(UV, "build", ROOT, "--python", sys.executable, "--out-dir", "dist")
    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist() if ".dist-info" not in name} == {"megatron_ext"}
    run(UV, "venv", "--python", sys.executable, "env")
    run(UV, "pip", "install", "--python", "env", wheel)
    program = tmp_path / "env" / "bin" / "megatron-eagle"
    for name in (*RECIPES, "gpu_report"):
        assert f"usage: megatron-eagle {name}" in run(program, name, "--help")
    short = ["train.max_steps=2", "eval.max_prompts=2", "eval.max_new_tokens=8", "output_dir=run"]
    assert "vllm serve HuggingFaceTB/SmolLM2-135M-Instruct" in run(
        program, "train_eagle3", "experiment=quickstart", *short
    )
    assert json.loads((tmp_path / "run" / "eval.json").read_text())["rounds"] > 0
    assert (tmp_path / "run" / "report.html").exists()

    assert "The whole report is in report.json" in run(program, "gpu_report", "--output=report.json", "--minutes=20")
    report, sample = (json.loads(path.read_text()) for path in (tmp_path / "report.json", SAMPLE_REPORT))
    assert (report["format_version"], report["summary"]["problems"]) == (sample["format_version"], [])
    assert fields(sample) <= fields(report)
    assert torch.cuda.is_available() or "no GPU" in report["summary"]["note"]

    run(UV, "pip", "install", "--python", "env", "--reinstall-package", "megatron-eagle", f"git+file://{ROOT}")
    assert "Exported step 2" in run(program, "export", "output_dir=run")
