"""Runs recipes, in this process or as a user does, and reads what they leave."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors.torch import load_file

from megatron_ext import api
from tests.support.drafts import relative_error
from tests.support.ranks import ENVIRONMENT, ROOT, fork, rank_environments

# Any other variable may be one that Python or a library reads as it starts, which a fork has already done.
READ_LATE = {"OPENAI_API_KEY", "MEGATRON_EAGLE_REQUEUE_FILE", *rank_environments(1)[0]}
READ_LATE |= {"WANDB_MODE", "WANDB_ERROR_REPORTING"}

# The paper's training, whose loss is smooth in the weights, so that runs on unlike layouts stay close.
PLAIN = [
    "optimizer=adamw",
    "optimizer.schedule=cosine",
    "optimizer.warmup_fraction=0.015",
    "optimizer.min_lr_ratio=0.1",
]
PLAIN += ["optimizer.head_lr=null", "draft.attention_init=random"]
PLAIN += [f"draft.{key}=null" for key in ("chain_top_k", "window", "intermediate_size", "layers")]


def train(*overrides):
    return api.train(api.load_config(overrides))


def evaluate(*overrides):
    return api.evaluate(api.load_config(overrides))


def export(*overrides):
    return api.export(api.load_config(overrides))


def train_on_rank(_, overrides):
    train(*overrides)


def command(name, *overrides):
    return [sys.executable, str(ROOT / "recipes" / f"{name}.py"), *map(str, overrides)]


def _run_script(arguments, env, log, preexec_fn):
    os.environ.update(env)
    if preexec_fn:
        preexec_fn()
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


class Forked:
    """A recipe's script in a process of its own, which is spared the imports. It is handled like a `Popen`."""

    def __init__(self, command, env, log, preexec_fn=None):
        log.touch()
        self._process = fork(_run_script, command[1:], env, log, preexec_fn)
        self.pid, self.kill = self._process.pid, self._process.kill

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, "The recipe hung."
        return self.poll()


@contextmanager
def _running(name, overrides, log, env, fresh=False, **options):
    # submit has no slow imports to be spared.
    if fresh or name == "submit" or options.keys() - {"preexec_fn"} or env.keys() - READ_LATE:
        with log.open("w") as file:
            variables = ENVIRONMENT | env
            process = subprocess.Popen(command(name, *overrides), env=variables, stdout=file, stderr=file, **options)
    else:
        process = Forked(command(name, *overrides), env, log, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def recipe(name, *overrides, succeeds=True, env=None, **options):
    """Gives what it printed. With `fresh=True`, or an option such as `cwd`, it starts a new Python, as a user does."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        with _running(name, overrides, log, env or {}, **options) as process:
            status = process.wait(900)
        output = log.read_text()
    assert (status == 0) == succeeds, output
    return output


@contextmanager
def started(name, overrides, logs, ranks=1, env=None):
    """One process for each rank, which logs to `logs/rank-N.log`. None outlives the block."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(_running(name, overrides, logs / f"rank-{rank}.log", place | (env or {})))
            for rank, place in enumerate(rank_environments(ranks))
        ]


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


def contents(folder):
    """Every file's bytes, by its path in the folder. A lock is rewritten by whoever takes it."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.endswith("lock"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
