"""Seeded kills and damage, in every stage, method and source of features. FAULTS=100 runs a hundred of each."""

import itertools
import os
import random
import signal
import sys

import pytest

from megatron_ext import api
from tests.support.ranks import fork
from tests.support.runs import column, draft_difference
from tests.support.states_server import failing_server
from tests.support.targets import conversations, write_lines

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("FAULTS", "6")))
SOURCES, METHODS = ["captured", "cached", "live", "served"], ["eagle3", "dspark", "dflash"]
CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate", "os.chmod"}


def run_stages(config):
    stages = [api.generate] * config.trains_on_generated + [api.prepare_data]
    stages += [api.cache_features] * (config.features.cache == "always")
    for stage in [*stages, api.train, api.export]:
        stage(config)


def run_until(overrides, last, delay, count_file):
    """Is killed `delay` seconds after it begins its `last` opening or change of a file in the run's folder."""
    config, touches = api.load_config(overrides), itertools.count(1)

    def count(event, arguments):
        if (event == "open" or event in CHANGES) and config.output_dir in str(arguments[0]) and next(touches) == last:
            signal.setitimer(signal.ITIMER_REAL, delay) if delay else os.kill(os.getpid(), signal.SIGKILL)

    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # It ends the process as abruptly.
    sys.addaudithook(count)
    run_stages(config)
    count_file.write_text(str(next(touches)))


class Scenario:
    """A method and a source of features, with their unbroken run."""

    def __init__(self, settings, folder):
        self.settings, self.unbroken = settings, folder / "unbroken"
        assert self._fork(self.unbroken, 0, 0) == 0
        self._touches = int((folder / "touches").read_text())

    def _fork(self, run, last, delay):
        process = fork(run_until, [*self.settings, f"output_dir={run}"], last, delay, run.with_name("touches"))
        process.join(600)
        process.kill()
        return process.exitcode

    def kill(self, run, chance, earliest=0.0):
        last = chance.randrange(1 + int(earliest * self._touches), self._touches - 25)
        assert self._fork(run, last, chance.choice([0, chance.uniform(0, 0.002)])) in (-signal.SIGKILL, -signal.SIGALRM)

    def finish(self, run):
        run_stages(api.load_config([*self.settings, f"output_dir={run}"]))

    def assert_unbroken(self, run, with_metrics=True):
        # Generation that goes on has other batches, which round otherwise.
        tolerance = 1e-3 if (self.unbroken / "conversations.jsonl").exists() else 0
        assert draft_difference(run, self.unbroken) <= tolerance
        if with_metrics:
            assert column(run, "loss") == pytest.approx(column(self.unbroken, "loss"), rel=tolerance, abs=0)
        assert (run / "eval.json").exists()
        assert [path for path in run.rglob("*") if path.suffix in (".partial", ".old")] == []


@pytest.fixture(scope="module")
def scenario_for(plain_settings, tiny_target, tiny_data, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("faults"), {}
    data = write_lines(folder / "train.jsonl", conversations(9))
    common = [*plain_settings, f"data.train={data}", f"data.eval={tiny_data[1]}", "train.global_batch_size=3"]
    common += ["train.max_steps=5", "checkpoint.every=1", "eval.every=3", "eval.max_new_tokens=4", "eval.max_prompts=2"]
    common += ["draft.taps=[2,3,4]", "draft.layers=1", "draft.block.markov_rank=8", "features.shard_tokens=200"]
    with failing_server(tiny_target, folder / "states", None, after=0) as url:
        generated = [
            "data.train=null",
            f"generate.prompts={data}",
            "generate.max_new_tokens=8",
            "generate.batch_size=3",
        ]
        sources = {"captured": [*generated, "features.cache=always"], "cached": ["features.cache=always"]}
        sources |= {"live": ["features.cache=never"], "served": [f"features.server={url}"]}

        def scenario(seed):
            method, source = key = METHODS[seed % 3], SOURCES[seed % 4]
            if key not in made:
                made[key] = Scenario([*common, f"draft={method}", *sources[source]], tmp_path_factory.mktemp("run"))
            return made[key]

        yield scenario


@pytest.mark.parametrize("seed", SEEDS)
def test_a_killed_run_ends_as_an_unbroken_one(scenario_for, seed, tmp_path):
    scenario = scenario_for(seed)
    scenario.kill(tmp_path / "run", random.Random(seed))
    scenario.finish(tmp_path / "run")
    scenario.assert_unbroken(tmp_path / "run")


def damage(path, chance):
    data = path.read_bytes()
    place, kind = chance.randrange(len(data)), chance.choice(["flipped", "flipped", "zeroed", "cut", "noise", "gone"])
    middles = {
        "flipped": bytes([data[place] ^ 1 << chance.randrange(8)]),
        "zeroed": bytes(64),
        "noise": chance.randbytes(9),
    }
    if kind == "gone":
        path.unlink()
    elif kind == "cut":
        path.write_bytes(data[:place])
    else:
        path.write_bytes((data[:place] + middles[kind] + data[place + len(middles[kind]) :])[: len(data)])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_file_changes_nothing_or_is_named_in_one_line(scenario_for, seed, tmp_path):
    scenario, run, chance = scenario_for(seed), tmp_path / "run", random.Random(-1 - seed)
    scenario.kill(run, chance, earliest=0.15)
    files = sorted(path for path in run.rglob("*") if path.is_file() and path.stat().st_size and path.name != "lock")
    folder = chance.choice(sorted({path.parent for path in files}))
    damage(path := chance.choice([path for path in files if path.parent == folder]), chance)
    try:
        scenario.finish(run)
    except (api.UserError, OSError) as error:
        line = str(error)
    else:
        scenario.assert_unbroken(run, with_metrics=path.name != "metrics.jsonl")
        return
    assert "\n" not in line
    assert any(name in line for name in (str(path), f"{folder} is damaged")), f"{path}: {line}"
