"""vLLM as the outside judge of an export. VLLM_PYTHON is the Python of any install of it."""

import itertools
import json
import os
import re
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatron_ext import api
from megatron_ext.evaluation.unseen import eval_prompts
from megatron_ext.run.session import open_session
from tests.support.runs import ROOT, recipe

pytestmark = pytest.mark.serving


@torch.no_grad()
def surprise(target, prompts, answers, temperature):
    """How much likelier the answers are than the target's own samples would be, in standard deviations."""
    model, excess, variance = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32), 0.0, 0.0
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        log_p = (logits.double() / temperature).log_softmax(-1)
        mean = (log_p.exp() * log_p).sum(-1)
        excess += float((log_p[range(len(answer)), answer] - mean).sum())
        variance += float(((log_p.exp() * log_p**2).sum(-1) - mean**2).sum())
    return excess / variance**0.5


@pytest.mark.parametrize(
    "draft",
    [
        ["draft.fc_norm=false", "draft.norm_output=false"],
        ["draft.fc_norm=true", "draft.norm_output=true", "draft.taps=[5,19,29]"],
    ],
    ids=["eagle3", "eagle31_with_other_taps"],
)
def test_vllm_accepts_as_much_as_evaluate_says_and_samples_as_the_target_does(tmp_path, draft):
    python = os.environ.get("VLLM_PYTHON")
    assert python, "Set VLLM_PYTHON to the Python of an environment that has vLLM."
    with (ROOT / "megatron_ext" / "data" / "bundled" / "train.jsonl").open() as lines:
        (tmp_path / "data.jsonl").write_text("".join(itertools.islice(lines, 12)))
    # It is evaluated on what it was trained on, so that a short run gets guesses accepted at every depth.
    data = [f"data.train={tmp_path / 'data.jsonl'}", f"data.eval={tmp_path / 'data.jsonl'}", "eval.max_new_tokens=64"]
    short = [
        "train.epochs=6",
        "train.global_batch_size=2",
        "optimizer=adamw",
        "optimizer.lr=1e-3",
        "target.dtype=float32",
    ]
    settings = ["experiment=smollm2_cpu", f"output_dir={tmp_path}", *data, "eval.seen=true", *short, *draft]
    recipe("train_eagle3", *settings)
    ours = json.loads((tmp_path / "eval.json").read_text())
    with open_session(api.load_config(settings)) as session:
        job = {**ours, "draft": str(tmp_path / "draft"), "temperature": 0.8}
        job["prompts"] = [prompt.tokens for prompt in eval_prompts(session)]
    judge = [python, "-P", str(ROOT / "tests" / "support" / "vllm_judge.py")]  # Its neighbours would shadow packages.
    done = subprocess.run(judge, input=json.dumps(job), capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    theirs = json.loads(re.search("^RESULT (.*)", done.stdout, re.MULTILINE)[1])
    print(f"evaluate: {ours['acceptance_length']:.4f}, vLLM: {theirs['acceptance_length']:.4f}")
    assert ours["accepted_per_position"][-1] > 5
    assert theirs["acceptance_length"] == pytest.approx(ours["acceptance_length"], rel=0.01)
    deviations = surprise(job["target"], job["prompts"], theirs["sampled"], job["temperature"])
    print(f"sampled text: {deviations:+.1f} standard deviations from the target's")
    assert abs(deviations) < 4
