import json
import shlex
import subprocess
from dataclasses import asdict, replace

import pytest
import yaml
from transformers import LlamaConfig

from megatron_ext.drafting.acceptance import compare, tally_prompts
from megatron_ext.drafting.card import ModelCard, with_speedup
from megatron_ext.drafting.served import ServedTarget
from megatron_ext.eagle3.launch_lines import launch_lines
from megatron_ext.eagle3.method import Eagle3
from megatron_ext.serving.families import vllm_gives_states
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.files import TargetFiles
from tests.support.drafts import SPEC
from tests.support.runs import ROOT

QWEN = ServedTarget("Qwen/Qwen3-8B", architecture="Qwen3ForCausalLM")
ABOUT = {"data": ["train.jsonl"], "conversations": 3, "steps": 1}


def served_by(spec=SPEC, target=QWEN):
    lines = dict(zip(["vllm", "sglang", "trt"], launch_lines(spec, target, "draft", 3), strict=True))
    return " ".join(engine for engine, line in lines.items() if not line.startswith("#"))


def test_the_documented_launch_lines_are_the_model_cards():
    lines = launch_lines(replace(SPEC, taps=[2, 18, 33]), QWEN, "/path/to/draft", 3)
    assert "\n".join(["```text", *lines, "```"]) in (ROOT / "docs" / "serving.md").read_text()


@pytest.mark.parametrize(
    ("architecture", "engines", "states"),
    [
        ("LlamaForCausalLM", "vllm sglang trt", True),
        ("Qwen3_5ForConditionalGeneration", "vllm sglang", True),
        ("GraniteForCausalLM", "vllm", True),
        ("Glm4MoeForCausalLM", "sglang", False),
        ("Gemma3ForCausalLM", "", False),
        ("Gemma2ForCausalLM", "", False),
        ("NewForCausalLM", "", None),
    ],
)
def test_only_an_engine_that_taps_the_family_gets_a_line(architecture, engines, states):
    assert served_by(target=replace(QWEN, architecture=architecture)) == engines
    assert vllm_gives_states(architecture) is states


def test_only_an_engine_that_has_the_drafts_norms_gets_a_line():
    assert served_by(replace(SPEC, norm_before_fc=True)) == "vllm sglang trt"
    assert served_by(replace(SPEC, norm_before_fc=True, fc_norm=True)) == "vllm sglang"
    assert served_by(replace(SPEC, norm_before_residual=True)) == "vllm"


def test_a_shell_hands_each_engine_the_revision_the_trust_and_the_very_path(tmp_path):
    draft, target = "/a run's $HOME\\n/🦅 `x`", replace(QWEN, revision="v1 2", trust_remote_code=True)
    stand_ins = "".join(f'{name}() {{ printf "%s\\n" "$@"; }}; ' for name in ("vllm", "python", "trtllm-serve"))
    vllm, sglang, trt = (
        subprocess.check_output(["bash", "-c", stand_ins + line], cwd=tmp_path, encoding="utf-8").splitlines()
        for line in launch_lines(SPEC, target, draft, 3)
    )
    assert all(words[words.index("--revision") + 1] == "v1 2" for words in (vllm, sglang, trt))
    assert ("--trust-remote-code" in vllm, "--trust-remote-code" in sglang, "--trust_remote_code" in trt) == (True,) * 3
    assert json.loads(vllm[-1])["model"] == sglang[sglang.index("--speculative-draft-model-path") + 1] == draft
    assert yaml.safe_load((tmp_path / trt[-1]).read_bytes())["speculative_config"]["speculative_model"] == draft


def test_the_card_names_no_local_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained("secret/model")  # It looks like a hub id.
    target = ServedTarget.of(TargetFiles(TargetConfig("secret/model")))
    assert ServedTarget.stored({"served": json.loads(json.dumps(asdict(target)))}) == target
    assert shlex.split(launch_lines(SPEC, target, "draft", 3)[0])[2] == str(tmp_path / "secret" / "model")
    parts = {"by_group": {}, "by_context": {}, "by_chain_length": []}
    report = tally_prompts([[1]], 3) | parts | {"recommended": [{"temperature": 0, "num_draft_tokens": None}]}
    report["baseline"] = compare([[1]], [[0]], 3) | parts | {"draft": "/secret/old"}
    about = ABOUT | {"data": ["/secret/*.jsonl", "someone/chats"]}
    speedup = {"target": "/secret/model", "device": "CPU\n# 1", "repeats": 3, "rows": [], "recommended": []}
    card = ModelCard(Eagle3(), SPEC, target, about, 3, report, speedup).text()
    assert with_speedup(ModelCard(Eagle3(), SPEC, target, about, 3, report).text(), speedup) == card
    assert with_speedup(with_speedup(card, speedup | {"repeats": 9}), speedup) == card
    assert not [word for word in ("secret", str(tmp_path), "base_model") if word in card]
    expected = ["vllm serve /path/to/target", "*.jsonl, someone/chats", "not recommended", "on CPU\n    # 1, greedy"]
    assert [part for part in expected if part in card] == expected


def test_an_adapter_is_served_merged(tmp_path):
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path / "base")
    adapter = {"peft_type": "LORA", "base_model_name_or_path": str(tmp_path / "base"), "r": 2, "lora_alpha": 2}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    card = ModelCard(Eagle3(), SPEC, ServedTarget.of(TargetFiles(TargetConfig(str(tmp_path)))), ABOUT, 3).text()
    assert (card.count(" /path/to/merged --"), "Merge it into its base" in card) == (3, True)


def test_the_card_of_a_first_release_checkpoint_says_that_its_lines_are_unchecked():
    card = ModelCard(Eagle3(), SPEC, ServedTarget.stored({"about": {"target": QWEN.name}}), ABOUT, 3).text()
    assert all(part in card for part in ("base_model: Qwen/Qwen3-8B", "vllm serve Qwen/Qwen3-8B", "unchecked"))
