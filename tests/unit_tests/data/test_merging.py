"""Logged calls become one row for each conversation, and rows find the prefixes that they share."""

import base64
import hashlib
import os
import random
from contextlib import closing

import numpy as np
import pytest

from megatron_ext.data.chat.images import Image
from megatron_ext.data.chat.rows import Example
from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.config import DataConfig
from megatron_ext.data.corpus import finishing, prepare
from megatron_ext.data.corpus.files import CorpusWriter
from megatron_ext.data.corpus.held_out import read_held_out
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.corpus.summary import summarise
from megatron_ext.data.reading.records import Record
from megatron_ext.data.reading.shapes import parse
from megatron_ext.errors import Interrupted
from megatron_ext.files import DamagedFile
from tests.support.logs import SYSTEM, call, chat_calls
from tests.support.real_templates import answers_in, assistant, chat_for, tokenizer_for, user
from tests.support.targets import VOCAB_SIZE, byte_tokenizer, write_lines

CHAT = ChatFormat(byte_tokenizer(), DataConfig())
QWEN3 = ChatFormat(tokenizer_for("qwen3"), DataConfig(template_args={"enable_thinking": False}))
"""It drops the empty think block from earlier turns."""


def prepared(folder, *files, chat=CHAT, weights=(1, 1), poll=lambda: None, **settings):
    paths = [write_lines(folder / f"{number}.jsonl", records) for number, records in enumerate(files)]
    train = [{"path": str(path), "weight": weight} for path, weight in zip(paths, weights, strict=False)]
    config = DataConfig(train=train, workers=1, **settings)
    return Corpus(prepare.prepare_corpus(config.train_sources(), chat, config, folder / "cache", poll))


def answers(rows, chat=CHAT):
    return sorted((tuple(prompt), text) for prompt, text in answers_in(rows, chat.tokenizer))


def distinct_answers(records, chat=CHAT, max_length=4096):
    """From each record by itself."""
    rows = (chat.encode(parse(Record("a test, line 1", record), set()), max_length) for record in records)
    return sorted({answer for own in rows for answer in answers(own, chat)})


def as_transcript(record):
    return {"messages": [*record["request"]["messages"], record["response"]["choices"][0]["message"]]}


def test_a_chats_calls_become_one_row_in_any_order_and_across_files(tmp_path):
    calls = chat_calls(5, turns=8)
    corpus = prepared(tmp_path, calls[::2], calls[1::2])
    assert (len(corpus), corpus.manifest.records, corpus.manifest.merged) == (5, 40, 35)
    assert answers(corpus) == distinct_answers(calls)
    summary = summarise(corpus, corpus.token_counts(VOCAB_SIZE).supervised, None, CHAT.tokenizer)
    assert "merged: 35 calls" in summary
    assert f"shared: {4 * 192} tokens" in summary


@pytest.mark.parametrize("seed", range(12))
def test_each_answer_is_trained_on_once_after_its_own_prompt(tmp_path, seed):
    """With retries, forks, calls that are missing or logged twice, whole transcripts, and rows that are cut."""
    generator = random.Random(seed)
    chat = [CHAT, QWEN3, chat_for("llama3_1")][seed % 3]
    calls = chat_calls(4, turns=5, seed=seed, retries=0.4)
    if seed % 4 == 0:
        calls = list(map(as_transcript, calls))
    elif seed % 4 == 1:
        calls += list(map(as_transcript, calls))
    else:
        calls = generator.sample(calls, len(calls) - 4)
    calls += generator.sample([one for one in calls if len(one.get("messages", "long")) > 3], 6)
    max_length = generator.choice([4096, 400, 401])
    corpus = prepared(tmp_path, calls, chat=chat, max_length=max_length)
    expected = distinct_answers(calls, chat, max_length)
    assert answers(corpus, chat) == expected
    assert corpus.manifest.repeated_tokens > 0


def test_an_answer_that_was_cut_off_stays_apart_from_the_retry_that_goes_on(tmp_path):
    asked = [user("q")]
    calls = [
        call(asked, "the se", "length"),
        call(asked, "the sea"),
        call([*asked, assistant("the sea"), user("r")], "s"),
    ]
    corpus = prepared(tmp_path, calls)
    assert (len(corpus), answers(corpus)) == (2, distinct_answers(calls))


def test_answers_that_would_touch_stay_apart(tmp_path):
    rows = [
        {"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]},
        {"input_ids": [1, 2, 3, 4, 5], "loss_mask": [0, 0, 0, 1, 1]},
    ]
    assert answers(prepared(tmp_path, rows)) == distinct_answers(rows)


def test_a_data_set_keeps_its_repeats_and_its_examples_of_answers(tmp_path):
    shots = [user("1 + 1"), assistant("2")]
    rows = [{"messages": [*shots, user(question), assistant("4")]} for question in ("2 + 2", "1 + 3", "1 + 3")]
    corpus = prepared(tmp_path, [*rows, *[{"prompt": "a", "response": "b"}] * 2])
    assert (len(corpus), len(answers(corpus)), corpus.manifest.merged) == (5, 8, 0)


@pytest.mark.parametrize(
    "record",
    [
        call([user("q")], "a"),
        {"messages": [user("q")], "response": "a"},
        {"prompt": "q", "response": {"choices": [{"text": "a"}]}},
    ],
)
def test_a_call_that_was_logged_twice_counts_once(tmp_path, record):
    assert len(prepared(tmp_path, [record] * 3)) == 1


def test_calls_that_only_say_the_same_each_count(tmp_path):
    asked = [user("hi")]
    greetings = [call(asked, "hello") | {"id": number} for number in (1, 2, 3, 2, 1)]
    later = [call([*asked, assistant("hello"), user(word)], "yes") for word in ("red", "blue")]
    texts = [text for _, text in answers(prepared(tmp_path, [*later, *greetings]))]
    assert sorted(texts) == ["hello<|im_end|>"] * 3 + ["yes<|im_end|>"] * 2


def test_sources_of_unlike_weights_stay_apart(tmp_path):
    first, second = sorted(chat_calls(1, turns=2), key=lambda record: len(record["request"]["messages"]))
    assert len(prepared(tmp_path, [first], [second], weights=(2, 2))) == 1
    corpus = prepared(tmp_path, [first], [second], weights=(1, 3))
    assert [answers([row]) for row in corpus] == [distinct_answers([first]), distinct_answers([second])]
    assert corpus.sources.tolist() == [0, 1]


def test_what_is_held_out_stays_so_with_a_prompt_for_each_call(tmp_path):
    corpus = prepared(tmp_path, chat_calls(12), held_out=0.4)
    held_out = [corpus[row] for row in np.flatnonzero(corpus.sources < 0)]
    assert (len(corpus), corpus.manifest.held_out_fraction) == (12, 0.4)
    assert 0 < len(held_out) < 12
    prompts = sorted(tuple(prompt.tokens) for prompt in read_held_out(corpus.folder))
    assert prompts == [prompt for prompt, _ in answers(held_out)]


def test_a_stop_anywhere_in_merging_changes_nothing_and_nothing_is_tokenised_again(tmp_path, monkeypatch):
    calls, finish, polls = chat_calls(3), prepare.finish_corpus, []
    monkeypatch.setattr(finishing, "_ROWS_BETWEEN_POLLS", 4)

    def stop_later_each_time(writer, folder, groups, _):
        monkeypatch.setattr(CHAT, "encode", None)
        polls.append(0)

        def poll():
            polls[-1] += 1
            if polls[-1] == len(polls):
                raise Interrupted

        finish(writer, folder, groups, poll)

    expected = prepared(tmp_path, calls).manifest
    (tmp_path / "cache").rename(tmp_path / "unbroken")
    monkeypatch.setattr(prepare, "finish_corpus", stop_later_each_time)
    for _ in range(6):
        with pytest.raises(Interrupted):
            prepared(tmp_path, calls)
    assert prepared(tmp_path, calls).manifest == expected
    assert not list((tmp_path / "cache").glob(".*"))


def finished(folder, examples):
    with closing(CorpusWriter(folder)) as writer:
        for number, example in enumerate(examples):
            writer.append(example, 0, f"row {number}")
        finishing.finish_corpus(writer, folder, [0], lambda: None)
    return Corpus(folder)


def row(tokens, answer=3, images=()):
    return Example(np.array(tokens, np.int32), np.arange(len(tokens)) >= len(tokens) - answer, images)


def test_rows_merge_only_if_their_images_are_equal_and_then_share_nothing(tmp_path):
    red, blue = (
        (Image(hashlib.sha256(data).hexdigest(), 80, 4, f"data:image/png;base64,{base64.b64encode(data).decode()}"),)
        for data in (b"red", b"blue")
    )
    tokens = list(range(120))
    rows = [row(tokens[:100], images=red), row(tokens[:110], images=blue), row(tokens, images=red), row(tokens)]
    corpus = finished(tmp_path / "corpus", rows)
    found = [([image.read() for image in one.images], one.mask.sum()) for one in corpus]
    assert found == [([b"blue"], 3), ([b"red"], 6), ([], 3)]
    assert not corpus.prefixes.shared.any()


@pytest.mark.parametrize("seed", range(5))
def test_a_row_borrows_all_whole_blocks_that_it_can_and_gets_its_own_tokens_back(tmp_path, seed):
    generator, texts = random.Random(seed), [[]]
    for _ in range(40):
        earlier = generator.choice(texts)
        kept = generator.choice([len(earlier), generator.randint(0, len(earlier))])
        texts.append(earlier[:kept] + [generator.randrange(3) for _ in range(generator.randint(30, 120))])
    corpus = finished(tmp_path / "corpus", [row(text, generator.randint(1, 29)) for text in texts[1:]])
    rows, prefixes, earlier = list(corpus), corpus.prefixes, []
    for index in sorted(range(len(rows)), key=lambda index: rows[index].mask.argmax() // 16):
        tokens, prompt = rows[index].tokens.tolist(), rows[index].mask.argmax()
        common = max((len(os.path.commonprefix([tokens[:prompt], other])) for other in earlier), default=0)  # noqa: RUF071
        assert prefixes.shared[index] == (common // 16 * 16 if common >= 64 else 0)
        pieces = prefixes.pieces(index)
        assert all(start == prefixes.shared[owner] for owner, start, _ in pieces)
        assert [token for owner, start, stop in pieces for token in rows[owner].tokens[start:stop]] == tokens
        earlier.append(tokens)
    places = prefixes.entries["place"]
    assert sorted(places) == list(range(len(rows)))
    users = {}
    for index in range(len(rows)):
        for owner, start, stop in prefixes.pieces(index):
            assert 0 <= places[index] - places[owner] < prefixes.entries["users"][owner]
            for position in range(start, stop):
                users[owner, position] = users.get((owner, position), 0) + 1
    kept = prefixes.most_used(150)
    chosen = [
        users[owner, position] for owner, stop in kept.items() for position in range(prefixes.shared[owner], stop)
    ]
    assert sorted(chosen) == sorted(count for count in users.values() if count >= 3)[-150:]


def test_calls_whose_history_is_rewritten_stay_apart_and_share_it(tmp_path):
    chat = QWEN3
    corpus = prepared(tmp_path, chat_calls(1, turns=8), chat=chat)
    assert len(corpus) == 8
    owned = corpus.manifest.tokens - corpus.manifest.shared_tokens
    assert owned < corpus.lengths.max() + corpus.supervised.sum() + 8 * 16
    assert corpus.lengths.min() > len(SYSTEM)


def test_damaged_prefixes_are_named_and_found_again(tmp_path, log):
    corpus = prepared(tmp_path, chat_calls(3))
    (corpus.folder / "prefixes.bin").write_bytes(bytes(48))
    with pytest.raises(DamagedFile, match=r"prefixes\.bin"):
        Corpus(corpus.folder)
    assert prepared(tmp_path, chat_calls(3)).manifest == corpus.manifest
    assert "prefixes.bin is damaged" in log.text
