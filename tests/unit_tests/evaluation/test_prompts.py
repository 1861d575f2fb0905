import random
from collections import Counter

import numpy as np
import pytest

from megatron_ext.data.chat.rows import Example
from megatron_ext.data.corpus.files import CorpusWriter
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.evaluation.config import EvalConfig
from megatron_ext.evaluation.prompts import Prompt, public_group_names, select
from megatron_ext.evaluation.trained_prompts import TrainedPrompts


def trained_on(rows, folder):
    writer = CorpusWriter(folder)
    for tokens, mask in rows:
        writer.append(Example(np.array(tokens), np.array(mask, bool)), 0, "made-up, line 1")
    writer.finish()
    writer.close()
    return TrainedPrompts.of(Corpus(folder), "0123456789abcdef")


@pytest.mark.parametrize("seed", range(4))
def test_the_hashes_find_exactly_the_tokens_before_an_answer(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ext.data.corpus.stored._BLOCK_TOKENS", 50)
    chance, rows = random.Random(seed), []
    for length in chance.choices(range(3, 12), k=30):
        rows.append((chance.choices(range(3), k=length), [0, 0, *chance.choices([0, 1], k=length - 3), 1]))
    before = {tuple(tokens[:n]) for tokens, mask in rows for n in range(1, len(mask)) if mask[n] > mask[n - 1]}
    trained_on(rows, tmp_path).save(tmp_path / "stored", "a draft")
    trained = TrainedPrompts.load(tmp_path / "stored", "a draft")
    asked = [*before, *(tuple(chance.choices(range(3), k=chance.randint(2, 9))) for _ in range(200))]
    assert [prompt in trained for prompt in asked] == [bool({prompt, prompt[:-1]} & before) for prompt in asked]
    assert (trained.chat_digest, TrainedPrompts.load(tmp_path / "stored", "another")) == ("0123456789abcdef", None)


def test_a_plain_text_is_known_by_its_first_half_even_if_it_was_cut(tmp_path):
    short, long = list(range(9)), list(range(100, 400))
    trained = trained_on([(tokens, [0] + [1] * (len(tokens) - 1)) for tokens in (short, long[:200])], tmp_path)
    found = [prompt in trained for prompt in (short[:5], long[:150], [0, 9], [*long[:100], *short * 5])]
    assert found == [True, True, False, False]


@pytest.mark.parametrize("groups", [["a", "b"] * 256, ["a"] * 300 + ["b"] * 100 + [None] * 40 + ["c"] * 72])
def test_a_sample_keeps_each_groups_share_and_ignores_the_files_order(groups):
    prompts = [Prompt([index], group) for index, group in enumerate(groups)]
    chosen, backwards = (
        select(order, TrainedPrompts.unknown(), "", EvalConfig()).prompts for order in (prompts, prompts[::-1])
    )
    assert Counter(prompt.group for prompt in chosen) == {group: n // 2 for group, n in Counter(groups).items()}
    assert chosen == backwards[::-1]
    for place in range(4):  # No pattern in the file survives into the sample.
        assert sum(prompt.tokens[0] % 4 == place for prompt in chosen) == pytest.approx(64, abs=20)


def test_repeats_count_once():
    prompts = [Prompt([index]) for index in range(8)]
    selection = select(prompts * 30, TrainedPrompts.unknown(), "", EvalConfig())
    assert (selection.prompts, selection.repeats_left_out) == (prompts, 232)


def test_only_plain_labels_are_public():
    labels, others = ["gsm8k", "mt_bench", "self-written"], ["a b", "a/b", "me@host", "sk-4f9a1c77", "x" * 25, "名字"]
    assert [name for group, name in public_group_names(labels + others).items() if name == group] == labels
