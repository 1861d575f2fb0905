import json
import subprocess
from dataclasses import replace

import pytest
import yaml

from megatron_ext.eagle3.launch_lines import launch_lines
from megatron_ext.target.served import ServedTarget
from tests.support.drafts import SPEC
from tests.support.runs import ROOT

QWEN = ServedTarget("Qwen/Qwen3-8B", architecture="Qwen3ForCausalLM")


def served_by(spec=SPEC, target=QWEN):
    lines = dict(zip(["vllm", "sglang", "trt"], launch_lines(spec, target, "draft", 3), strict=True))
    return " ".join(engine for engine, line in lines.items() if not line.startswith("#"))


def test_the_documented_launch_lines_are_the_model_cards():
    lines = launch_lines(replace(SPEC, taps=[2, 18, 33]), QWEN, "/path/to/draft", 3)
    assert "\n".join(["```text", *lines, "```"]) in (ROOT / "docs" / "serving.md").read_text()


@pytest.mark.parametrize(
    ("architecture", "engines"),
    [
        ("LlamaForCausalLM", "vllm sglang trt"),
        ("Qwen3_5ForConditionalGeneration", "vllm sglang"),
        ("Llama4ForCausalLM", "vllm"),
        ("GraniteForCausalLM", "vllm"),
        ("Qwen2MoeForCausalLM", "vllm sglang"),
        *((f"{family}ForCausalLM", "vllm") for family in ("Olmoe", "GraniteMoe", "Exaone")),
        ("Glm4MoeForCausalLM", "sglang"),
        ("Gemma3ForCausalLM", ""),
        ("Gemma2ForCausalLM", ""),
        ("NewForCausalLM", ""),
    ],
)
def test_only_an_engine_that_taps_the_family_gets_a_line(architecture, engines):
    assert served_by(target=replace(QWEN, architecture=architecture)) == engines


def test_only_an_engine_that_has_the_drafts_norms_gets_a_line():
    assert served_by(replace(SPEC, norm_before_fc=True)) == "vllm sglang trt"
    assert served_by(replace(SPEC, norm_before_fc=True, fc_norm=True)) == "vllm sglang"
    assert served_by(replace(SPEC, norm_before_residual=True)) == "vllm"


def test_only_an_engine_that_gives_the_drafts_taps_gets_a_line():
    assert served_by(replace(SPEC, taps=[3])) == "vllm sglang trt"
    assert served_by(replace(SPEC, taps=[3], norm_before_fc=True)) == "vllm"
    assert served_by(target=replace(QWEN, layers=3)) == "vllm"
    assert served_by(target=replace(QWEN, layers=3, architecture="GptOssForCausalLM")) == "vllm sglang"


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
