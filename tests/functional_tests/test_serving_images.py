"""vLLM as the judge of prompts with images, and as the target that reads them. VLLM_PYTHON is its Python."""

import json
import re
import subprocess

import numpy as np
import pytest
import torch

from megatron_ext import api
from megatron_ext.eagle3.model import Eagle3Draft
from megatron_ext.evaluation.prompts import prompt_of
from megatron_ext.evaluation.unseen import eval_prompts
from megatron_ext.generation.sampling import request_fields
from megatron_ext.run.drafts import load_draft
from megatron_ext.run.session import open_session
from megatron_ext.serving.clock import Request, time_answers
from megatron_ext.serving.prompts import EnginePrompt
from megatron_ext.stages.train import train as train_in
from megatron_ext.target.decoding import Sampling
from tests.support.eagle3_decoder import Eagle3Decoder
from tests.support.proposals import export_scrambled
from tests.support.quick_vllm import quick_vllm_python
from tests.support.runs import ROOT, column, train
from tests.support.targets import write_lines
from tests.support.vision import answering, conversation, save_vision_target, varied_chats

pytestmark = pytest.mark.serving
FP32 = ["target.dtype=float32", "precision=fp32"]
BLOCK = ["draft.vocab_size=null", "draft.layers=2", "draft.block.markov_rank=16"]
EAGLE3 = ["draft.taps=[1,2,5]"]  # Qwen3-VL adds to an image's states after each of its first three layers.
SERVED = {  # By vLLM's runner. V2 is the default on a GPU, and V1 gives a draft other positions under M-RoPE.
    "V1": [("llava", EAGLE3), ("gemma4", EAGLE3), ("mistral3", EAGLE3), ("llava", ["draft=dflash", *BLOCK])],
    "V2": [("qwen3_vl", EAGLE3), ("qwen2_5_vl", EAGLE3), ("qwen3_vl", ["draft=dspark", *BLOCK])],
}
CHATS = varied_chats()


python = pytest.fixture(scope="module")(quick_vllm_python)


@pytest.fixture
def answered(tmp_path):
    return write_lines(tmp_path / "answered.jsonl", [{"messages": [*chat, answering("a fish")]} for chat in CHATS])


@torch.no_grad()
def ours(config, folder, served):
    """The prompts' ids, and our proposal after each text at which vLLM made one."""
    with open_session(config) as session:
        chats = (conversation({"messages": [*chat, answering("a fish")]}) for chat in CHATS)
        prompts, proposals = [prompt_of(session.chat, chat, last=True) for chat in chats], []
        draft, frozen = load_draft(session, str(folder)), session.embedding_and_head
        target = session.backend.reader.target(draft.spec.taps, has_images=True)
        for (text, _), number in zip(served["proposals"], served["asked"], strict=True):
            tokens = torch.tensor(text)
            taps = target.read(tokens, [len(text)], [prompts[number].images]).aux_hidden_states
            if isinstance(draft, Eagle3Draft):  # Its guesses follow its own, and not the text's.
                decoder = Eagle3Decoder(draft, frozen.embedding, 1)
                decoder.read(tokens[None, 1:], taps[None, :-1])
                decoder.keep(torch.tensor([0]), torch.tensor([0]))
                proposals += decoder.guess(3).tolist()
            else:
                proposals += draft.guess_at(frozen, np.array(text), taps, np.array([len(text) - 2]), [3])[0].tolist()
    return [prompt.tokens for prompt in prompts], proposals


@pytest.mark.parametrize("runner", SERVED)
def test_vllms_prompt_ids_and_proposals_are_ours(runner, python, plain_settings, answered, tmp_path):
    configs, jobs = [], []
    for number, (family, draft) in enumerate(SERVED[runner]):
        target = save_vision_target(tmp_path / f"target{number}", family)
        overrides = [*plain_settings, *FP32, *draft, f"target.name={target}", f"data.train={answered}"]
        overrides += ["train.max_steps=1", f"output_dir={tmp_path / str(number)}"]
        train(*overrides)
        configs.append(api.load_config(overrides))
        scrambled = export_scrambled(configs[-1], tmp_path / f"scrambled{number}")
        job = {"target": str(target), "draft": str(scrambled), "method": configs[-1].draft.method, "runner": runner}
        options = {"skip_mm_profiling": True, "limit_mm_per_prompt": {"image": 3, "video": 0, "audio": 0}}
        jobs.append(job | {"chats": CHATS, "num_draft_tokens": 3, "max_new_tokens": 5, "options": options})

    judge = [python, "-P", str(ROOT / "tests" / "support" / "vllm_proposals.py")]
    done = subprocess.run(judge, input=json.dumps(jobs), capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(re.search("^RESULT (.*)", done.stdout, re.MULTILINE)[1])
    for (family, _), config, job, served in zip(SERVED[runner], configs, jobs, results, strict=True):
        prompts, proposals = ours(config, job["draft"], served)
        expected = [guesses for _, guesses in served["proposals"]]
        equal = sum(map(list.__eq__, proposals, expected))
        print(f"{family}, {job['method']}: ids equal: {prompts == served['prompts']}; {equal} of {len(expected)}")
        assert prompts == served["prompts"], family
        assert len({tuple(guesses) for guesses in expected}) > 8
        assert proposals == expected, family


def test_vllm_as_the_target_gives_what_transformers_does(python, plain_settings, answered, tmp_path):
    """The processor's limit is not its default, so the engine must have been told."""
    target = save_vision_target(tmp_path / "target", "qwen3_vl")
    settings = [*plain_settings, *FP32, *EAGLE3, f"target.name={target}", "data.train=null", "train.max_steps=3"]
    settings += [f"generate.prompts={answered}", "generate.max_new_tokens=6", "features.cache=always"]
    settings += [f"data.eval={answered}", "eval.seen=true", "eval.max_new_tokens=6", "eval.every=null"]
    settings += ["+data.processor_args.size={shortest_edge:256,longest_edge:1024}", "data.max_length=400"]
    engine = [f"engine.python={python}", "engine.args=[--skip-mm-profiling]", f"output_dir={tmp_path / 'vllm'}"]
    expected = train(*settings, f"output_dir={tmp_path / 'own'}")
    with open_session(api.load_config([*settings, *engine])) as session:
        found = train_in(session)
        prompts = [EnginePrompt.of(one.tokens, one.images, session.chat.images) for one in eval_prompts(session)]
        url, greedy = session.backend.reader.engines.url([1, 2, 5]), request_fields(Sampling(6, session.stop_ids))
        timed = time_answers(url, [Request(one, greedy | {"cache_salt": "1"}) for one in prompts], 2, 600)

    def answers(run):
        messages = (json.loads(line)["messages"] for line in (tmp_path / run / "conversations.jsonl").open())
        return [[(one.get("prompt_token_ids"), one.get("token_ids")) for one in turns] for turns in messages]

    assert answers("vllm") == answers("own")
    assert column(tmp_path / "vllm", "loss") == pytest.approx(column(tmp_path / "own", "loss"), rel=1e-3)
    assert found.evaluation["by_images"] == expected.evaluation["by_images"]
    assert timed.answers == [turns[1][1] for turns in answers("own")]
