"""A long stage says what it is doing, even while it is stuck in one call."""

import re
import threading

import pytest

from megatron_ext.monitoring import progress as module
from megatron_ext.monitoring.progress import progress
from tests.support.runs import wait_until


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(module, "_SECONDS_TO_FIRST_LINE", 0.01)
    monkeypatch.setattr(module, "_SECONDS_BETWEEN_LINES", 0.01)


def test_a_stage_that_never_advances_keeps_speaking(hurried, log):
    @progress("loading")
    def stuck():
        wait_until(lambda: len(log.messages) >= 3)

    stuck()
    assert all(re.fullmatch(r"loading \| \d\d:\d\d so far", line) for line in log.messages)


@pytest.mark.parametrize(
    ("total", "line"), [(8000, r"row 2000/8000 \| .* so far \| ETA"), (None, r"row 2,000 \| .*far$")]
)
def test_a_count_is_given_and_with_a_length_an_eta(hurried, log, total, line):
    with progress("row", total) as bar:
        bar.advance(2000)
        wait_until(lambda: any(re.match(line, message) for message in log.messages))


def test_only_the_innermost_stage_speaks(hurried, log):
    with progress("outer"):
        with progress("inner"):
            wait_until(lambda: len(log.messages) >= 5)
            log.clear()
            wait_until(lambda: len(log.messages) >= 5)
            assert "outer" not in log.text
        wait_until(lambda: "outer" in log.text)


def test_a_short_stage_says_nothing_and_leaves_no_thread_even_if_it_fails(monkeypatch, log):
    monkeypatch.setattr(module, "_SECONDS_TO_FIRST_LINE", 600)
    with pytest.raises(KeyError), progress("quick", 2) as bar:
        bar.advance()
        raise KeyError
    assert (log.messages, module._under_way) == ([], [])
    assert "progress" not in [thread.name for thread in threading.enumerate()]
