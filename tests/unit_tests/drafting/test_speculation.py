from collections import Counter

import pytest
import torch

from megatron_ext.eagle3.spec import spec_for
from megatron_ext.evaluation.acceptance import by_context, replay, tally
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.decoding import Sampling
from megatron_ext.target.files import TargetFiles
from tests.support.drafts import random_draft
from tests.support.eagle3_decoder import Eagle3Decoder
from tests.support.paper import paper_config
from tests.support.speculation import speculate
from tests.support.targets import load_target, save_target


@pytest.fixture(
    scope="module", params=[{"taps": [2, 3, 4]}, {"layers": 2, "window": 8, "taps": [1, 5]}], ids=["one layer", "two"]
)
def pair(request, tmp_path_factory):
    """With three tokens in all, a random draft is often right."""
    folder = save_target(
        tmp_path_factory.mktemp("three"), vocab_size=3, eos_token_id=None, sliding_window=5, family="mistral"
    )
    spec = spec_for(TargetFiles(TargetConfig(str(folder))), paper_config(norm_output=True, **request.param))
    if "layers" in request.param:
        torch.manual_seed(6)  # Most deeper ones are too seldom right to show anything.
    return load_target(folder, spec.taps), random_draft(spec)


def test_counts_are_vllms():
    assert tally([0, 3, 1, 0], 3) == {
        "acceptance_length": 2.0,
        "num_draft_tokens": 3,
        "rounds": 4,
        "accepted_per_position": [2, 1, 1],
    }
    assert {span: part["rounds"] for span, part in by_context([(62, [0, 1, 0]), (300, [2])], 3).items()} == {
        "0-63": 2,
        "64-127": 1,
        "256-511": 1,
    }


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("count", [1, 3])
def test_replaying_with_the_training_unroll_gives_the_real_rounds(pair, count, temperature):
    target, draft = pair
    prompts = [torch.randint(3, (length,)).tolist() for length in (1, 7, 3, 12, 5)]
    transcripts = speculate(
        target, Eagle3Decoder(draft, target.embedding, 5), prompts, count, Sampling(30, set(), temperature), range(5)
    )
    assert {accepted for one in transcripts for accepted in one.accepted} >= {0, count}
    for transcript in transcripts:
        assert replay(draft, target.embedding_and_head, transcript, [count, 5])[count] == transcript.accepted


@pytest.mark.slow
def test_sampled_speculation_keeps_the_targets_distribution(pair):
    target, draft = pair
    prompt, draws, temperature = [0, 2, 1], 4000, 0.8
    answers = torch.cartesian_prod(*[torch.arange(3)] * 3)
    logits = target.model(torch.cat([torch.tensor(prompt).expand(27, 3), answers], 1)).logits[:, 2:5]
    expected = draws * (logits / temperature).softmax(-1).gather(2, answers[..., None]).prod(1)[:, 0]
    transcripts = speculate(
        target,
        Eagle3Decoder(draft, target.embedding, draws),
        [prompt] * draws,
        2,
        Sampling(3, set(), temperature),
        range(draws),
    )
    seen = Counter(tuple(transcript.answer) for transcript in transcripts)
    found = torch.tensor([seen[tuple(answer)] for answer in answers.tolist()])
    assert sum(sum(transcript.accepted) for transcript in transcripts) > draws / 10
    assert ((found - expected) ** 2 / expected.clamp(min=1)).sum() < 54.1  # Chi-square, 26 degrees, p = 0.001.
