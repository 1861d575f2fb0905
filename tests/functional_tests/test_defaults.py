"""The shortest command: its rules, its held-out conversations and its long prompts."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import yaml
from transformers import AutoConfig

from megatron_ext import api
from megatron_ext.config import OPEN_KEYS, RULED_KEYS
from megatron_ext.data.corpus.held_out import read_held_out
from megatron_ext.data.corpus.split import Split, beginnings_of
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.data.reading.messages import Conversation
from megatron_ext.run.resolve import provisional_spec
from megatron_ext.run.session import open_session
from megatron_ext.settings import rules
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, column, draft_difference, evaluate, train, train_on_rank
from tests.support.targets import byte_tokenizer, conversations, save_target, write_lines

QUIET = ["log.every=1", "log.tensorboard=false", "parallel.device=cpu", "eval.max_new_tokens=6"]


@pytest.fixture(scope="module")
def bare(tiny_target, tmp_path_factory):
    data = write_lines(tmp_path_factory.mktemp("bare") / "data.jsonl", conversations(160))
    return [f"target.name={tiny_target}", f"data.train={data}", *QUIET]


@pytest.fixture(scope="module")
def one_epoch(bare, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one epoch")
    return folder, train(*bare, "train.epochs=1", f"output_dir={folder}").evaluation


def settings_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def corpus_of(folder):
    (found,) = folder.glob("cache/corpus-*")
    return Corpus(found)


def is_held_out(row):
    return Split(0.05).holds_out(beginnings_of(Conversation(row["messages"])))


def test_it_is_evaluated_on_conversations_that_it_never_trains_on(one_epoch):
    folder, evaluation = one_epoch
    held_out, rest = ([row for row in conversations(160) if is_held_out(row) is side] for side in (True, False))
    answers = (message["content"] for row in rest for message in row["messages"] if message["role"] == "assistant")
    assert sum(column(folder, "tokens")) == sum(len(answer) + 1 for answer in answers)
    assert (evaluation["prompts"], evaluation["seen_left_out"]) == (len(held_out), 0)
    assert evaluation["training_data_known"]
    assert set(evaluation["by_group"]) == {"even", "odd"}


def test_evaluate_finds_the_runs_held_out_conversations(one_epoch, tiny_target, tmp_path):
    folder = shutil.copytree(one_epoch[0], tmp_path / "run")
    again = evaluate(f"target.name={tiny_target}", f"output_dir={folder}", *QUIET)
    assert (again["prompts"], again["rounds"]) == (one_epoch[1]["prompts"], one_epoch[1]["rounds"])
    with pytest.raises(api.UserError, match="no conversation is held out"):
        evaluate(f"target.name={tiny_target}", f"eval.draft={folder / 'draft'}", f"output_dir={tmp_path}", *QUIET)


def test_a_conversations_calls_stay_on_one_side_as_the_log_grows(bare, tmp_path):
    def calls(count):
        for number, row in enumerate(conversations(count)):
            for end in range(2, len(row["messages"]) + 1, 2):
                yield {"messages": [{"role": "system", "content": f"At {number}:{end}."}, *row["messages"][:end]]}

    sides = {}
    for count in (40, 90):
        log = list(calls(count))
        random.Random(count).shuffle(log)
        data = [f"data.train={write_lines(tmp_path / f'{count}.jsonl', log)}", "data.held_out=0.3"]
        api.prepare_data(api.load_config([*bare, *data, f"output_dir={tmp_path / str(count)}"]))
        for call, source in zip(log, corpus_of(tmp_path / str(count)).sources, strict=True):
            sides.setdefault(call["messages"][1]["content"], set()).add(bool(source < 0))
    assert all(len(side) == 1 for side in sides.values())
    assert 15 < sum(side == {True} for side in sides.values()) < 40


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (conversations(12), "too small to hold"),
        ([next(filter(is_held_out, conversations(160)))] * 9, "0 of 9 would be"),
        ([next(filter(is_held_out, conversations(160)))] * 6, "6 of 6 would be"),
    ],
)
def test_a_corpus_with_none_to_spare_says_so_and_is_trained_on_whole(bare, tmp_path, log, rows, said):
    data = write_lines(tmp_path / "few.jsonl", rows)
    settings = [*bare, f"data.train={data}", "train.epochs=1", f"output_dir={tmp_path}"]
    train(*settings, "train.exit_after_steps=1")
    assert train(*settings).evaluation is None
    assert said in log.text
    answers = (message["content"] for row in rows for message in row["messages"] if message["role"] == "assistant")
    assert sum(column(tmp_path, "tokens")) == sum(len(answer) + 1 for answer in answers)


def test_damaged_held_out_prompts_are_named(one_epoch, tmp_path):
    corpus = shutil.copytree(corpus_of(one_epoch[0]).folder, tmp_path / "corpus")
    (corpus / "held_out.lines").write_bytes((corpus / "held_out.lines").read_bytes().replace(b"1", b"2"))
    with pytest.raises(api.UserError, match=r"held_out\.lines is damaged"):
        list(read_held_out(corpus))


def test_prompts_longer_than_the_training_rows_are_evaluated(bare, tmp_path):
    long = [{"prompt": f"{number} " + "red fish " * 30, "completion": "sea"} for number in range(30)]
    data = write_lines(tmp_path / "mixed.jsonl", [*conversations(40), *long])
    settings = [*bare, f"data.train={data}", "data.max_length=100", "train.max_steps=2", "data.held_out=0.3"]
    assert "256-511" in train(*settings, f"output_dir={tmp_path}").evaluation["by_context"]
    given = [f"data.eval={write_lines(tmp_path / 'long.jsonl', [{'prompt': 'blue ' * 60}])}", f"output_dir={tmp_path}"]
    assert list(evaluate(*settings, *given)["by_context"]) == ["256-511"]


@pytest.mark.parametrize(("longest", "limit"), [(500, 4096), (5000, 8192), (50_000, 32_768)])
def test_the_length_follows_the_corpus(tmp_path, log, longest, limit):
    target = save_target(tmp_path / "target", max_position_embeddings=65_536)
    rows = [{"prompt": str(number), "completion": "x" * (longest if number < 3 else 9)} for number in range(20)]
    train(f"target.name={target}", f"data.train={write_lines(tmp_path / 'data.jsonl', rows)}", "dry_run=true")
    assert f"data.max_length={limit}, from the rule" in log.text


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle3", "dspark", "dflash"])
def test_a_default_run_resumes_exactly_under_other_rules(bare, tmp_path, monkeypatch, method):
    settings = [*bare, f"draft={method}", "train.max_steps=4"]
    train(*settings, f"output_dir={tmp_path / 'unbroken'}")
    train(*settings, f"output_dir={tmp_path / 'run'}", "train.exit_after_steps=2")
    monkeypatch.setattr(rules, "_rule", lambda value, wording: rules.Filled(3, wording))
    train(*bare, f"draft={method}", f"output_dir={tmp_path / 'run'}")
    assert draft_difference(tmp_path / "run", tmp_path / "unbroken") == 0
    assert settings_of(tmp_path / "run")["optimizer"] == settings_of(tmp_path / "unbroken")["optimizer"]


@pytest.mark.slow
def test_a_default_run_is_the_same_under_fsdp_on_two_ranks(bare, tmp_path):
    settings = [*bare, "train.max_steps=3"]
    alone = train(*settings, f"output_dir={tmp_path / 'alone'}")
    on_ranks(2, train_on_rank, [*settings, "parallel=fsdp", f"output_dir={tmp_path / 'sharded'}"])
    assert column(tmp_path / "sharded", "loss") == pytest.approx(column(tmp_path / "alone", "loss"), rel=1e-4)
    assert json.loads((tmp_path / "sharded" / "eval.json").read_text())["prompts"] == alone.evaluation["prompts"]


def test_the_dry_run_shows_each_value_that_the_run_takes_with_its_rule(bare, one_epoch, log):
    train(*bare, "train.epochs=1", "dry_run=true")
    shown = {
        key: yaml.safe_load(value) for key, value in re.findall(r"^ +(\S+)=(\S+), from \w", log.text, re.MULTILINE)
    }
    taken = settings_of(one_epoch[0])
    assert set(OPEN_KEYS) - shown.keys() == {"train.epochs", "eval.max_new_tokens"}
    for key in set(OPEN_KEYS) - {"output_dir", "train.epochs", "eval.max_new_tokens"}:
        section, name = key.split(".")
        assert shown[key] == taken[section][name], key
    assert f"steps: {len(column(one_epoch[0], 'step'))} (" in log.text
    assert re.search(r"time: about [\d.]+ minutes \(start and end", log.text)
    assert "once the target and the data are known" not in log.text


def test_the_users_value_wins_even_if_the_key_showed_it_already(bare, tmp_path):
    config = api.load_config([*bare, f"output_dir={tmp_path}", "train.max_steps=1", "draft.window=null"])
    config.optimizer.lr, config.train.global_batch_size = config.optimizer.lr, config.train.global_batch_size
    api.train(config)
    taken = settings_of(tmp_path)
    assert (taken["optimizer"]["lr"], taken["train"]["global_batch_size"], taken["draft"]["window"]) == (1e-4, 32, None)
    assert "# optimizer.lr is from" not in (tmp_path / "config.yaml").read_text()


@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_at_an_8b_targets_size_the_rules_come_near_what_is_published(tmp_path, log, method):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128_256}
    AutoConfig.for_model("llama", max_position_embeddings=131_072, **sizes).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    train(f"target.name={tmp_path}", f"draft={method}", "generate.num_prompts=50000", "dry_run=true")
    shown = {
        key: yaml.safe_load(value) for key, value in re.findall(r"^ +(\S+)=(\S+), from \w", log.text, re.MULTILINE)
    }
    assert 1e-3 < shown["optimizer.lr"] < 2e-3
    assert 16 <= shown["train.global_batch_size"] <= 128
    assert (shown["draft.depth"], shown["draft.layers"]) == (7, 1 if method == "eagle3" else 5)
    assert shown["draft.vocab_size"] == (40_960 if method == "eagle3" else None)
    assert "no launch line" not in log.text


def test_a_new_draft_has_spread_taps_unless_a_cache_or_a_server_has_the_papers_three(bare, tmp_path):
    def taps(*settings):
        config = api.load_config([*bare, f"output_dir={tmp_path}", *settings])
        with open_session(config) as session:
            return provisional_spec(session).taps

    assert taps() == taps("draft.taps=auto") == [2, 3, 4, 5]
    assert taps("features.server=http://127.0.0.1:1") == [2, 3, 4]
    api.cache_features(api.load_config([*bare, f"output_dir={tmp_path}", "draft.taps=[2,3,4]"]))
    assert (taps(), taps("draft=dspark"), taps("draft.taps=[1,3]")) == ([2, 3, 4], [2, 3, 4, 5], [1, 3])


def test_the_manual_has_a_rule_for_every_key_that_waits_for_one():
    table = (ROOT / "docs" / "defaults.md").read_text()
    assert [key for key in RULED_KEYS if f"`{key}`" not in table] == []


def test_the_asked_share_is_held_out_of_conversations_that_open_alike(bare, tmp_path):
    shot = next(filter(is_held_out, conversations(160)))["messages"][:2]
    rows = [{"messages": [*shot * (n < 700), *row["messages"]]} for n, row in enumerate(conversations(1000))]
    data = write_lines(tmp_path / "few-shot.jsonl", rows)
    api.prepare_data(api.load_config([*bare, f"data.train={data}", f"output_dir={tmp_path}"]))
    corpus = corpus_of(tmp_path)
    lines = np.array([int(corpus.where(row).split()[-1]) for row in np.flatnonzero(corpus.sources < 0)])
    assert (20 <= (lines <= 700).sum() <= 50, 6 <= (lines > 700).sum() <= 25) == (True, True)
