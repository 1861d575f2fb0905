"""vLLM as the judge of each proposal, for block drafters and deeper EAGLE-3. VLLM_PYTHON is its Python."""

import json
import os
import re
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_ext import api
from megatron_ext.evaluation.unseen import eval_prompts
from megatron_ext.run.drafts import load_draft
from megatron_ext.run.session import open_session
from tests.support.runs import ROOT, train
from tests.support.targets import greedy_rows, save_target, write_lines

pytestmark = pytest.mark.serving
TRAINED, RANDOM = "train.max_steps=30", "train.max_steps=1"
BLOCK = ["draft.vocab_size=null", "draft.layers=2", "draft.block.markov_rank=16"]
DRAFTS = {  # By vLLM's runner.
    "V1": [
        ["draft=dflash", *BLOCK, TRAINED],
        ["draft=dflash", *BLOCK, "draft.window=12", "draft.vocab_size=200", RANDOM],
        ["draft.layers=2", "draft.window=12", "draft.taps=[1,2,3,5,6]", "draft=eagle31", RANDOM],
    ],
    "V2": [["draft=dspark", *BLOCK, TRAINED], ["draft=dspark", *BLOCK, "draft.vocab_size=200", RANDOM]],
}


def scramble(draft):
    """So that each weight shows in the proposals."""
    tensors = load_file(draft / "model.safetensors")
    for name, tensor in tensors.items():
        if "norm" in name or "markov" in name:
            tensor.uniform_(*((0.3, 2) if "norm" in name else (-0.4, 0.4)))
        elif tensor.ndim == 2:
            tensor.normal_(0, tensor.shape[1] ** -0.5)
    save_file(tensors, draft / "model.safetensors", {"format": "pt"})


def job_for(config):
    with open_session(config) as session:
        prompts = [prompt.tokens for prompt in eval_prompts(session)]
    places = {"target": config.target.name, "draft": str(config.folder / "draft"), "method": config.draft.method}
    return places | {"prompts": prompts, "num_draft_tokens": 3, "max_new_tokens": config.eval.max_new_tokens}


@torch.no_grad()
def our_proposals(config, texts):
    with open_session(config) as session:
        draft = load_draft(session, str(config.folder / "draft"))
        target, found = session.backend.reader.target(draft.spec.taps), []
        for text in texts:
            tokens, frozen = torch.tensor(text), session.embedding_and_head
            taps = target.read(tokens, [len(text)]).taps
            if decoder := draft.decoder(frozen.embedding, 1):  # Its guesses follow its own, and not the text's.
                decoder.read(tokens[None, 1:], taps[None, :-1])
                decoder.keep(torch.tensor([0]), torch.tensor([0]))
                found += decoder.guess(3).tolist()
            else:
                found += draft.guess_at(frozen, np.array(text), taps, np.array([len(text) - 2]), [3])[0].tolist()
    return found


@pytest.mark.parametrize("runner", DRAFTS)
def test_vllms_proposals_and_acceptance_are_ours(runner, tiny_settings, tmp_path):
    python = os.environ.get("VLLM_PYTHON")
    assert python, "Set VLLM_PYTHON to the Python of an environment that has vLLM."
    words = ["red", "blue fish", "sea " * 9, "one", "two", "sky"]
    target = save_target(tmp_path / "target", hidden_size=128, vocab_size=268, initializer_range=0.1)
    data = write_lines(tmp_path / "answers.jsonl", greedy_rows(target, words, 20))
    settings = [*tiny_settings, f"target.name={target}", f"data.train={data}", f"data.eval={data}", "eval.every=null"]
    settings += ["target.dtype=float32", "precision=fp32", "optimizer.lr=3e-3", "train.global_batch_size=6"]
    settings += ["eval.seen=true"]
    configs, trained = [], {}
    for number, draft in enumerate(DRAFTS[runner]):
        overrides = [*settings, *draft, f"output_dir={tmp_path / str(number)}"]
        overrides += ["eval.max_new_tokens=7"] if RANDOM in draft else []
        result = train(*overrides)
        configs.append(api.load_config(overrides))
        if RANDOM in draft:
            scramble(result.draft)
        else:
            trained[number] = result.evaluation["acceptance_length"]

    judge = [python, "-P", str(ROOT / "tests" / "support" / "vllm_proposals.py")]
    jobs = json.dumps(list(map(job_for, configs)))
    done = subprocess.run(judge, input=jobs, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(re.search("^RESULT (.*)", done.stdout, re.MULTILINE)[1])
    for number, (config, result) in enumerate(zip(configs, results, strict=True)):
        texts, proposals = map(list, zip(*result["proposals"], strict=True))
        print(f"{config.draft.method}: {len(texts)} proposals, acceptance {result['acceptance_length']:.4f}")
        assert len({tuple(proposal) for proposal in proposals}) > 8
        assert proposals == our_proposals(config, texts)
        if number in trained:
            assert result["acceptance_length"] == pytest.approx(trained[number], rel=0.01)
            assert trained[number] > 1.5
