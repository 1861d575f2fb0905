"""What an install would do in the images that users have. Only metadata is fetched."""

import json
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.runs import ENVIRONMENT, ROOT

UV = ROOT / ".tools" / "uv" / "bin" / "uv"


def run(*command, stdin=None):
    done = subprocess.run(command, input=stdin, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pins(text):
    return dict(line.split("==") for line in text.splitlines())


def test_the_oldest_set_pins_every_floor():
    oldest = pins((ROOT / "constraints-oldest.txt").read_text())
    for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(line)
        (floor,) = (Version(part.version) for part in requirement.specifier if part.operator == ">=")
        assert Version(oldest[requirement.name]) == Version(floor.base_version), f"Run `make lock`: {line}"


@pytest.mark.wheel
def test_it_resolves_together_with_vllm_and_moves_none_of_its_packages():
    compile_ = (UV, "pip", "compile", "-q", "--python", sys.executable, "--no-header", "--no-annotate", "-")
    alone = run(*compile_, stdin="vllm==0.32.0")
    together = pins(run(*compile_, "pyproject.toml", stdin=alone))
    assert "megatron-core" in together
    assert together.items() >= pins(alone).items()


@pytest.mark.wheel
@pytest.mark.parametrize("version", ["2.11.0a0+eb65b36914.nv26.2", "2.14.0a0+abc"])
def test_an_install_keeps_an_ngc_images_torch_and_triton(tmp_path, version):
    run(UV, "venv", "-q", "--seed", "--python", sys.executable, tmp_path)
    (site,) = tmp_path.glob("lib/*/site-packages")
    for name, own_version in (("torch", version), ("pytorch_triton", "3.6.0+git9844da95.nv26.2"), ("numpy", "2.1.0")):
        (folder := site / f"{name}-{own_version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {own_version}\n")
    report = json.loads(run(tmp_path / "bin" / "pip", "install", "-q", "--dry-run", "--report", "-", ROOT))
    added = {entry["metadata"]["name"].lower().replace("_", "-") for entry in report["install"]}
    assert {"megatron-eagle", "megatron-core", "transformers"} <= added
    assert not {name for name in added if name in ("torch", "triton", "numpy") or name.startswith("nvidia-")}
