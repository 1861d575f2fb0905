"""From acceptance to advice: the gain by load, where it ends, what is free, and what a measurement changes."""

import json
import shlex
from collections import Counter
from dataclasses import replace

import pytest

from megatron_ext.eagle3.method import Eagle3
from megatron_ext.evaluation.advice import advice_from, estimated_advice
from megatron_ext.evaluation.answers import Answer
from megatron_ext.evaluation.estimate import Chain, Estimator, Proposer, fewest_draft_tokens, lookup_proposer
from megatron_ext.evaluation.prompts import Prompt
from megatron_ext.evaluation.summary import Summary
from megatron_ext.files import read_json
from megatron_ext.hardware.rates import Rates
from megatron_ext.hardware.roofline import ModelShape
from megatron_ext.hardware.rounds import DraftShape, Load
from megatron_ext.publishing.advice import Advice, Gain
from megatron_ext.publishing.card import ModelCard
from megatron_ext.publishing.launch_lines import sglang_line, with_schedule
from megatron_ext.target.served import ServedTarget
from tests.support.drafts import SPEC
from tests.support.runs import ROOT

TARGET = ModelShape(layers=1, dense=10**9, head=0, attention=())
ESTIMATOR = Estimator(TARGET, Rates("card", 1e12, 1e14, 1e14, 0), 1, "cuda", Load(12, 1, 10**6))
"""A pass is bound by memory up to 100 tokens."""
QWEN = ServedTarget("Qwen/Qwen3-8B", architecture="Qwen3ForCausalLM")


def proposer(*lengths, share=0.05):
    shape = DraftShape(replace(TARGET, dense=round(share * TARGET.dense)))
    return Proposer(shape, [Chain(count, count, [], length) for count, length in enumerate(lengths, 1)])


def serving(**free):
    return ESTIMATOR.serving(proposer(1.6, 2.0, 2.2), free)


def card_with(advice):
    return ModelCard(Eagle3(), SPEC, QWEN, "data", 5, advice=advice)


@pytest.mark.parametrize(
    ("speed_ups", "count"), [([1.2, 1.4, 1.3], 2), ([1.39, 1.4], 1), ([1.04, 0.9], None), ([1.04, 1.05], 2)]
)
def test_the_fewest_draft_tokens_that_are_nearly_best_are_chosen(speed_ups, count):
    assert fewest_draft_tokens(speed_ups) == count


def test_the_draft_stops_paying_where_arithmetic_eats_its_gain():
    advice = estimated_advice(serving())
    # With one draft token, n requests take 2 n / 100 x 1.05 plain steps for 1.6 tokens. That gains 5% up to n = 72.
    assert advice.limit() == ["The draft is estimated to stop paying at 73 requests."]
    assert [(gain.concurrency, gain.count) for gain in advice.shown] == [(1, 3), (8, 3), (12, 3), (32, 2), (128, None)]
    assert advice.gain.speed_up == pytest.approx(2.2 / 1.15, rel=1e-4)
    assert advice.schedule == [(1, 16, 3), (17, 32, 2), (33, 72, 1), (73, 512, 0)]


def test_both_engines_lines_follow_the_schedule():
    vllm, sglang, tensorrt_llm = card_with(estimated_advice(serving())).serving()
    settings = json.loads(shlex.split(vllm)[-1])
    assert settings["num_speculative_tokens"] == 3
    assert settings["num_speculative_tokens_per_batch_size"] == [[1, 16, 3], [17, 32, 2], [33, 72, 1], [73, 512, 0]]
    steps = {load: entry["candidate_steps"] for load, entry in json.loads(shlex.split(sglang)[2]).items()}
    assert steps == {"1": [3], "17": [2], "33": [1], "73": [0]}
    assert tensorrt_llm == Eagle3().serve_commands(SPEC, QWEN, "/path/to/draft", 3)[2]
    block = sglang_line(QWEN, {"algorithm": "DFLASH"})  # SGLang would ignore the setting.
    assert with_schedule(block, [(1, 1, 3), (2, 8, 1)]) == block


def test_lookup_verifies_only_what_it_finds():
    answer = Answer(Prompt([1, 2, 3, 4]), [9, 1, 2, 3, 4, 8], [], {2: []})
    (chain,) = lookup_proposer([answer]).chains
    assert (chain.accepted, chain.proposed, chain.acceptance_length) == ([[0, 0, 2]], 2 / 3, 1 + 2 / 3)


@pytest.mark.parametrize(("name", "title"), [("ngram", "N-gram lookup"), ("mtp", "The target's own MTP head")])
def test_what_is_free_and_faster_is_said_first_even_if_it_accepts_less(name, title):
    card = card_with(estimated_advice(serving(**{name: proposer(1.6, 2.0, 2.1, share=0.01)})))
    assert not card.is_recommended
    assert card.text().partition("# EAGLE-3 draft\n\n")[2].startswith(f"{title} needs no training")
    assert json.loads(shlex.split(card.advice.free.flag)[1])["method"] == name
    ahead = card_with(estimated_advice(serving(**{name: proposer(1.5, share=0)})))
    assert ahead.is_recommended
    assert (
        ahead.verdict()[-1]
        == f"{title} needs no training, but is slower: an estimated 1.50x against the draft's 1.91x."
    )


def test_measurements_replace_the_estimate_at_their_loads():
    speedup = read_json(ROOT / "tests" / "stored" / "speedup-v1.json")
    advice = advice_from({"serving": serving()}, speedup)  # The estimate is for a GPU, and the measurement of a CPU.
    assert [(gain.concurrency, gain.count, round(gain.speed_up, 2)) for gain in advice.gains] == [
        (1, 1, 1.34),
        (8, 1, 1.17),
    ]
    advice = advice_from({"serving": serving() | {"device_type": "cpu"}}, speedup)
    assert (advice.gain.concurrency, advice.gain.found) == (8, "measured")
    assert advice.schedule == [(1, 72, 1), (73, 512, 0)]

    speedup["recommended"][1]["num_draft_tokens"] = None
    advice = advice_from({"serving": serving()}, speedup)
    assert (advice.recommends, advice.schedule) == (False, [(1, 1, 1), (2, 8, 0)])
    assert advice.limit() == ["The draft is measured to stop paying between 1 and 8 requests."]


def test_an_earlier_releases_evaluation_still_gives_its_advice():
    rows = [{"temperature": 0, "num_draft_tokens": n, "estimated_speed_up": x} for n, x in [(1, 1.2), (2, 1.3)]]
    advice = advice_from({"by_chain_length": rows}, None)
    assert (advice.gain.concurrency, advice.schedule) == (1, [(1, 1, 2)])


def test_the_hours_are_won_back_by_the_time_that_the_draft_saves():
    advice = Advice((Gain(8, 3, 2.0, "estimated", "h100", "cuda", plain_device_s=1e-3),), 8)
    spent, payback = Summary.of(card_with(advice), None, {"cuda": Counter(train=7.5, generate=2.5)}).cost
    assert spent == "This run's commands took 10 GPU-hours (train 7.5, generate 2.5)."
    assert "after about 72 million served answer tokens" in payback
    assert len(Summary.of(card_with(advice), None, {"cpu": Counter(train=1)}).cost) == 1
    assert Summary.of(card_with(advice), None, {"cuda": Counter(evaluate=1)}).cost == []
