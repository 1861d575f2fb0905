import multiprocessing
import os
import signal
import time

import numpy as np
import pytest

from megatron_ext.data.config import DataConfig
from megatron_ext.data.corpus import Corpus
from megatron_ext.data.corpus_files import Manifest
from megatron_ext.data.prepare import prepare_corpus
from megatron_ext.data.prompts import read_eval_prompts
from megatron_ext.data.summary import count_seen, summarise
from megatron_ext.data.templating import ChatFormat
from megatron_ext.data.workers import in_workers
from megatron_ext.errors import Interrupted, UserError
from tests.support.targets import VOCAB_SIZE, byte_tokenizer, conversations, write_lines

CHAT = ChatFormat(byte_tokenizer(), DataConfig())


def prepare(path, cache, poll=lambda: None, **settings):
    config = DataConfig(train=str(path), **settings)
    return Corpus(prepare_corpus(config.train_sources(), CHAT, config, cache, poll))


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
    rows += [{"prompt": "q" * 99, "completion": "a"}, {"unknown": 1}]
    corpus = prepare(write_lines(tmp_path / "data.jsonl", rows), tmp_path, max_length=40, on_bad_record="skip")
    text = summarise(
        corpus, corpus.token_counts(VOCAB_SIZE).supervised, np.array(CHAT.tokenizer.encode("a")), CHAT.tokenizer
    )
    assert "2 conversations, 63 tokens, 23 supervised (36.5%)" in text
    assert (
        "max_length: 1; dropped: 1 (no assistant tokens), 1 (prompt fills data.max_length), 1 (broken record)" in text
    )
    assert "data.jsonl, line 5" in text
    assert "covers 91.3%" in text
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


def test_a_bad_record_in_a_worker_names_its_line(tmp_path):
    path = write_lines(tmp_path / "data.jsonl", [*conversations(300), {"input_ids": [9999], "loss_mask": [1]}])
    with pytest.raises(UserError, match="line 301: its tokens go outside"):
        prepare(path, tmp_path)


def test_evaluation_prompts_that_were_trained_on_are_found(tmp_path):
    corpus = prepare(write_lines(tmp_path / "train.jsonl", conversations(9)), tmp_path)
    held = write_lines(tmp_path / "eval.jsonl", [*conversations(2), {"prompt": "new"}])
    assert count_seen(read_eval_prompts(CHAT, DataConfig(eval=str(held)), None), corpus) == 2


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


def test_a_damaged_half_of_a_corpus_is_not_built_on(tmp_path):
    def stop():
        if any(tmp_path.glob("corpus-*/manifest.json")):
            raise Interrupted

    path = write_lines(tmp_path / "data.jsonl", conversations(260))
    with pytest.raises(Interrupted):
        prepare(path, tmp_path, stop)
    DAMAGES["zeroed"](next(tmp_path.glob("corpus-*/tokens.bin")))
    assert prepare(path, tmp_path).manifest == prepare(path, tmp_path / "unbroken").manifest
