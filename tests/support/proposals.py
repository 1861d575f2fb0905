"""Drafts for an engine to judge, and the proposals that it should make with them."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from megatron_ext.drafting.spec import block_of
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.evaluation.unseen import eval_prompts
from megatron_ext.run.drafts import load_draft, training_method
from megatron_ext.run.session import open_session
from megatron_ext.target.served import ServedTarget
from tests.support.eagle3_decoder import Eagle3Decoder

WORDS = ["red", "blue fish", "sea " * 9, "one", "two", "sky"]


def prompts_of(config):
    with open_session(config) as session:
        return [prompt.tokens for prompt in eval_prompts(session)]


@torch.no_grad()
def export_scrambled(config, folder):
    """The run's draft and card, with random weights. A briefly trained draft's norms are near 1, which hides faults."""
    torch.manual_seed(0)
    with open_session(config) as session:
        draft = load_draft(session, str(config.folder / "draft"))
        for name, weight in draft.named_parameters():
            if "norm" in name:
                weight.uniform_(0.3, 2)
            elif "markov" in name:
                weight.uniform_(-0.4, 0.4)
            elif "codebook" in name or "base_kernel" in name:
                weight.uniform_(-0.8, 0.8)
            elif weight.ndim == 2:
                weight.normal_(0, weight.shape[1] ** -0.5)
        training_method(session).export(draft, folder, torch.float32, ServedTarget.of(session.files))
    shutil.copy(config.folder / "draft" / "README.md", folder)
    return folder


@torch.no_grad()
def our_proposals(config, folder, texts, count=3):
    with open_session(config) as session:
        draft = load_draft(session, str(folder))
        target, found = session.backend.reader.target(draft.spec.taps), []
        for text in texts:
            tokens, frozen = torch.tensor(text), session.embedding_and_head
            taps = target.read(tokens, [len(text)]).aux_hidden_states
            if isinstance(draft, Eagle3Draft):  # Its guesses follow its own, and not the text's.
                decoder = Eagle3Decoder(draft, frozen.embedding, 1)
                decoder.read(tokens[None, 1:], taps[None, :-1])
                decoder.keep(torch.tensor([0]), torch.tensor([0]))
                found += decoder.guess(count).tolist()
            else:
                found.append(replayed_proposal(draft, frozen, text, taps, count))
    return found


def replayed_proposal(draft, frozen, text, taps, count=3):
    """A chain in `guess_at` is fed the text's tokens, so its own guesses are added to the text, one by one."""
    guesses, anchor = [], np.array([len(text) - 2])
    for _ in range(count):
        tokens, padded = np.array(text + guesses), F.pad(taps, (0, 0, 0, len(guesses)))
        (chain,) = draft.guess_at(frozen, tokens, padded, anchor, [count])[0].tolist()
        if block_of(draft.spec):
            return chain
        guesses.append(chain[len(guesses)])
    return guesses


def cards_options(draft):
    """The flags on the card's line for vLLM that aren't about the draft, as arguments of its `LLM`."""
    words = shlex.split(re.search("vllm serve .*", (draft / "README.md").read_text())[0])
    options = {"hf_overrides": json.loads(words[-1])} if "--hf-overrides" in words else {}
    return options | ({"disable_hybrid_kv_cache_manager": True} if "--disable-hybrid-kv-cache-manager" in words else {})


def served_by_vllm(jobs):
    """What vllm_proposals.py gives for each job."""
    python = os.environ.get("VLLM_PYTHON")
    assert python, "Set VLLM_PYTHON to the Python of an environment that has vLLM."
    judge = [python, "-P", str(Path(__file__).with_name("vllm_proposals.py"))]
    done = subprocess.run(judge, input=json.dumps(jobs), capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(re.search("^RESULT (.*)", done.stdout, re.MULTILINE)[1])
