"""Runs recipes, in this process or as a user does, and reads what they leave."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load_file

from megatron_ext import api
from tests.support.drafts import relative_error
from tests.support.ranks import rank_environments

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def train(*overrides):
    return api.train(api.load_config(overrides))


def train_on_rank(_, overrides):
    train(*overrides)


def command(name, *overrides):
    return [sys.executable, str(ROOT / "recipes" / f"{name}.py"), *map(str, overrides)]


def recipe(name, *overrides, succeeds=True, env=None, **options):
    """Gives what it printed."""
    done = subprocess.run(
        command(name, *overrides),
        env=ENVIRONMENT | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
        **options,
    )
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout


@contextmanager
def started(name, overrides, logs, ranks=1, env=None):
    """One process for each rank, which logs to `logs/rank-N.log`. None outlives the block."""
    processes = []
    try:
        for rank, place in enumerate(rank_environments(ranks)):
            with (logs / f"rank-{rank}.log").open("w") as log:
                variables = ENVIRONMENT | place | (env or {})
                processes.append(subprocess.Popen(command(name, *overrides), env=variables, stdout=log, stderr=log))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def wait_until(condition, seconds=400, pause=0.005):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(pause)
    return result


def rows(folder):
    path = Path(folder) / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def column(folder, key):
    return [row[key] for row in rows(folder)]


def draft_difference(first, second):
    """The largest relative one between two runs' exported tensors."""
    found, expected = (load_file(Path(folder) / "draft" / "model.safetensors") for folder in (first, second))
    assert found.keys() == expected.keys()
    return max(relative_error(found[name], expected[name]) for name in expected)
