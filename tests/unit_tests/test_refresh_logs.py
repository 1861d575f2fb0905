"""Each record of a set of logs is read once, whatever becomes of its file."""

import gzip
import json
import random

import pytest

from megatron_ext.data.config import ImageRules, Source
from megatron_ext.data.corpus.split import Split
from megatron_ext.data.reading.calls import read_call
from megatron_ext.data.reading.records import BadRecord, Record
from megatron_ext.errors import UserError
from megatron_ext.refresh.log_files import log_files
from megatron_ext.refresh.logs import Logs
from megatron_ext.refresh.samples import Sample, Sampler, read_calls


def unread(folder, marks):
    logs = Logs(marks, ours=[])
    return [record.value for record in logs.unread(Source(str(folder)), 1000)], logs.marks


@pytest.mark.parametrize("seed", range(20))
def test_each_record_is_read_once_under_any_rotation(tmp_path, seed):
    generator, live = random.Random(seed), tmp_path / "calls.jsonl"
    marks, written, found, rotations = [], 0, [], 0
    live.touch()
    for _ in range(40):
        match generator.choice(["append", "append", "rename", "copy", "compress", "refresh"]):
            case "append":
                with live.open("a") as file:
                    file.write(json.dumps({"n": written}) + "\n")
                written += 1
            case "rename" | "copy" as how:
                rotations += 1
                rotated = tmp_path / f"calls.jsonl{generator.choice('.-')}{rotations}"
                live.rename(rotated) if how == "rename" else rotated.write_bytes(live.read_bytes())
                live.write_text("")
            case "compress":
                for path in tmp_path.glob("calls.jsonl?*[0-9]"):
                    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
                    path.unlink()
            case "refresh":
                values, marks = unread(tmp_path, marks)
                found += values
                if old := sorted(tmp_path.glob("*.gz"))[: generator.randrange(2)]:
                    old[0].unlink()
    found += unread(tmp_path, marks)[0]
    assert sorted(value["n"] for value in found) == list(range(written))


def test_a_half_written_line_is_read_once_it_is_whole(tmp_path):
    (log := tmp_path / "calls.log").write_text('{"n": 0}\n{"n": ')
    (first, half), marks = unread(tmp_path, [])
    assert (first, type(half), unread(tmp_path, marks)[0]) == ({"n": 0}, BadRecord, [])
    with log.open("a") as file:
        file.write("1}\n")
    assert unread(tmp_path, marks)[0] == [{"n": 1}]


def test_a_file_that_begins_alike_and_goes_on_otherwise_is_new_and_so_is_more_garbage(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 0}\n{"n": 1}\n')
    (tmp_path / "bad.jsonl").write_text("garbage\n")
    marks = unread(tmp_path, [])[1]
    (tmp_path / "b.jsonl").write_text('{"n": 0}\n{"n": 2}\n')
    (tmp_path / "worse.jsonl.gz").write_text("garbage\n")
    *values, broken = unread(tmp_path, marks)[0]
    assert (values, "worse.jsonl.gz can't be read" in str(broken)) == ([{"n": 0}, {"n": 2}], True)


def test_which_files_are_logs(tmp_path):
    logs = ["a.JSONL", "pod/b.jsonl.2.gz", "c.log-20260131", "d.parquet"]
    for name in [*logs, "README.md", ".a.jsonl.swp", ".git/e.json", "home/text/f.jsonl", "g.jsonl.tmp"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert log_files(Source(str(tmp_path)), [tmp_path / "home"]).files == sorted(tmp_path / name for name in logs)
    assert log_files(Source(f"{tmp_path}/*.csv"), []).files == []
    with pytest.raises(UserError, match="There are no logs at"):
        log_files(Source(f"{tmp_path}/typo/*.jsonl"), [])


ASKED = {"messages": [{"role": "user", "content": "hi"}]}
REPLY = {"choices": [{"message": {"role": "assistant", "content": "ho"}}]}


@pytest.mark.parametrize(
    ("value", "temperature"),
    [
        ({"request": ASKED | {"temperature": 0.7}, "response": REPLY}, 0.7),
        ({"request": json.dumps(ASKED | {"temperature": 0}), "response": REPLY}, 0),
        ({"request": ASKED | {"temperature": None}, "response": REPLY}, 0.6),
        ({**ASKED, "response": REPLY}, 0.6),
        ({"prompt": "hi", "completion": "ho", "Temperature": " 0.25"}, 0.25),
        ({"prompt": "hi", "completion": "ho"}, None),
    ],
)
def test_a_calls_temperature(value, temperature):
    assert read_call(Record("here", value), set(), ImageRules(), default=0.6).temperature == temperature


@pytest.mark.parametrize("temperature", ["warm", -1, [1], "0,7"])
def test_a_temperature_that_is_none_is_a_broken_record(temperature):
    with pytest.raises(BadRecord, match="its temperature is"):
        read_call(Record("here", ASKED | {"temperature": temperature}), set(), ImageRules(), 1.0)


def test_a_sample_is_the_same_in_any_order_and_a_sample_of_samples_is_fair_to_every_week(tmp_path):
    sample = Sample("old", "answers")

    def drawn(calls):
        sampler = Sampler({sample: 100}, Split(0.1))
        for call in calls:
            sampler.add(sample, call)
        assert sampler.keep(sample, 1000) == 100
        sampler.write(sample, tmp_path)
        return list(read_calls(sample.path(tmp_path)))

    records = [[{"prompt": f"{week} {n}", "completion": "a"} for n in range(150)] for week in range(4)]
    weeks = [[read_call(Record("here", value), set(), ImageRules(), None) for value in week] for week in records]
    kept = []
    for week in weeks:
        kept = drawn([*kept, *week, *week])
    assert kept == drawn(call for week in reversed(weeks) for call in week)
    assert all(15 <= sum(call in week for call in kept) <= 35 for week in weeks)
