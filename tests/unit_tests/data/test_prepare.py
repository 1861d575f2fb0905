import json
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
from transformers import AutoTokenizer

from megatron_ext.config import Config
from megatron_ext.data.chat.templating import ChatFormat
from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.corpus.files import Manifest
from megatron_ext.data.corpus.prepare import OTHER_MODEL, corpus_folders, prepare_corpus
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.corpus.summary import summarise
from megatron_ext.data.corpus.workers import in_workers
from megatron_ext.data.reading.prompts import read_conversations
from megatron_ext.errors import Interrupted, UserError
from megatron_ext.run.chat import chat_format
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.files import TargetFiles
from tests.support.real_templates import answers_in
from tests.support.runs import ROOT
from tests.support.targets import VOCAB_SIZE, byte_tokenizer, conversations, write_lines

CHAT = ChatFormat(byte_tokenizer(), DataConfig())


def prepare(path, cache, poll=lambda: None, chat=CHAT, **settings):
    config = DataConfig(train=str(path), **settings)
    return Corpus(prepare_corpus(config.train_sources(), chat, config, cache, poll))


def test_workers_and_an_interruption_change_nothing_and_no_work_is_repeated(tmp_path):
    path, polls = write_lines(tmp_path / "data.jsonl", conversations(700)), []

    def stop_once():
        written = [Manifest.read(folder).records for folder in (tmp_path / "broken").glob("corpus-*")]
        if written not in ([0], *polls):  # It is also called while a slow worker is waited for.
            polls.append(written)
            if len(polls) == 1:
                raise Interrupted

    with pytest.raises(Interrupted):
        prepare(path, tmp_path / "broken", stop_once, workers=2)
    with next((tmp_path / "broken").glob("corpus-*/tokens.bin")).open("ab") as torn:
        torn.write(b"what a kill left")
    resumed = prepare(path, tmp_path / "broken", stop_once, workers=2)
    prepare(path, tmp_path / "broken", stop_once)
    assert polls == [[256], [512], [700]]
    assert resumed.manifest == prepare(path, tmp_path / "unbroken", workers=1).manifest
    assert resumed.where(699) == f"{path}, line 700"


def test_the_summary_counts_what_was_cut_and_dropped(tmp_path):
    rows = [{"prompt": "q", "completion": "a\x1b"}, {"prompt": "q", "completion": "a" * 99}, {"prompt": "q"}]
    rows += [{"prompt": "q" * 99, "completion": "a"}, {"unknown": 1}, {"prompt": "q", "completion": "a"}]
    corpus = prepare(write_lines(tmp_path / "data.jsonl", rows), tmp_path, max_length=40, on_bad_record="skip")
    text = summarise(
        corpus, corpus.token_counts(VOCAB_SIZE).supervised, np.array(CHAT.tokenizer.encode("a")), CHAT.tokenizer
    )
    assert "3 conversations, 85 tokens, 25 supervised (29.4%)" in text
    assert (
        "max_length: 1; dropped: 1 (no assistant tokens), 1 (prompt fills data.max_length), 1 (broken record)" in text
    )
    assert "data.jsonl, line 5" in text
    assert "covers 88.0%" in text
    assert text.endswith("assistant\\n[[a\\x1b<|im_end|>]]")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "holds no records"),
        ([{"prompt": "q"}], "generate.prompts"),
        ([{"prompt": "q" * 99, "completion": "a"}], "fills data.max_length"),
        ([{"input_ids": [1, 2], "loss_mask": [0, 0]}], "no assistant's answer"),
    ],
)
def test_no_supervised_tokens_is_an_error_that_says_why(tmp_path, rows, cause):
    with pytest.raises(UserError, match=f"No supervised tokens.*{cause}"):
        prepare(write_lines(tmp_path / "data.jsonl", rows), tmp_path, max_length=40)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ({"prompt": "q" * 99, "completion": "a"}, r"fills data.max_length=40 \(raise it"),
        ({"prompt": "q"}, "no assistant's answer"),
        ({"unknown": 1}, "beginning with .*line 6"),
    ],
)
def test_losing_most_records_is_refused_each_time_with_the_cause(tmp_path, lost, cause):
    path = write_lines(tmp_path / "data.jsonl", [{"prompt": "q", "completion": "a"}] * 5 + [lost] * 95)
    for _ in range(2):
        with pytest.raises(UserError, match=f"95 of 100 records.*{cause}"):
            prepare(path, tmp_path, max_length=40, on_bad_record="skip")


def test_no_row_is_longer_than_the_targets_context(tmp_path):
    path = write_lines(tmp_path / "data.jsonl", [{"prompt": "q", "completion": "a" * 99}])
    chats = [ChatFormat(CHAT.tokenizer, DataConfig(), context_length=length) for length in (None, 50, 10)]
    assert [prepare(path, tmp_path, chat=chat).lengths.tolist() for chat in chats[:2]] == [[120], [50]]
    with pytest.raises(UserError, match="fills the target's context of 10 tokens"):
        prepare(path, tmp_path, chat=chats[2])


def test_a_run_takes_the_context_from_its_target(tiny_target, tmp_path):
    config = Config(output_dir=str(tmp_path), target=TargetConfig(str(tiny_target)))
    path = write_lines(tmp_path / "data.jsonl", [{"prompt": "q", "completion": "a" * 999}])
    assert prepare(path, tmp_path, chat=chat_format(config, TargetFiles(config.target))).lengths.tolist() == [512]


def logged_by(model, text, asked="alias"):
    response = {"model": model, "choices": [{"message": {"role": "assistant", "content": text}}]}
    return {"request": {"model": asked, "messages": [{"role": "user", "content": "q"}]}, "response": response}


@pytest.mark.parametrize(
    "other",
    [
        logged_by("theirs", "no", asked="ours"),
        logged_by(None, "no", asked="theirs"),
        {"prompt": "q", "completion": "no", "model": "theirs"},
        {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "no", "model": "theirs"}]},
        {"prompt": "q", "response": [{"model": "theirs", "choices": [{"delta": {"content": "no"}}]}]},
    ],
)
def test_only_one_models_answers_are_trained_on(tmp_path, other):
    failed = {"request": {"model": "third", "prompt": "q"}, "response": {"error": "down"}}
    rows = [logged_by("ours", "yes"), {"prompt": "q", "response": '{"model": "T"}'}, failed]
    rows += [other | {"id": number} for number in range(9)]
    path = write_lines(tmp_path / "log.jsonl", rows)
    with pytest.raises(UserError, match=r"models: ours \(1 record\), theirs \(9 records\)\. Set data.model"):
        prepare(path, tmp_path)
    corpus = prepare(path, tmp_path, model="ours")
    assert [text for _, text in answers_in(corpus, CHAT.tokenizer)] == ["yes<|im_end|>", '{"model": "T"}<|im_end|>']
    assert corpus.manifest.dropped[OTHER_MODEL] == 10
    assert len(prepare(path, tmp_path, model=["ours", "theirs"])) == 11
    with pytest.raises(UserError, match=r"No answer in the data is by data.model=our\. Its models are ours"):
        prepare(path, tmp_path, model="our")
    assert len(list(read_conversations([Source(str(path))], DataConfig(), CHAT.prompt))) == len(rows)


def test_a_record_of_another_model_need_not_be_usable(tmp_path):
    rows = [logged_by("ours", "yes"), logged_by("theirs", [{"type": "image_url"}])]
    assert len(prepare(write_lines(tmp_path / "log.jsonl", rows), tmp_path, model="ours")) == 1


def test_each_versions_folder_is_found_and_only_the_newest_is_used(tmp_path):
    stored = ROOT / "tests" / "stored"
    sources, config = [Source(str(stored / "v1" / "train.jsonl"))], DataConfig()
    chat = ChatFormat(AutoTokenizer.from_pretrained(stored / "v1" / "target"), config, VOCAB_SIZE)
    folders = corpus_folders(sources, chat, config, tmp_path)
    assert folders[0] == prepare_corpus(sources, chat, config, tmp_path, lambda: None)
    assert [folder.name for folder in folders[1:]] == [
        "corpus-34da6922dc1fe931",
        "corpus-bd6d581139ff1511",
        "corpus-de138cf50e3d20c2",
        "corpus-440ef4734e53d11d",
    ]
    assert Corpus(stored / "v3_tokens").manifest.fingerprint == Corpus(folders[0]).manifest.fingerprint


def test_the_summary_needs_no_source_file(tmp_path):
    path = write_lines(tmp_path / "conversations.jsonl", conversations(2))
    corpus = prepare(path, tmp_path)
    path.unlink()
    counts = corpus.token_counts(VOCAB_SIZE).supervised
    assert "2 conversations" in summarise(corpus, counts, None, CHAT.tokenizer, [Source(str(path))])


def test_a_bad_record_in_a_worker_names_its_line(tmp_path):
    path = write_lines(tmp_path / "data.jsonl", [*conversations(300), {"input_ids": [9999], "loss_mask": [1]}])
    with pytest.raises(UserError, match="line 301: its tokens go outside"):
        prepare(path, tmp_path)


@pytest.mark.parametrize("while_sending", [False, True])
def test_a_killed_worker_ends_the_work_with_one_line(while_sending):
    def work(block):
        if block == 1:
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        time.sleep(0.5 * (block == 0 or not while_sending))
        return bytes(10_000_000)

    before = multiprocessing.active_children()
    with pytest.raises(UserError, match="worker died with status -9"):
        list(in_workers(work, range(5), 2, lambda: None))
    assert set(multiprocessing.active_children()) <= set(before)


def test_a_stuck_worker_does_not_hold_up_a_stop():
    def stop():
        raise Interrupted

    with pytest.raises(Interrupted):
        list(in_workers(time.sleep, [10_000], 1, stop))


DAMAGES = {
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "gone": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["tokens.bin", "mask.bin", "rows.bin", "manifest.json"])
def test_a_damaged_corpus_is_made_again(tmp_path, log, name, damage):
    path = write_lines(tmp_path / "data.jsonl", conversations(5))
    manifest = prepare(path, tmp_path).manifest
    (folder,) = tmp_path.glob("corpus-*")
    whole = {file: file.read_bytes() for file in folder.iterdir()}
    DAMAGES[damage](folder / name)
    assert prepare(path, tmp_path).manifest == manifest
    assert {file: file.read_bytes() for file in folder.iterdir()} == whole
    assert f"{name} is damaged" in log.text or (name, damage) == ("manifest.json", "gone")


def test_a_manifest_that_has_lost_its_checksum_is_not_believed(tmp_path, log):
    path = write_lines(tmp_path / "data.jsonl", conversations(5))
    corpus = prepare(path, tmp_path)
    (corpus.folder / "manifest.json").write_text(json.dumps(vars(corpus.manifest) | {"fingerprint": "another"}))
    assert prepare(path, tmp_path).manifest == corpus.manifest
    assert "manifest.json is damaged" in log.text


def test_a_damaged_half_of_a_corpus_is_not_built_on(tmp_path):
    def stop():
        if any(tmp_path.glob("corpus-*/manifest.json")):
            raise Interrupted

    path = write_lines(tmp_path / "data.jsonl", conversations(260))
    with pytest.raises(Interrupted):
        prepare(path, tmp_path, stop)
    DAMAGES["zeroed"](next(tmp_path.glob("corpus-*/tokens.bin")))
    assert prepare(path, tmp_path).manifest == prepare(path, tmp_path / "unbroken").manifest
