"""The cluster experiments on shrunken targets, the preflight and the dry run."""

import json
import re

import pytest
from transformers import AutoConfig

from megatron_ext import api
from megatron_ext.preflight import checks
from megatron_ext.stages import run
from tests.support import templates
from tests.support.ranks import on_ranks
from tests.support.runs import column, recipe, train, train_on_rank
from tests.support.targets import byte_tokenizer, conversations, save_target, write_lines

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("experiment", "family", "template", "nodes"),
    [
        ("llama31_8b", "llama", templates.LLAMA3, 1),
        ("qwen3_8b", "qwen3", templates.QWEN3, 1),
        ("qwen3_8b_dspark", "qwen3", templates.QWEN3, 1),
        ("llama33_70b", "llama", templates.LLAMA3, 4),
    ],
    ids=["llama31_8b", "qwen3_8b", "qwen3_8b_dspark", "llama33_70b"],
)
def test_an_experiment_submits_and_runs_on_a_shrunken_target(tmp_path, experiment, family, template, nodes):
    data = write_lines(tmp_path / "data.jsonl", conversations(4))
    settings = [
        f"experiment={experiment}",
        f"data.train={data}",
        f"data.eval={data}",
        "eval.seen=true",
        "draft.chain_top_k=null",  # Or the loss would grow as more chains go on.
        f"output_dir={tmp_path}",
    ]
    assert f'--nodes="{nodes}"' in recipe("submit", *settings, "dry_run=true")
    target = save_target(tmp_path / "target", family, template)
    on_ranks(
        2,
        train_on_rank,
        [*settings, f"target.name={target}", "eval.max_new_tokens=4", "log.every=1", "parallel.device=cpu"],
    )
    first, *_, last = column(tmp_path, "loss")
    assert last < first
    assert json.loads((tmp_path / "eval.json").read_text())["rounds"] > 0


def test_preflight_passes_as_a_user_runs_it(tmp_path):
    output = recipe("preflight", "experiment=llama33_70b", f"output_dir={tmp_path}", fresh=True)
    assert len(re.findall(r"pass  .*: error", output)) == 6
    assert not list(tmp_path.iterdir())


def test_preflight_fails_when_a_check_does(tmp_path, monkeypatch, log):
    monkeypatch.setattr(checks, "l2_norm", lambda tensors: 0.95 * tensors[0].double().norm())
    with pytest.raises(api.UserError, match=r"failed: 4\. parameter norm\."):
        run("preflight", api.load_config([f"output_dir={tmp_path}"]))
    assert "FAIL  4. parameter norm: error 5.0e-02" in log.text


def test_a_dry_run_needs_no_weights(tiny_data, tmp_path, log):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128_256}
    AutoConfig.for_model("llama", **sizes).save_pretrained(tmp_path / "target")
    byte_tokenizer().save_pretrained(tmp_path / "target")
    settings = [f"target.name={tmp_path / 'target'}", f"data.train={tiny_data[0]}", f"output_dir={tmp_path / 'run'}"]
    sizes = [
        "train.global_batch_size=5",
        "train.epochs=2",
        "draft.fc_norm=true",
        "draft.norm_output=true",
        "draft.intermediate_size=null",
    ]
    sizes += ["draft.vocab_size=32000", "data.held_out=0", "draft.taps=[2,16,29]"]
    train("experiment=llama31_8b", *settings, *sizes, "dry_run=true")
    assert "Dry run for 8 x cuda" in log.text
    assert "target 8,030,261,248, draft 424,701,952" in log.text
    assert "steps: 10 (5 an epoch) over 23 conversations; feature cache: 0.05 GB" in log.text
    assert "target's layers: 13.96 GB" in log.text
    assert not (tmp_path / "run").exists()
