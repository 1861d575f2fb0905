import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.reading.prompts import read_conversations
from megatron_ext.errors import UserError
from tests.support.targets import write_lines

TEXTS = [("12", "0012"), ("Ça va ? 你好\u2028", "مرحبا 🙂"), ("a\r\nb", "true")]
CLEAN = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in TEXTS]
ROWS = [{"messages": messages} for messages in CLEAN]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
DEEP = b"[" * 600 + b"]" * 600


def read(path, **settings):
    return list(read_conversations([Source(str(path))], DataConfig(**settings), lambda conversation: conversation))


def parse_one(tmp_path, row):
    (conversation,) = read(write_lines(tmp_path / "one.jsonl", [row]))
    return conversation


SAVED = {
    "plain.jsonl": "\n".join(LINES).encode(),
    "windows.jsonl": ("\ufeff" + "\r\n".join(LINES) + "\r\n").encode(),
    "blank.jsonl": ("\n  \n" + "\n\n".join(LINES) + "\n\n").encode(),
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES).encode(),
    "escaped.JSONL": "\n".join(map(json.dumps, ROWS)).encode(),
    "lines.json": "\n".join(LINES).encode(),
    "array.json": json.dumps(ROWS).encode(),
    "indented.json": ("\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n")).encode(),
    "objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "packed.jsonl.gz": gzip.compress("\n".join(LINES).encode()),
    "members.JSONL.GZ": b"".join(gzip.compress(f"{line}\n".encode()) for line in LINES),
    "packed.jsonl.zst": pyarrow.compress("\n".join(LINES).encode(), "zstd", asbytes=True),
    "packed.json.gz": gzip.compress(json.dumps(ROWS).encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert [conversation.messages for conversation in read(tmp_path / name)] == CLEAN


def test_parquet_folders_and_globs(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{**ROWS[0], "prompt": None}]), tmp_path / "a.parquet")
    write_lines(tmp_path / "b [1].jsonl", ROWS[1:])
    for path in (tmp_path, tmp_path / "*"):
        assert [conversation.messages for conversation in read(path)] == CLEAN
    assert len(read(tmp_path / "b [1].jsonl")) == 2


def test_a_table_does_not_give_one_tool_the_parameters_of_another(tmp_path):
    def row(parameter):
        call = {"function": {"name": "f", "arguments": {parameter: "x"}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        tool = {"name": "f", "parameters": {"properties": {parameter: {"type": "string"}}}}
        return {"messages": [CLEAN[0][0], answer], "tools": [tool]}

    rows = [row("city"), row("query")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "tools.parquet")
    assert read(tmp_path / "tools.parquet") == read(write_lines(tmp_path / "tools.jsonl", rows))


def test_a_hub_dataset_is_read_by_its_split_and_subset(tmp_path, monkeypatch):
    """`datasets` takes a folder laid out like a hub repository for one, so the real library runs without a network."""
    import datasets

    repository = tmp_path / "repository"
    repository.mkdir()
    for name, rows in (("a", ROWS[:1]), ("b", ROWS[1:])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), repository / f"{name}.parquet")
    files = [{"split": "train", "path": "a.parquet"}, {"split": "held", "path": "b.parquet"}]
    (repository / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'en', 'data_files': files}])}\n---\n"
    )
    load = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, *args, **rest: load(str(repository), *args, cache_dir=str(tmp_path), **rest)
    )
    config = DataConfig(train={"path": "owner/name", "split": "held"}, subset="en")
    assert list(read_conversations(config.train_sources(), config, lambda found: found.messages)) == CLEAN[1:]
    with pytest.raises(UserError, match="split nope"):
        list(read_conversations([Source("owner/name", split="nope")], config, str))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": " User", "content": "12"}, {"role": "ASSISTANT", "content": "0012"}], "id": [1]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "12"}]}, CLEAN[0][1]]},
        {"messages": json.dumps(CLEAN[0])},
        {"conversations": [{"from": "human", "value": 12}, {"from": "gpt", "value": "0012"}]},
        {"instruction": "12", "input": "", "output": "0012", "text": "a rendering that is not used"},
        {"prompt": "12", "completion": "0012"},
        {"prompt": CLEAN[0][:1], "completion": CLEAN[0][1:]},
    ],
)
def test_every_shape_gives_the_same_messages(tmp_path, row):
    assert parse_one(tmp_path, row).messages == CLEAN[0]


def test_mt_bench_alpaca_input_and_token_ids(tmp_path):
    bench = parse_one(tmp_path, {"turns": ["a", "b"], "category": "math"})
    assert ([message["content"] for message in bench.messages], bench.group) == (["a", "b"], "math")
    assert parse_one(tmp_path, {"instruction": "a", "input": "b"}).messages == [{"role": "user", "content": "a\n\nb"}]
    tokens = parse_one(
        tmp_path, {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, -100], "attention_mask": [1, 1, 1, 0]}
    )
    assert (tokens.token_ids, tokens.loss_mask) == ([5, 6, 7], [0, 1, 1])


def test_tool_calls_and_reasoning_reach_the_template_as_objects(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    answer = {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [call]}
    found = parse_one(tmp_path, {"messages": [CLEAN[0][0], answer], "tools": '[{"name": "f"}]'})
    assert found.tools == [{"name": "f"}]
    assert found.messages[1]["reasoning_content"] == "hm"
    assert found.messages[1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"x": 1}}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"messages": [', "not valid JSON"),
        (b'{"a":' + b"[" * 900_000, "longer than data.max_record_chars"),
        (b'{"a":' + b"[" * 90_000, "more than 100 levels deep"),
        (b'{"prompt":' + DEEP + b"}", "more than 100 levels deep"),
        (b'{"prompt": "q", "ignored":' + DEEP + b"}", "more than 100 levels deep"),
        (b'{"request": "{\\"messages\\": ' + DEEP + b'}"}', "more than 100 levels deep"),
        (b'"text"', "not an object"),
        (b'{"query": "?"}', "it has query.*data.fields"),
        (b'{"messages": [{"role": "narrator", "content": ""}]}', "'narrator'"),
        (b'{"messages": [{"role": "user"}]}', "no content"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "image_url"),
        (b'{"prompt": "caf\xe9"}', "not valid UTF-8"),
        (b'{"prompt": "\\ud800"}', "not valid UTF-8"),
        (b'{"input_ids": [1, 2], "loss_mask": [1]}', "loss_mask"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_record_is_named_by_line_and_may_be_skipped(tmp_path, line, cause):
    path = tmp_path / "data.jsonl"
    path.write_bytes(b"\n".join([LINES[0].encode(), b"", line, LINES[1].encode()]))
    with pytest.raises(UserError, match=rf"data.jsonl, line 3: .*{cause}.*on_bad_record=skip"):
        read(path, max_record_chars=100_000)
    assert [found.messages for found in read(path, max_record_chars=100_000, on_bad_record="skip")] == CLEAN[:2]


def test_the_limit_on_nesting_is_the_same_in_an_array(tmp_path):
    rows = ['{"prompt": "q", "a": ' + "[" * depth + "]" * depth + "}" for depth in (1, 99, 100, 600)]
    for text in ("\n".join(rows), f"[{','.join(rows)}]"):
        (tmp_path / "data.json").write_text(text)
        assert len(read(tmp_path / "data.json", on_bad_record="skip")) == 2


def test_the_highest_limit_on_a_record_costs_no_memory(tmp_path):
    for name in ("array.json", "plain.jsonl"):
        (tmp_path / name).write_bytes(SAVED[name])
        assert len(read(tmp_path / name, max_record_chars=10**18)) == 3


def test_an_array_is_streamed_with_true_line_numbers(tmp_path):
    text = json.dumps([*ROWS * 50, {"nothing": 1}], indent=1)
    (tmp_path / "data.json").write_text(text)
    with pytest.raises(UserError, match=f"line {text.count(chr(10)) - 2}: the record has no"):
        read(tmp_path / "data.json", max_record_chars=300)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("data.jsonl", LINES[0].encode("utf-16"), "not UTF-8"),
        ("data.json", json.dumps(ROWS)[:-1].encode(), "never closed"),
        ("data.json", json.dumps(ROWS)[:-9].encode(), "line 1: the record is not valid JSON"),
        ("data.jsonl.gz", SAVED["packed.jsonl.gz"][:-12], "can't be read"),
        ("data.jsonl.zst", SAVED["packed.jsonl.zst"][:-12], "can't be read"),
        ("data.json", b"[" + b'{"a":' * 90_000, "more than 100 levels deep"),
        ("data.parquet", b"not parquet", "can't be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name, on_bad_record="skip")


def test_a_script_dataset_is_refused_and_never_run(tmp_path, monkeypatch):
    import datasets

    (script := tmp_path / "name" / "name.py").parent.mkdir()
    script.write_text("raise SystemExit('It ran.')")
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *args, **rest: load(str(script.parent), *args, **rest))
    for path in ("owner/name", script):
        with pytest.raises(UserError, match="No script is run"):
            read(path)
    with pytest.raises(UserError, match=r"it holds name\.py"):
        read(script.parent)


def test_a_missing_file_is_not_taken_for_a_hub_dataset():
    with pytest.raises(UserError, match=r"No data file at data/train\.jsonl"):
        read("data/train.jsonl")
