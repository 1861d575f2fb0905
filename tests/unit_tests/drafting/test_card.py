import json
import shlex
from dataclasses import asdict, replace

from transformers import LlamaConfig

from megatron_ext.eagle3.method import Eagle3
from megatron_ext.publishing.advice import Advice, Gain
from megatron_ext.publishing.card import ModelCard
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.served import ServedTarget
from tests.support.drafts import SPEC

ABOUT = "chats.jsonl (9 conversations, 2 steps)"


def test_the_card_names_no_local_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained("secret/model")  # It looks like a hub id.
    target = ServedTarget.of(TargetFiles(TargetConfig("secret/model")))
    assert ServedTarget(**json.loads(json.dumps(asdict(target)))) == target
    assert shlex.split(Eagle3().serve_commands(SPEC, target, "draft", 3)[0])[2] == str(tmp_path / "secret" / "model")
    speedup = "on CPU\n# 1, greedy"
    estimated = ModelCard(
        Eagle3(), SPEC, target, ABOUT, 3, "1.5", advice=Advice((Gain(8, 5, 1.5, "estimated", "h100"),), 8)
    )
    measured = replace(estimated, speedup=speedup, advice=Advice((Gain(8, None, 0.9, "measured", "1 x CPU"),), 8))
    card = measured.text()
    assert measured.with_new_advice(estimated.text()) == card
    assert measured.with_new_advice(replace(estimated, speedup="another").text()) == card
    assert not [word for word in ("secret", str(tmp_path), "base_model") if word in card]
    expected = ["vllm serve /path/to/target", ABOUT, "not recommended", "on CPU\n    # 1, greedy"]
    assert [part for part in expected if part in card] == expected


def test_an_adapter_is_served_merged(tmp_path):
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path / "base")
    adapter = {"peft_type": "LORA", "base_model_name_or_path": str(tmp_path / "base"), "r": 2, "lora_alpha": 2}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    card = ModelCard(Eagle3(), SPEC, ServedTarget.of(TargetFiles(TargetConfig(str(tmp_path)))), ABOUT, 3).text()
    assert (card.count(" /path/to/merged --"), "Merge it into its base" in card) == (3, True)


def test_the_card_of_a_first_release_checkpoint_says_that_its_lines_are_unchecked():
    card = ModelCard(Eagle3(), SPEC, ServedTarget("Qwen/Qwen3-8B"), ABOUT, 3).text()
    assert all(part in card for part in ("base_model: Qwen/Qwen3-8B", "vllm serve Qwen/Qwen3-8B", "unchecked"))
