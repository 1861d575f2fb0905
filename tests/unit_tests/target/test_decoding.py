import math
import random

import pytest
import torch

from megatron_ext.errors import UserError
from megatron_ext.target.decoding import Request, Sampling, completions
from megatron_ext.target.model import Mode
from tests.support.answers import complete
from tests.support.speculation import answer_length
from tests.support.targets import load_target, save_target


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return load_target(save_target(tmp_path_factory.mktemp("llama"), num_hidden_layers=2), [0, 1])


def slow_probabilities(logits, sampling):
    """vLLM's order: temperature, min_p, top_k, and top_p over what is left."""
    odds = {token: math.exp(logit / sampling.temperature) for token, logit in enumerate(logits)}
    ranked = sorted(odds, key=odds.get, reverse=True)
    ranked = [token for token in ranked if odds[token] >= sampling.min_p * odds[ranked[0]]]
    ranked = ranked[: sampling.top_k] if sampling.top_k > 0 else ranked
    kept = []
    while len(kept) < len(ranked) and sum(map(odds.get, kept)) < sampling.top_p * sum(map(odds.get, ranked)):
        kept.append(ranked[len(kept)])
    return [odds[token] / sum(map(odds.get, kept)) if token in kept else 0 for token in odds]


def test_filters_apply_in_vllms_order():
    generator = random.Random(0)
    for _ in range(200):
        settings = {"top_p": [1.0, 0.9, 0.5], "top_k": [-1, 0, 1, 4, 99], "min_p": [0.0, 0.05, 0.4]}
        chosen = {name: generator.choice(values) for name, values in settings.items()}
        sampling = Sampling(1, set(), generator.uniform(0.5, 2), **chosen)
        logits = [generator.gauss(0, 1.5) for _ in range(12)]
        found = sampling.probabilities(torch.tensor([logits], dtype=torch.float64))[0]
        assert found.tolist() == pytest.approx(slow_probabilities(logits, sampling))


def test_the_repetition_penalty_counts_the_prompt_and_the_answer_of_each_row(target):
    prompts = [[5, 9, 9, 200], [7], list(range(100, 130))]
    plain = [
        target.model.generate(torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=1.8, eos_token_id=None)
        for prompt in prompts
    ]
    expected = [tokens[0, -30:].tolist() for tokens in plain]
    sampling = Sampling(30, {expected[0][4]}, repetition_penalty=1.8)  # The first row leaves early.
    answers = complete(target, prompts, sampling, range(3))
    assert answers == [answer[: answer_length(sampling, answer)] for answer in expected]
    assert answers != complete(target, prompts, Sampling(30, sampling.stop_ids), range(3))


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_kept_states_are_those_of_a_second_pass_and_change_no_answer(target, temperature):
    prompts = [[5, 9, 9, 200], [7], list(range(100, 130))]
    free = complete(target, prompts, Sampling(9, set(), temperature), range(3))
    sampling = Sampling(9, {free[0][0], free[2][3]}, temperature)
    requests = [Request(index, prompt, sampling, index, with_states=True) for index, prompt in enumerate(prompts)]
    kept = {done.request.index: done for done in completions(target, requests)}
    answers = [kept[index].tokens for index in range(3)]
    assert answers == [answer[: answer_length(sampling, answer)] for answer in free]
    assert list(kept) == sorted(range(3), key=lambda index: len(answers[index]))
    for index, done in kept.items():
        tokens = torch.tensor(prompts[index] + answers[index])
        torch.testing.assert_close(vars(done.states), vars(target.read(tokens, [len(tokens)])), atol=1e-4, rtol=1e-4)


def test_a_model_that_ignores_its_cache_is_refused(target, monkeypatch):
    def drop_cache(_, args, kwargs):
        return args, {name: value for name, value in kwargs.items() if name not in ("cache", "past_key_values")}

    monkeypatch.setattr(target, "mode", Mode())  # It then needs transformers' own cache.
    with (
        target.model.register_forward_pre_hook(drop_cache, with_kwargs=True),
        pytest.raises(UserError, match="did not fill its KV cache"),
    ):
        complete(target, [[1, 2, 3]], Sampling(4, set()), [0])
