"""What a run settles before it trains: the length of its rows, and which stored run it takes values from."""

import re

import numpy as np
import pytest

from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.corpus.lengths import RowSize, length_that_holds
from tests.support.runs import train
from tests.support.targets import conversations, save_target, write_lines


def planned(log, *settings):
    log.clear()
    train(*settings, "dry_run=true", "parallel.device=cpu")
    return dict(re.findall(r"^ +(\S+)=(\S+), from \w", log.text, re.MULTILINE))


@pytest.mark.parametrize(
    ("long", "count", "limit"),
    [
        ({"prompt": "p" * 5000, "completion": "a" * 1000}, 20, "8192"),
        ({"prompt": "p" * 5000, "completion": "a"}, 20, "8192"),
        ({"prompt": "p", "completion": "a" * 5000}, 1, "8192"),
        ({"prompt": "p" * 5000, "completion": "a"}, 1, "4096"),
        ({"prompt": "p" * 40_000, "completion": "a"}, 1, "4096"),
    ],
    ids=["long chats", "long prompts", "one long answer", "an outlier", "fits no limit"],
)
def test_the_length_follows_tokens_and_not_records(tmp_path, log, long, count, limit):
    target = save_target(tmp_path / "target", max_position_embeddings=65_536)
    short = [{"prompt": f"{number:200}", "completion": "a" * 10} for number in range(3000)]
    data = write_lines(tmp_path / "data.jsonl", [*short, *[long] * count])
    settings = [f"target.name={target}", f"data.train={data}", f"output_dir={tmp_path / 'run'}", "data.held_out=0"]
    assert planned(log, *settings)["data.max_length"] == limit


@pytest.mark.parametrize("seed", range(5))
def test_the_sample_finds_the_length_that_the_whole_corpus_has(tmp_path, seed):
    lengths = np.random.default_rng(seed).lognormal(4, 1.2, 8000).astype(int) + 1
    data = write_lines(tmp_path / "data.jsonl", [{"prompt": "p", "completion": "a" * size} for size in lengths])

    def measure(conversation):
        return [RowSize(*[len(conversation.messages[-1]["content"])] * 2)]

    found = length_that_holds(0.99, [Source(str(data))], DataConfig(), measure, lambda: None)
    assert lengths[lengths <= found].sum() / lengths.sum() == pytest.approx(0.99, abs=0.006)


def test_a_dry_run_takes_stored_values_only_from_a_run_of_its_own_target_and_method(tmp_path, log):
    small = save_target(tmp_path / "small")
    data = [f"data.train={write_lines(tmp_path / 'data.jsonl', conversations(8))}", "data.held_out=0"]
    used, empty = f"output_dir={tmp_path / 'used'}", f"output_dir={tmp_path / 'empty'}"
    stored = ["train.minutes=60", "train.max_steps=1", "draft.intermediate_size=24", "parallel.device=cpu"]
    train(f"target.name={small}", *data, *stored, used)
    assert planned(log, f"target.name={small}", *data, used)["draft.intermediate_size"] == "24"

    def is_planned_afresh(*settings):
        fresh = planned(log, *settings, *data, empty)
        return planned(log, *settings, *data, used) == fresh and "needs another output_dir" in log.text

    assert is_planned_afresh(f"target.name={save_target(tmp_path / 'twin')}")
    assert is_planned_afresh(f"target.name={small}", "draft=dspark")
    assert is_planned_afresh(f"target.name={save_target(small, hidden_size=128)}")
