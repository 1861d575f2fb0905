"""Tables' columns, other names for fields, and the fields that are left unread."""

import csv
import io
import math
import random

import pyarrow
import pyarrow.parquet
import pytest

from megatron_ext.data.config import DataConfig
from megatron_ext.data.reading.records import source_digest
from megatron_ext.errors import UserError
from tests.support.records import read, read_noting, texts
from tests.support.targets import write_lines


def read_rows(tmp_path, *rows, **settings):
    found, said = read_noting(write_lines(tmp_path / "data.jsonl", rows), **settings)
    return texts(found), said


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "q", "answer": 7}, ["q", "7"]),
        ({"Question": "q", " Answer": "a"}, ["q", "a"]),
        ({"input": "q", "output": "a"}, ["q", "a"]),
        ({"request": "q", "response": '{"error": "is the answer"}'}, ["q", '{"error": "is the answer"}']),
        (
            {"instruction": "Who won?", "context": "The red team.", "response": "Red."},
            ["Who won?\n\nThe red team.", "Red."],
        ),
        ({"question": "q", "context": ["c1", "c2"], "answer": "a"}, ["q\n\nc1\n\nc2", "a"]),
        ({"instruction": "q", "context": "", "output": "a"}, ["q", "a"]),
        ({"instruction": "q", "output": "a", "system": "s", "history": [["q0", "a0"]]}, ["s", "q0", "a0", "q", "a"]),
        ({"prompt": "q", "history": '[{"role": "user", "content": "q0"}]', "response": "a"}, ["q0", "q", "a"]),
    ],
)
def test_a_question_its_context_and_its_history(tmp_path, row, expected):
    assert read_rows(tmp_path, row) == ([expected], "")


def test_each_ignored_field_that_holds_text_is_named_and_counted(tmp_path):
    chat = [{"role": "user", "content": "q", "attachment": "file"}, {"role": "assistant", "content": "a"}]
    rows = [{"prompt": "q", "passage": {"body": ["p"]}, "score": 3, "blank": " ", "id": "x", "category": "c"}] * 2
    rows += [
        {"messages": chat, "response": "again", "result": {"error": "a grader's"}},
        {"prompt": "q", "answer": ["a"]},
    ]
    found, said = read_rows(tmp_path, *rows)
    assert found == [["q"], ["q"], ["q", "a"], ["q"]]
    assert said == (
        "Ignored the field 'passage' (2 records), the field 'messages.attachment' (1 record), the field 'response' "
        "(1 record), the field 'result' (1 record), the field 'answer' (1 record). "
        "data.fields can name a field to read."
    )


def test_a_verdict_on_an_answer_is_not_taken_for_a_servers_response(tmp_path):
    verdict = {"result": {"error": "wrong"}, "params": {"prompt": "the grader's"}}
    rows = [{"instruction": "q", "response": "a", **verdict}, {"turns": ["q"], "response": "a reference"}]
    assert read_rows(tmp_path, *rows)[0] == [["q", "a"], ["q"]]


def test_text_beside_a_question_and_its_answer_is_their_passage_unless_it_repeats_them(tmp_path):
    pair = {"question": "Who?", "answer": "Ann"}
    assert read_rows(tmp_path, {"text": "Ann won.", **pair}) == ([["Who?\n\nAnn won.", "Ann"]], "")
    found, said = read_rows(tmp_path, {"text": "Q: Who? A: Ann", **pair})
    assert (found, "'text'" in said) == ([["Who?", "Ann"]], True)


def test_text_beside_an_answer_that_it_lacks_is_refused_until_it_is_named(tmp_path):
    path = write_lines(tmp_path / "data.jsonl", [{"text": "Who?", "response": "Ann"}])
    with pytest.raises(UserError, match=r"\+data.fields.prompt=text.*\+data.fields.text=text"):
        read(path)
    assert texts(read(path, fields={"prompt": "text"})) == [["Who?", "Ann"]]
    assert read(path, fields={"text": "text"})[0].text == "Who?"


@pytest.mark.parametrize(
    "rows",
    ['"q1\ta1\nq2\ta2\nq3"\ta3\n', 'q1\t"a1\nq2\ta2\nq3\ta3"\n', 'q1\t"a1\nq2\t5"\n', 'q1\t"a1\nq2\ta2\n'],
)
def test_a_stray_quote_never_makes_one_row_of_several(tmp_path, rows):
    (tmp_path / "data.tsv").write_text(f"prompt\tcompletion\nq\ta\n{rows}")
    with pytest.raises(UserError, match=r"line 3: a quote .*lines 3 to [45]"):
        read(tmp_path / "data.tsv", on_bad_record="skip")


def test_indented_code_in_a_quoted_cell_is_no_stray_quote(tmp_path):
    (tmp_path / "data.tsv").write_text('prompt\tcompletion\nq\t"def f():\n\treturn 1"\n')
    assert texts(read(tmp_path / "data.tsv")) == [["q", "def f():\n\treturn 1"]]


def test_data_fields_maps_fields_paths_and_roles(tmp_path):
    row = {"q": "q", "answers": {"text": ["a", "b"]}, "instruction": "unused", "context": "c", "response": "unused"}
    found, said = read_rows(tmp_path, row, fields={"prompt": "q", "answer": "answers.text.0", "context": None})
    assert found == [["q", "a"]]
    assert all(f"'{name}'" in said for name in ("answers", "instruction", "context", "response"))
    row = {"dialog": [{"who": "Customer", "says": "q"}, {"who": "agent", "says": "a"}]}
    names = {"messages": "dialog", "role": "who", "content": "says", "user": "customer", "assistant": "agent"}
    assert read_rows(tmp_path, row, {"prompt": "p"}, fields=names) == ([["q", "a"], ["p"]], "")


def test_data_fields_is_checked_and_is_part_of_the_cache_key(tmp_path):
    with pytest.raises(UserError, match="Ours comes first: prompt=query"):
        DataConfig(fields={"query": "prompt"})
    path = str(write_lines(tmp_path / "data.jsonl", [{"a": "q"}]))
    config = DataConfig(train=[path, {"path": path, "fields": {"prompt": "b"}}], fields={"prompt": "a"})
    assert len({source_digest(source, tmp_path) for source in config.train_sources()}) == 2


def test_nan_is_an_empty_cell(tmp_path):
    rows = [{"instruction": "q", "input": math.nan, "output": "a", "system": math.nan, "category": math.nan}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "data.parquet")
    (tmp_path / "data.csv").write_text("instruction,input,output,system,category\nq,nan,a,NaN,\n")
    for path in (write_lines(tmp_path / "data.jsonl", rows), tmp_path / "data.parquet", tmp_path / "data.csv"):
        assert [(texts([found]), found.group) for found in read(path)] == [([["q", "a"]], None)]
    with pytest.raises(UserError, match="line 2: its prompt is empty"):
        read_rows(tmp_path, {"prompt": "q"}, {"prompt": math.nan, "completion": "a"})


PAIRS = [["0012", "None"], ['Say "a, b; c"', "Ça va\n你好"]]
CLEAN = 'prompt,completion\n0012,None\n"Say ""a, b; c""","Ça va\n你好"\n'
SHEETS = {
    "clean.csv": CLEAN,
    "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons.csv": 'sep=;\nPrompt ;Completion\n0012;None\n"Say ""a, b; c""";"Ça va\n你好"',
    "tabs.tsv": 'prompt\tcompletion\n0012\tNone\nSay "a, b; c"\t"Ça va\n你好"\n',
    "gaps.csv": '\n,prompt,completion,\n,0012,None,\n,,,\n\n,"Say ""a, b; c""","Ça va\n你好",\n',
    "spaces.csv": 'prompt, completion\n0012, None\n"Say ""a, b; c""", "Ça va\n你好"\n',
    "joined.csv": CLEAN.replace("None\n", "None\n\ufeffprompt,completion\n"),
}


@pytest.mark.parametrize("name", SHEETS)
def test_a_sheet_as_people_save_it_reads_as_a_clean_one(tmp_path, name):
    (tmp_path / name).write_bytes(SHEETS[name].encode())
    found, said = read_noting(tmp_path / name)
    assert (texts(found), said) == (PAIRS, "")


def test_any_text_comes_back_from_a_sheet(tmp_path):
    draw = random.Random(0)
    rows = [["x" + "".join(draw.choices('a,;\t|"\n é', k=9)) for _ in range(2)] for _ in range(100)]
    for delimiter in ",;\t|":
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([["Q", "A"], *rows])
        (tmp_path / "data.csv").write_bytes(text.getvalue().encode())
        assert texts(read(tmp_path / "data.csv", fields={"prompt": "Q", "completion": "A"})) == rows


def test_a_title_and_cells_of_json(tmp_path):
    (tmp_path / "data.csv").write_text('Chats,\n\nmessages,id\n"[{""role"": ""user"", ""content"": ""q""}]",1\n')
    found, said = read_noting(tmp_path / "data.csv")
    assert (texts(found), "the lines above the header" in said) == ([["q"]], True)


@pytest.mark.parametrize(("name", "header"), [("prompts.csv", "prompt\n"), ("prompts.txt", "")])
def test_a_list_of_prompts(tmp_path, name, header):
    prompts = ["[INST] What is 0 plus 1?", "Add 1, then 2", "{x}", "12"]
    (tmp_path / name).write_text(header + "\n\n".join(prompts))
    assert texts(read(tmp_path / name)) == [[prompt] for prompt in prompts]
    assert texts(read(write_lines(tmp_path / name, [{"prompt": "JSON by another name"}]))) == [["JSON by another name"]]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("data.csv", "q,kind\nWhy?,text\n", "no header that names a column.*data.fields.prompt"),
        ("data.csv", CLEAN + "a,b,c\n", "line 5: the row has 3 cells for 2 columns.*on_bad_record=skip"),
        ("data.csv", CLEAN + '"a,b\nc,d\n', "line 5: a quote in lines 5 to 6"),
        ("data.csv", f"```csv\n{CLEAN}```\n", "line 6: .*code fence"),
        ("data.csv", "prompt\nWhy?\n```", "line 3: .*code fence"),
        ("data.xlsx", "", "Save it as CSV"),
        ("prompts", "Why?\n", r"line 1: the line is not valid JSON.*named \.txt, and a table \.csv or \.tsv\.$"),
        ("data.jsonl", '{"query": "q"}\n' * 2, r"line 1: .*it has query.*\+data.fields.prompt=NAME\.$"),
    ],
)
def test_a_refusal_names_the_cause_and_advises_skipping_only_after_a_good_record(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)
