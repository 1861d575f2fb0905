"""Which files of a folder are read, and that the others are named."""

import json
import re

import pyarrow
import pytest

from megatron_ext.errors import UserError
from tests.support.records import read, read_noting, texts


def lay_out(folder, *names):
    """Each file holds its own name as a prompt."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = f"prompt\n{name}" if ".csv" in name else name if ".txt" in name else json.dumps({"prompt": name})
        with pyarrow.output_stream(folder / name) as file:
            file.write(text.encode())


@pytest.mark.parametrize(
    ("settings", "wanted", "others"),
    [
        (
            {},
            "a.jsonl b.jsonl.zst c.json.bz2",
            ".d.jsonl a.jsonl.zst notes.txt stats.csv x.xlsx dataset_info.json old/",
        ),
        ({}, "a.csv b.csv.gz", "notes.txt"),
        ({}, "extra.jsonl latest.jsonl train-01.jsonl", "my_test.jsonl valid.jsonl"),
        ({}, "train.csv", "test.jsonl"),
        ({}, "a.jsonl", "test.jsonl"),
        ({"split": "test"}, "eval.jsonl my_test.jsonl", "extra.jsonl train.jsonl"),
        ({"split": "validation"}, "dev.jsonl", "train.jsonl"),
        ({"split": "train_sft"}, "train_sft-0.jsonl", "train_gen-0.jsonl test_sft-0.jsonl"),
        ({"split": "meant_for_the_hub"}, "a.jsonl b.jsonl", ""),
        ({}, "data/train/0.jsonl", "README.txt data/test/0.jsonl"),
        ({"subset": "main"}, "main/train.jsonl", "main/test.jsonl socratic/"),
    ],
)
def test_each_file_is_read_or_named(tmp_path_factory, settings, wanted, others):
    folder = tmp_path_factory.mktemp("test_and_train")  # The folder's own name gives no split.
    lay_out(folder, *wanted.split(), *(re.sub("/$", "/train.jsonl", name) for name in others.split()))
    found, said = read_noting(folder, **settings)
    assert texts(found) == [[name] for name in wanted.split()]
    assert set(re.findall(rf"{folder}/([^\s,]+)", said)) == {name.rstrip("/") for name in others.split()}


def test_a_split_that_the_folder_lacks(tmp_path):
    lay_out(tmp_path, "validation.jsonl")
    assert "no split test, so its only one, validation, is read" in read_noting(tmp_path, split="test")[1]
    lay_out(tmp_path, "train.jsonl")
    with pytest.raises(UserError, match="no split test: its files' names give train, validation"):
        read(tmp_path, split="test")
    assert len(read(tmp_path / "*")) == 2


def test_a_folder_with_no_data_says_what_it_holds(tmp_path):
    lay_out(tmp_path, "chats.xlsx")
    with pytest.raises(UserError, match=r"it holds chats\.xlsx"):
        read(tmp_path)


def test_an_empty_file_is_named(tmp_path):
    lay_out(tmp_path, "a.jsonl")
    (tmp_path / "b.jsonl").touch()
    assert read_noting(tmp_path)[1] == f"Skipped {tmp_path / 'b.jsonl'} (empty)."


def test_a_dataset_saved_to_disk(tmp_path):
    import datasets

    def chats(*words):
        return datasets.Dataset.from_list([{"messages": [{"role": "user", "content": word}]} for word in words])

    datasets.DatasetDict(train=chats("a", "b"), held=chats("c")).save_to_disk(tmp_path / "both")
    assert texts(read(tmp_path / "both")) == [["a"], ["b"]]
    assert texts(read(tmp_path / "both", split="held")) == texts(read(tmp_path / "both" / "held")) == [["c"]]
    with pytest.raises(UserError, match="no split test: its files' names give held, train"):
        read(tmp_path / "both", split="test")
    chats("old", "older", "oldest").save_to_disk(tmp_path / "one", num_shards=3)
    chats("d", "e").with_format("numpy").save_to_disk(tmp_path / "one", num_shards=2)
    assert texts(read(tmp_path / "one")) == [["d"], ["e"]]
    (tmp_path / "one" / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"00002\.arrow is missing"):
        read(tmp_path / "one")
