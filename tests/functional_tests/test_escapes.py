"""A terminal must not act on what a key, a file's name or a record holds."""

import pytest

from megatron_ext.api import UserError, load_config
from tests.support.runs import recipe
from tests.support.targets import write_lines

RAW, SPELT = "\x1b]0;title\x07\x9b\u202e", r"\x1b]0;title\x07\x9b\u202e"


def assert_spelt_out(output, times=1):
    assert not set(output) & set("\x1b\x07\x9b\u202e")
    assert output.count(SPELT) >= times, output


@pytest.mark.parametrize(
    "argument", [f"train.{RAW}=1", f"--{RAW}", f"data.train={RAW}.csv", f"optimizer={RAW}"], ids=ascii
)
def test_in_a_refused_argument(tiny_run, argument):
    assert_spelt_out(recipe("prepare_data", *tiny_run, argument, succeeds=False))


def test_in_the_log(tiny_run, tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / f"{RAW}.md").touch()
    write_lines(folder / f"{RAW}.jsonl", [{"prompt": "q", "completion": RAW, RAW: "x"}, {RAW: 1}])
    sources = [f"data.train={folder}", f"data.eval={folder}", "data.on_bad_record=skip"]
    assert_spelt_out(recipe("prepare_data", *tiny_run, *sources, f"output_dir={tmp_path / RAW}"), times=10)


def test_in_an_error_that_a_script_catches():
    with pytest.raises(UserError) as refusal:
        load_config([f"features.cache={RAW}"])
    assert_spelt_out(str(refusal.value))
