"""The detector inside a real run. Sleeps stand for the devices' work, and dwarf everything else."""

import time
from unittest.mock import patch

import pytest

from megatron_ext.eagle3.ttt import Unroll
from tests.support.ranks import on_ranks
from tests.support.runs import column, train

pytestmark = pytest.mark.slow


def train_slowly(world, overrides, seconds):
    honest = Unroll.backward
    with patch.object(Unroll, "backward", lambda self: time.sleep(seconds[world.rank]) or honest(self)):
        train(*overrides)


@pytest.mark.parametrize(("seconds", "named"), [((0.5, 0.5), []), ((0.2, 1.0), [(1, "a slow device")])])
def test_a_slowed_rank_is_named_and_a_healthy_run_names_none(tiny_run, tmp_path, seconds, named):
    settings = ["parallel=fsdp", "train.global_batch_size=8", "train.micro_batch_tokens=4096", "train.max_steps=4"]
    on_ranks(2, train_slowly, [*tiny_run, *settings], seconds)
    found = [[(one["rank"], one["cause"]) for one in row] for row in column(tmp_path / "run", "stragglers")]
    assert found == [[], [], named, named]
