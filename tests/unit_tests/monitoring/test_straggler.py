"""The clock is the test's own, so that nothing here depends on the machine's speed."""

import socket
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest

from megatron_ext.api import StragglerDetector
from megatron_ext.monitoring import straggler
from tests.support.ranks import on_ranks


def reports(rank, intervals):
    """Each interval gives every rank's (data seconds, draft seconds, TFLOP)."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    with patch.object(straggler, "time", clock):
        detector, found = StragglerDetector(), []
        for interval in intervals:
            data, draft, work = interval[rank]
            with detector.section("data"):
                clock.now += data
            with detector.section("draft", flops=work * 1e12):
                clock.now += draft
            clock.now += max(sum(other[:2]) for other in interval) - data - draft
            with detector.paused():
                clock.now += len(found)
            found.append(detector.report())
    return found


def test_constant_work_gives_a_constant_figure_whatever_is_paused():
    assert [report.tflops for report in reports(0, [[(1, 3, 8)]] * 5)] == [2.0] * 5


USUAL = (0.1, 1.0, 5.0)
CASES = {
    "healthy": [[USUAL, (0.1, 1.2, 5.0), (0.12, 0.9, 5.0)]] * 4,
    "hiccups": [[USUAL, slow, USUAL] for slow in [(0.1, 3.0, 5.0), (0.1, 3.0, 5.0), USUAL, (0.1, 3.0, 5.0)]],
    straggler.SLOW_DEVICE: [[USUAL, (0.1, 2.0, 5.0), USUAL]] * 4,
    straggler.MORE_WORK: [[USUAL, (0.1, 2.0, 10.0), USUAL]] * 4,
    straggler.SLOW_DATA: [[USUAL, (1.1, 1.0, 5.0), USUAL]] * 4,
}


def all_cases(world):
    def listening():
        return {one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"}

    before = listening()
    found = {name: reports(world.rank, intervals) for name, intervals in CASES.items()}
    assert listening() == before
    return found


@pytest.fixture(scope="module")
def found():
    return on_ranks(3, all_cases)[0]


@pytest.mark.parametrize("case", ["healthy", "hiccups"])
def test_no_rank_is_named_unless_it_is_slow_persistently(found, case):
    assert [report.stragglers for report in found[case]] == [[]] * 4


@pytest.mark.parametrize("cause", [straggler.SLOW_DEVICE, straggler.MORE_WORK, straggler.SLOW_DATA])
def test_a_slow_rank_is_named_with_its_host_and_the_cause(found, cause):
    named = [[(one.rank, one.host, one.cause) for one in report.stragglers] for report in found[cause]]
    assert named == [[], [], *[[(1, socket.gethostname(), cause)]] * 2]
    assert [rank.seconds["waiting"] for rank in found[cause][-1].ranks] == pytest.approx([1, 0, 1])
