"""Continuous batching, against the model's own code on one request at a time."""

import random

import pytest
import torch

from megatron_ext.errors import UserError
from megatron_ext.kernels.paged_attention import PAGE
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.decoding import Capacity, Decoding, Request, Sampling, Scheduler, choose_decoding, paged, pages
from megatron_ext.target.decoding.capacity import Demand, fit_capacity
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.memory import TargetMemory
from tests.support.drafts import relative_error
from tests.support.targets import LINEAR_ATTENTION, load_target, save_target

FAMILIES = {
    "llama": {"num_hidden_layers": 2},
    "gpt_oss": {"num_hidden_layers": 2},
    "qwen3_5_text": {**LINEAR_ATTENTION, "num_hidden_layers": 2},
}
PAGED = Decoding(paged=True)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load_target(save_target(tmp_path_factory.mktemp("llama"), num_hidden_layers=1), [0])


def random_requests(generator, count):
    requests = []
    for index in range(count):
        prompt = generator.choices(range(256), k=generator.choice([1, 3, 20, PAGE - 5, PAGE - 1, PAGE]))
        choices = {"temperature": generator.choice([0, 1]), "repetition_penalty": generator.choice([1, 1.5])}
        sampling = Sampling(generator.randint(1, 12), set(generator.sample(range(256), 8)), **choices)
        requests.append(Request(index, prompt, sampling, index, (), generator.random() < 0.7, generator.choice([0, 2])))
    return requests


def alone(target, request):
    """Reads the whole text again for each token."""
    tokens, sampling, generator = list(request.prompt), request.sampling, torch.Generator().manual_seed(request.seed)
    answer = None
    while answer is None or len(tokens) < len(request.prompt) + len(answer) + request.beyond:
        logits = target.head.logits(target.read(torch.tensor(tokens), [len(tokens)]).final[None, -1:])
        seen = torch.zeros_like(logits, dtype=torch.bool).index_fill(2, torch.tensor(tokens), True)
        tokens.append(int(sampling.choose(logits, [generator], seen)))
        written = tokens[len(request.prompt) :]
        if answer is None and (written[-1] in sampling.stop_ids or len(written) == sampling.max_new_tokens):
            answer = written
    return answer, tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_no_answer_depends_on_the_slots_the_cache_or_the_decoder(tmp_path, monkeypatch, family):
    monkeypatch.setattr(paged, "_HEADROOM", 0)  # So that a small cache must preempt.
    target = load_target(save_target(tmp_path, family, **FAMILIES[family]), [1])
    requests = random_requests(random.Random(0), 14)
    expected = [alone(target, request) for request in requests]
    for decoding, slots, cached_pages in [(PAGED, 3, 30), (PAGED, 5, 4), (Decoding(), 4, 30)]:
        runner = decoding.runner(target, Capacity(slots, cached_pages * PAGE, 2 * PAGE))
        scheduler = Scheduler(runner)
        answers = {done.request.index: done for done in scheduler.run(requests)}
        assert bool(scheduler.preemptions) == (cached_pages == 4)
        assert not decoding.paged or runner.pages.free == cached_pages
        for request, (answer, tokens) in zip(requests, expected, strict=True):
            done = answers[request.index]
            assert (done.tokens, [*request.prompt, *done.tokens, *done.beyond]) == (answer, tokens)
            assert (done.states is not None) == request.with_states
            if done.states:
                read = target.read(torch.tensor(tokens), [len(tokens)])
                assert relative_error(done.states.aux_hidden_states, read.aux_hidden_states) < 1e-4
                assert relative_error(done.states.final, read.final) < 1e-4


def test_a_new_prompt_takes_a_free_slot_at_once_and_prompts_are_read_in_groups(llama, monkeypatch):
    lengths, slots = random.Random(0).choices(range(3, 40), k=200), 16
    runner, sizes, groups = PAGED.runner(llama, Capacity(slots, 40 * PAGE, PAGE)), [], []
    step, prefill = runner.step, runner.prefill
    monkeypatch.setattr(runner, "step", lambda streams: sizes.append(len(streams)) or step(streams))
    monkeypatch.setattr(runner, "prefill", lambda streams: groups.append(len(streams)) or prefill(streams))
    scheduler = Scheduler(runner)
    answers = list(scheduler.run(Request(index, [1, 2], Sampling(n, ()), 0) for index, n in enumerate(lengths)))
    assert sorted(len(done.tokens) for done in answers) == sorted(lengths)
    assert sizes == sorted(sizes, reverse=True)  # It is full until no prompt is left.
    assert groups == [8] * 25
    assert scheduler.occupancy == sum(sizes) / (len(sizes) * slots) > 0.9


def test_requests_are_drawn_as_needed_and_may_be_submitted_meanwhile(llama):
    scheduler, drawn = Scheduler(PAGED.runner(llama, Capacity(2, 8 * PAGE, PAGE))), []
    requests = (drawn.append(index) or Request(index, [5], Sampling(3, ()), 0) for index in range(9))
    finished = []
    for done in scheduler.run(requests):
        finished.append(done.request.index)
        assert len(drawn) <= len(finished) + 3
        if done.request.index == 8:
            scheduler.submit(Request(9, [5], Sampling(3, ()), 0))
    assert sorted(finished) == list(range(10))


@pytest.mark.parametrize(("prompt", "named"), [(PAGE + 1, "data.max_length"), (PAGE - 1, "generate.max_new_tokens")])
def test_what_the_cache_cannot_hold_is_refused(llama, prompt, named):
    with pytest.raises(UserError, match=rf"the 64 .*{named}"):
        list(
            Scheduler(PAGED.runner(llama, Capacity(2, PAGE, 4 * PAGE))).run(
                [Request(0, [1] * prompt, Sampling(9, ()), 0)]
            )
        )


def test_a_wrong_paged_cache_is_noticed_and_the_padded_decoder_runs(llama, monkeypatch, log):
    assert choose_decoding(llama, 100).paged
    monkeypatch.setattr(pages._Visible, "_first_before", lambda _, last: last)
    assert not choose_decoding(llama, 100).paged
    assert "can't use the paged KV cache" in log.text


def test_rows_whose_rope_depends_on_the_longest_are_not_batched_continuously(tmp_path):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 100}
    target = load_target(save_target(tmp_path, num_hidden_layers=1, **rope), [])
    assert (choose_decoding(target, 100).paged, choose_decoding(target, 101).paged) == (True, False)


def test_the_capacity_follows_the_free_memory(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
    folder = save_target(tmp_path, "qwen3", num_hidden_layers=1)
    config = TargetFiles(TargetConfig(str(folder))).config
    config.update(sizes | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128})
    config.layer_types = ["full_attention"] * 36
    config.save_pretrained(folder)
    memory = TargetMemory(TargetFiles(TargetConfig(str(folder))), "cuda")
    decoding, demand = Decoding(True, True, memory.cached_token()), Demand(2000, 4096, 7096, None)
    roomy, tight = (fit_capacity(decoding, memory, 0, demand, gigabytes * 10**9) for gigabytes in (65, 6))
    assert (roomy.slots, tight.slots) == (256, 21)
    assert 0.75 * 65e9 < roomy.tokens * memory.cached_token() < 0.85 * 65e9
    assert fit_capacity(decoding, memory, 0, Demand(2000, 4096, 7096, 40), 6 * 10**9).slots == 40
    few = fit_capacity(decoding, memory, 0, Demand(3, 10, 20, None), 65 * 10**9)
    assert (few.slots, few.tokens < 1000) == (3, True)
    with pytest.raises(UserError, match=r"generate\.batch_size"):
        fit_capacity(decoding, memory, 0, Demand(2000, 4096, 7096, 2000), 6 * 10**9)
