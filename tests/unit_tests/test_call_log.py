"""The plugin's call log without vLLM: what it keeps, its files and its cap, and how they are read."""

import asyncio
import json
import os
import random
import shutil
import threading
from collections import Counter
from enum import Enum
from types import SimpleNamespace

import pytest

from megatron_ext.data.config import ImageRules, Source
from megatron_ext.data.reading.calls import read_call
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.data.reading.shapes import models_of
from megatron_ext.data.reading.sources import read_sources
from megatron_ext.errors import UserError
from megatron_ext.refresh.home import Home
from megatron_ext.refresh.logs import Logs
from megatron_ext.serving.plugin.megatron_eagle_live import call_log
from megatron_ext.serving.plugin.megatron_eagle_live.call_log import CallLog
from megatron_ext.serving.plugin.megatron_eagle_live.log_folder import LogFolder, PartlyWritten
from megatron_ext.serving.plugin.megatron_eagle_live.settings import Settings
from megatron_ext.serving.plugin.megatron_eagle_live.tap import Tap
from tests.support.live import logged_calls
from tests.support.runs import ROOT, wait_until

STORED = ROOT / "tests" / "stored" / "v1_calls" / "calls.jsonl"
Kind = Enum("Kind", "CUMULATIVE DELTA")
QUESTION = {"messages": [{"role": "user", "content": "Name a fish."}]}


class Server:
    """The tap and the log, around an engine that answers 7, 8."""

    def __init__(self, home, sample=1.0):
        self.home, self.counts = home, Counter()
        self.log = CallLog(Settings(home), lambda outcome, calls: self.counts.update({outcome: calls}))
        self.tap = Tap(self.log, sample, "served")

    async def _engine(self, prompt, sampling, lora_request=None):
        for ids, reason in [([7], None), ([8] if sampling.output_kind is Kind.DELTA else [7, 8], self.reason)]:
            written = SimpleNamespace(index=0, token_ids=ids, text=str(ids), finish_reason=reason, stop_reason=None)
            yield SimpleNamespace(prompt_token_ids=[1, 2], outputs=[written])

    def ask(self, body=QUESTION, path="/v1/chat/completions", headers=(), prompt=None, turns=1, **how):
        self.reason = how.get("reason", "stop")
        sampling = SimpleNamespace(temperature=0.5, detokenize=how.get("detokenize", True))
        sampling.output_kind = how.get("kind", Kind.DELTA)

        async def receive():
            return {"body": json.dumps(body).encode()}

        async def handle():
            await self.tap.watch({"method": "POST", "path": path, "headers": headers}, receive)()
            generate = self.tap.around(self._engine)
            for _ in range(turns):
                outputs = generate(prompt or {"type": "token"}, sampling, lora_request=how.get("lora"))
                assert len([output async for output in outputs]) == 2

        asyncio.run(handle())

    def calls(self):
        self.log.close()
        return logged_calls(self.home)


@pytest.fixture
def server(tmp_path):
    return Server(tmp_path)


def line(number, length=0):
    call = json.loads(STORED.read_bytes().splitlines()[0]) | {"time": number, "endpoint": "x" * length}
    return json.dumps(call).encode() + b"\n"


def read(path):
    return [record for _, record in read_sources([Source(str(path))], 10**6)]


@pytest.mark.parametrize("kind", Kind)
def test_outputs_are_joined_only_if_they_are_deltas(server, kind):
    server.ask(kind=kind, path="/root/v1/chat/completions")
    assert [call["choices"][0]["token_ids"] for call in server.calls()] == [[7, 8]]


def with_image(url):
    body = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
    return {"body": body, "prompt": {"type": "multimodal", "mm_placeholders": {"image": [0]}}}


@pytest.mark.parametrize(
    ("how", "outcome"),
    [
        ({"headers": [(b"x-draft-log", b"on")]}, "logged"),
        *(({"headers": [(b"x-draft-log", value)]}, None) for value in (b"off", b"OFF", b"false")),
        ({"path": "/v1/audio/transcriptions"}, None),
        ({"detokenize": False}, None),
        ({"reason": "error"}, None),
        ({"lora": object()}, "adapter"),
        ({"prompt": {"type": "embeds"}}, "no_token_ids"),
        (with_image("https://images.example/a@2x.png"), "logged"),
        (with_image("https://images.example/a.png?signature=key"), "signed_url"),
        (with_image("https://me:key@images.example/a.png"), "signed_url"),
        ({"body": []}, "write_error"),
    ],
)
def test_what_is_logged_and_what_is_only_counted(server, how, outcome):
    server.ask(**how)
    server.ask()
    assert len(server.calls()) == server.counts["logged"]
    assert server.counts == Counter(filter(None, [outcome, "logged"]))


def test_a_built_in_tools_keys_are_not_kept_and_its_later_turns_are_only_ids(server):
    function = {"type": "function", "name": "tide"}
    tools = [{"type": "mcp", "server_url": "canary", "headers": {"Authorization": "canary"}}, function]
    server.ask({"input": "Fish?", "tools": tools, "safety_identifier": "canary"}, "/v1/responses", turns=2)
    assert [call["request"] for call in server.calls()] == [{"input": "Fish?", "tools": [function]}, None]
    assert read(server.home / "logs")[1].value["input_ids"] == [1, 2, 7, 8]


def test_any_text_is_one_line_that_grep_finds(server):
    server.ask({"prompt": "鱼\r\n\u2028\ud800"}, "/v1/completions")
    assert server.calls()[0]["request"] == {"prompt": "鱼\r\n\u2028\ud800"}
    assert "鱼" in next((server.home / "logs").iterdir()).read_text()


@pytest.mark.parametrize(("sample", "fewest", "most"), [(0, 0, 0), (0.25, 50, 150)])
def test_the_share_that_is_sampled(tmp_path, sample, fewest, most):
    server = Server(tmp_path, sample)
    for _ in range(400):
        server.ask()
    assert fewest <= len(server.calls()) <= most


def test_a_disk_that_hangs_delays_no_call_and_those_beyond_the_queue_are_counted(server, monkeypatch, caplog):
    hanging, freed, append = threading.Event(), threading.Event(), LogFolder.append
    monkeypatch.setattr(LogFolder, "append", lambda *given: (hanging.set(), freed.wait(), append(*given)))
    monkeypatch.setattr(call_log, "_MOST_QUEUED_BYTES", 1000)
    server.ask()
    wait_until(hanging.is_set)
    for _ in range(20):
        server.ask()
    freed.set()
    assert len(server.calls()) == 5
    assert server.counts == {"logged": 5, "slow_disk": 16}
    assert caplog.text.count("the disk doesn't keep up") == 1


def test_a_full_disk_loses_its_calls_and_no_later_one(tmp_path):
    folder = LogFolder(Settings(tmp_path), None)
    folder.append([line(0)])
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        os.dup2(full.fileno(), folder._file.descriptor)
    folder._file.is_in_place = lambda: True
    with pytest.raises(PartlyWritten) as failure:
        folder.append([line(1), line(2)])
    folder.append([line(3)])
    assert (failure.value.lines, "No space" in str(failure.value.__cause__)) == (0, True)
    assert [call["time"] for call in logged_calls(tmp_path)] == [0, 3]


@pytest.mark.parametrize("purge", ["folder", "lines"])
def test_logging_goes_on_after_a_purge(tmp_path, purge):
    folder = LogFolder(Settings(tmp_path), None)
    folder.append([line(0)])
    if purge == "folder":
        shutil.rmtree(tmp_path / "logs")
    else:  # This is what `sed -i` does.
        (tmp_path / "edited").touch()
        (tmp_path / "edited").replace(next((tmp_path / "logs").iterdir()))
    folder.append([line(1)])
    assert [call["time"] for call in logged_calls(tmp_path)] == [1]


@pytest.mark.parametrize(("seed", "replicas"), [(0, 1), (1, 1), (2, 3), (3, 3)])
def test_under_the_cap_each_call_is_read_once_or_counted_as_deleted(tmp_path, seed, replicas):
    generator, home, cap, deleted = random.Random(seed), Home(tmp_path), 64_000, []
    folders = [LogFolder(Settings(tmp_path, max_gb=cap / 1e9), deleted.append) for _ in range(replicas)]
    marks, found, written = [], [], 0
    home.logs.mkdir()
    (home.logs / "mine.jsonl").touch()
    for step in range(1, 401):
        lines = [line(written + n, generator.randrange(1000)) for n in range(generator.randint(1, 6))]
        generator.choice(folders).append(lines)
        written += len(lines)
        assert sum(path.stat().st_size for path in home.logs.iterdir()) <= cap + (replicas - 1) * cap / 16
        if generator.random() < 0.04 or step == 400:
            logs = Logs(marks, ours=[])
            found += [record.value["time"] for record in logs.unread(Source(str(home.logs)), 10**6)]
            marks = logs.marks
            home.note_read(logs.sizes)
    assert len(found) == len(set(found)) == written - sum(deleted)
    assert 0 < sum(deleted) < written / 1.5
    assert (home.logs / "mine.jsonl").exists()


def test_a_line_that_is_being_written_is_no_broken_record_and_is_read_once_it_is_whole(tmp_path):
    whole, path, marks, found = line(0) + line(1) + line(2), tmp_path / "calls.jsonl", [], []
    ends = [len(line(0)) * lines + more for lines in (1, 2) for more in (-2, -1, 0, 1, 5, 30)]
    for length in [30, *ends, len(whole)]:
        path.write_bytes(whole[:length])
        logs = Logs(marks, ours=[])
        found += [record.value["time"] for record in logs.unread(Source(str(path)), 10**6)]
        marks = logs.marks
        assert found == list(range(whole[: length + 1].count(b"\n")))


def test_the_stored_log_gives_each_answer_with_its_ids():
    stored = [json.loads(text) for text in STORED.read_bytes().splitlines()]
    expected = [call["prompt_token_ids"] + choice["token_ids"] for call in stored for choice in call["choices"]]
    notes, records = set(), read(STORED)
    calls = [read_call(record, notes, ImageRules(), None) for record in records]
    answers = [call.conversation.messages[-1:] for call in calls]
    found = [
        answer[0]["prompt_token_ids"] + answer[0]["token_ids"] if answer else call.conversation.token_ids
        for call, answer in zip(calls, answers, strict=True)
    ]
    assert (found, notes, answers.count([])) == (expected, set(), 3)
    assert ({call.temperature for call in calls}, set.union(*map(models_of, records))) == ({0, 1}, {"served"})


def test_an_edited_record_is_broken_and_a_newer_format_is_refused(tmp_path):
    (path := tmp_path / "calls.jsonl").write_text('{"megatron_eagle_call": 1, "choices": [{}]}\n')
    assert isinstance(read(path)[0].value, BadRecord)
    path.write_text('{"megatron_eagle_call": 2}\n')
    with pytest.raises(UserError, match="line 1 has format version 2"):
        read(path)
