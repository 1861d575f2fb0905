"""Each method's losses, acceptance and settings under the real defaults, against those in `golden/`.

After a change that is meant to move them, delete the method's file. The test then writes it again, and fails once.
"""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.mtp import save_target_with_head
from tests.support.runs import column, train
from tests.support.targets import save_target

GOLDEN = Path(__file__).with_name("golden")


@pytest.mark.parametrize("method", ["eagle3", "dspark", "dflash", "dflash2", "mtp"])
def test_a_default_run_is_the_golden_one(method, tiny_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if method == "mtp":
        save_target_with_head(tmp_path / "target", "deepseek_v3")
    else:
        save_target("target", num_hidden_layers=12)
    data = [
        f"data.{key}={Path(shutil.copy(path, '.')).name}"
        for key, path in zip(("train", "eval"), tiny_data, strict=True)
    ]
    result = train(f"draft={method}", "target.name=target", *data, "parallel.device=cpu", "log.every=1")
    run, path = result.draft.parent, GOLDEN / f"{method}.yaml"
    found = {key: column(run, key) for key in ("loss", "lr", "grad_norm")}
    found["rounds"] = result.evaluation["rounds"]
    found["config"] = yaml.safe_load((run / "config.yaml").read_text())
    if not path.exists():
        path.write_text(yaml.safe_dump(found, default_flow_style=None, sort_keys=False, width=120))
        pytest.fail(f"Wrote {path}.")
    golden = yaml.safe_load(path.read_text())
    assert (found["config"], found["lr"]) == (golden["config"], pytest.approx(golden["lr"]))
    # So few bigrams don't fix all the directions of a Markov head or a selector, so a CPU's rounding does.
    tolerance = 2e-2 if method in ("dspark", "dflash2") else 2e-3
    assert found["loss"] == pytest.approx(golden["loss"], rel=tolerance)
    assert found["grad_norm"] == pytest.approx(golden["grad_norm"], rel=10 * tolerance)
    assert found["rounds"] == pytest.approx(golden["rounds"], rel=5 * tolerance)
