"""No logged call is lost: each is used, or counted and named, and read again when that may help."""

import errno
import gzip
import io
import json
import lzma
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from megatron_ext import api
from megatron_ext.data.config import Source
from megatron_ext.data.reading.sources import read_sources
from megatron_ext.refresh.fast_path import with_refresh_defaults
from megatron_ext.refresh.logs import Logs
from megatron_ext.refresh.news import has_news, log_sources
from megatron_ext.refresh.sorting import ModelNames, Sorter
from megatron_ext.refresh.steps import rules_digest
from tests.support.logs import call
from tests.support.targets import write_lines
from tests.support.vision import picture


def chats(numbers, model="served"):
    rows = [call([{"role": "user", "content": f"q{number}"}], f"a{number}") for number in numbers]
    return [row | {"request": row["request"] | {"model": model}} for row in rows]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def asked(numbers):
    return sorted(f"q{number}" for number in numbers)


class Reader:
    """Reads a folder as one refresh after another does, up to the samples."""

    def __init__(self, folder):
        self.folder, self.marks, self.counts = folder, [], {}

    def read(self, *settings):
        """Gives the questions of the calls that it takes, with "?" after an unanswered one, or None for no news."""
        config = with_refresh_defaults(api.load_config(["target.name=a/b", f"data.train={self.folder}", *settings]))
        logs, questions = Logs(self.marks, [], rules_digest(config)), None
        if has_news(config, logs, ["served"]):
            logs = Logs(self.marks, [], rules_digest(config))
            sorter = Sorter(config, logs, ModelNames(set(config.data.models() or ["served"]), None), None)
            records = read_sources(log_sources(config), config.data.max_record_chars, read=logs.unread)
            found = sorter.calls(records, lambda _, is_to_answer: "prompts" if is_to_answer else "answers")
            questions = sorted(
                f"{one.conversation.messages[0]['content']}{'?' * (kind == 'prompts')}" for kind, one, _ in found
            )
            self.counts, self.fault = sorter.counts(), sorter.fault()
        self.marks = logs.marks
        return questions


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)


class FailingFile(io.FileIO):
    """Fails as a disk does, once `good_bytes` have been read."""

    def __init__(self, path, good_bytes, number):
        super().__init__(path)
        self.good_bytes, self.number = good_bytes, number

    def read(self, size=-1):
        if self.tell() >= self.good_bytes:
            raise OSError(self.number, os.strerror(self.number))
        return super().read(size)


@pytest.mark.parametrize("name", ["calls.jsonl", "calls.jsonl.gz"])
@pytest.mark.parametrize(("number", "good_bytes"), [(errno.EACCES, 0), (errno.EIO, 0), (errno.EIO, 100_000)])
def test_what_a_failed_read_missed_is_named_and_read_next_time(reader, monkeypatch, log, name, number, good_bytes):
    data, path, opened = lines(chats(range(2000))), reader.folder / name, Path.open
    path.write_bytes(gzip.compress(data, 0) if name.endswith(".gz") else data)
    write_lines(reader.folder / "other.jsonl", chats([2000]))
    with monkeypatch.context() as patch:
        patch.setattr(
            Path,
            "open",
            lambda self, *rest, **more: (
                FailingFile(self, good_bytes, number) if self == path else opened(self, *rest, **more)
            ),
        )
        first = reader.read()
    assert (reader.counts["broken"], reader.counts["unreadable_files"], len(first) > 1) == (0, 1, good_bytes > 0)
    assert f"{name} ({os.strerror(number)})" in log.text
    assert sorted([*first, *reader.read()]) == asked(range(2001))
    assert reader.read() is None


@pytest.mark.parametrize("hole", [None, 10_000_000])
def test_a_log_that_was_truncated_under_its_writer_is_read(reader, hole):
    live = reader.folder / "calls.jsonl"
    with live.open("wb", buffering=0) as writer:
        writer.write(lines(chats(range(300))))
        assert len(reader.read()) == 300
        (reader.folder / "calls.jsonl.1").write_bytes(live.read_bytes())
        os.truncate(live, 0)
        writer.seek(hole or writer.tell())
        writer.write(lines(chats(range(300, 450))))
    assert live.read_bytes().startswith(b"\0")
    assert reader.read() == asked(range(300, 450))


@pytest.mark.parametrize("is_recreated", [True, False])
@pytest.mark.parametrize("moment", range(1, 9))
def test_a_rotation_at_any_moment_of_a_reading_loses_nothing(tmp_path, monkeypatch, moment, is_recreated):
    def numbers(span):
        return [{"n": n} for n in span]

    def read(marks):
        logs = Logs(marks, [])
        return [record.value["n"] for record in logs.unread(Source(str(tmp_path)), 1000)], logs.marks

    write_lines(tmp_path / "a.jsonl", numbers([0]))
    live = write_lines(tmp_path / "calls.jsonl", numbers(range(1, 4)))
    found, marks = read([])
    write_lines(tmp_path / "a.jsonl", numbers([0, 9]))
    write_lines(live, numbers(range(1, 9)))
    opened, count = Path.open, iter(range(1, 999))

    def rotating(path, *rest, **more):
        if rest == ("rb",) and next(count) == moment:
            live.rename(tmp_path / "calls.jsonl.1")
            if is_recreated:
                write_lines(live, numbers(range(10, 20)))
        return opened(path, *rest, **more)

    monkeypatch.setattr(Path, "open", rotating)
    during, marks = read(marks)
    assert (tmp_path / "calls.jsonl.1").exists()
    assert sorted([*found, *during, *read(marks)[0]]) == list(range(20 if is_recreated else 10))


def test_chats_are_taken_among_any_number_of_embeddings_and_broken_records(reader):
    embedded = {"object": "list", "data": [{"object": "embedding", "embedding": [0.5], "index": 0}], "model": "e5"}
    embeddings = [{"request": {"model": "e5", "input": f"text {n}"}, "response": embedded} for n in range(300)]
    write_lines(reader.folder / "calls.jsonl", [*embeddings, *chats(range(150)), *[{"odd": 1}] * 500])
    assert (reader.read(), reader.fault) == (asked(range(150)), None)
    assert (reader.counts["not_calls"], reader.counts["broken"]) == (300, 500)
    write_lines(reader.folder / "more.jsonl", embeddings[1:])
    assert reader.read() is None


@pytest.mark.parametrize("name", ["calls.jsonl", "calls.log", "calls.json"])
def test_calls_are_read_after_a_banner_and_behind_a_loggers_prefix(reader, name):
    banner, prefix = b"[2027-01-02 03:00:00] server started\n", b"[2027-01-02 03:00:01] "
    (reader.folder / name).write_bytes(banner + lines(chats([0])) + prefix + lines(chats([1])))
    assert (reader.read(), reader.counts["broken"], reader.counts["not_calls"]) == (asked([0, 1]), 0, 1)


def test_a_plain_log_that_grows_is_named_and_is_no_news(reader, log):
    write_lines(reader.folder / "calls.jsonl", chats([0]))
    for count in (3, 5):
        (reader.folder / "server.log").write_text("INFO all is well\n" * count)
        assert reader.read() == (["q0"] if count == 3 else None)
    assert "server.log (5)" in log.text


def test_what_a_setting_left_out_is_read_once_it_changes_and_nothing_else_is(reader):
    long = call([{"role": "user", "content": "q7"}], "a" * 500)
    write_lines(reader.folder / "calls.jsonl", [*chats([0]), *chats([1, 2], "renamed"), long, *chats([3])])
    short = "data.max_record_chars=400"
    assert (reader.read(short), reader.read(short)) == (asked([0, 3]), None)
    (reader.folder / "calls.jsonl").rename(reader.folder / "calls.jsonl.1")
    (reader.folder / "copy.jsonl").write_bytes((reader.folder / "calls.jsonl.1").read_bytes())
    assert (reader.read(short), reader.read(short, "data.max_image_bytes=5")) == (None, None)
    assert reader.read(short, "data.model=[served,renamed]") == asked([1, 2])
    assert [reader.read("data.model=[served,renamed]") for _ in range(2)] == [["q7"], None]


def test_a_call_whose_image_comes_late_is_read_then(reader):
    write_lines(reader.folder / "calls.jsonl", [*chats([0]), {"prompt": "q1", "image": "late.png"}])
    assert (reader.read(), reader.counts["broken"], reader.read()) == (["q0"], 1, None)
    (reader.folder / "late.png").write_bytes(picture(0))
    assert (len(reader.read()), reader.read()) == (1, None)


def test_every_file_is_read_or_named(tmp_path, log):
    (folder := tmp_path / "logs").mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (folder / "calls.jsonl.1.xz").write_bytes(lzma.compress(lines(chats([0]))))
    write_lines(folder / "calls.jsonl.2027.01.02", chats([1]))
    write_lines(elsewhere / "calls.jsonl", chats([2]))
    (folder / "calls.csv.1").write_text("prompt,completion\nq3,a\n")
    table = pyarrow.Table.from_pylist([{"prompt": "q4", "completion": "a"}])
    pyarrow.parquet.write_table(table, folder / "calls.parquet.1")
    for name, target in {"pod": elsewhere, "again": folder, "loop": "loop", "gone.jsonl": "nowhere"}.items():
        (folder / name).symlink_to(target)
    for name in ("calls.jsonl.bak", ".calls.jsonl", "calls.jsonl.2.lz4"):
        write_lines(folder / name, chats([9]))
    reader = Reader(folder)
    for expected in (asked(range(5)), None):
        log.clear()
        assert reader.read() == expected
        named = ["calls.jsonl.bak", ".calls.jsonl", "calls.jsonl.2.lz4", "loop", "gone.jsonl"]
        assert [name for name in named if str(folder / name) not in log.text] == []


def write_batch(folder, name, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    part = {"in": lambda row: {"body": row["request"]}, "out": lambda row: {"response": {"body": row["response"]}}}
    write_lines(folder / f"{name}.jsonl", [{"custom_id": n, **part[name](row)} for n, row in enumerate(chats(numbers))])


def test_batches_with_the_same_ids_are_joined_in_their_own_folders(reader):
    for job, numbers in {"a": [0, 1], "b": [2, 3]}.items():
        write_batch(reader.folder / job / "input", "in", numbers)
        write_batch(reader.folder / job / "output", "out", numbers)
    write_batch(reader.folder / "c", "in", [4, 5])
    assert (reader.read(), reader.counts["broken"]) == ([*asked(range(4)), "q4?", "q5?"], 0)


@pytest.mark.parametrize(("first", "second", "at_first"), [("in", "out", ["q0?", "q1?"]), ("out", "in", [])])
def test_a_batchs_halves_meet_though_they_come_weeks_apart(reader, first, second, at_first):
    write_batch(reader.folder, first, [0, 1])
    assert (reader.read(), reader.read()) == (at_first, None)
    write_lines(reader.folder / "calls.jsonl", chats([2]))
    assert (reader.read(), reader.counts["broken"]) == (["q2"], 0)
    write_batch(reader.folder, second, [0, 1])
    assert (reader.read(), reader.read()) == (asked([0, 1]), None)
