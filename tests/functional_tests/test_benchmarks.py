"""Each benchmark runs to its last line at tiny size, with our own step in a peer's place. No time is judged."""

import json
import re
import sys
from contextlib import nullcontext

import pytest

from benchmarks import __main__ as benchmarks
from benchmarks import arena, overheads, tune, worker
from tests.support.ranks import FORKS, start_fork_server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("log"),
]  # It restores the level, which the benchmarks set for their process.
LAST_LINES = {
    "step": r"from a gradient of ours: 0\.0e\+00\n  useful FLOP/s: \d",
    "memory": r"256 tokens against 32: \d.*K = 3: \d",
    "dspark": r"from a gradient of ours: 0\.0e\+00\n.*\n  1\.00 of the",
    "mtp": r"64 experts, K = 3.*Gradients differ by 0\.0e\+00",
    "block_agreement": r"(?s)gradient: 0\.0e\+00\n.*ours: \d.*at the first step: (0\.0e|\d\.\de-0[6-9])",
    "mtp_memory": r"64 experts, K = 3.* 1\.00 of the",
    "scale": r"With ten times as many: step \d",
    "states": r"against one plain copy: \d",
    "race": r"(?s)recipe in ours, seed 0.*: \d.*our defaults, seed 0: \d.*We reach that acceptance",
    "sweep": r"The defaults, which are first, have \d",
    "context": r"no window, seed 0: \d.* of the gain",
    "loop": r"outside target, draft and optimizer: \d.*\nChecksums .*: \d",
    "counts": r"ours: [\d.]+ TFLOP",
    "lengths": r"gpt_oss +64 tokens: the target's pass +\d",
    "monitoring": r"Straggler detector: \d",
    "preparation": r"One conversation of 20 turns: \d",
    "estimate": r"GB estimated, [\d.]+ GB measured",
    "repeats": r"of its time: \d.*of its bytes: 0\.[2-5]",
    "pipeline": r"capture=false: generate \d.*\n  with capture it takes \d",
}


@pytest.fixture(scope="module")
def settings(plain_settings, tmp_path_factory):
    small = ["draft.intermediate_size=48", "draft.attention_init=random", "data.eval=null", "train.epochs=1"]
    small += ["generate.max_new_tokens=4", "data.held_out=0.2"]
    return [*plain_settings, *small, f"output_dir={tmp_path_factory.mktemp('benchmarks')}"]


@pytest.mark.parametrize("name", benchmarks.NAMES)
def test_a_benchmark(name, settings, tiny_data, monkeypatch, capsys):
    # A new Python for each contestant and measure would spend minutes on imports.
    monkeypatch.setattr(arena, "worker_process", lambda _: nullcontext(worker.Worker().answer))
    monkeypatch.setattr(worker, "extra_peak_bytes", lambda work, _: live_bytes(work))
    monkeypatch.setattr(overheads, "FRESH", FORKS)
    start_fork_server()
    options = [
        "--tiny",
        "--peer=ours",
        "--rounds=1",
        "--peer-batch=200",
        "--peer-lr=1e-3",
        "--seeds=1",
        "--trial-seconds=0.2",
    ]
    settings = [*settings, *[f"data.eval={tiny_data[1]}"] * (name in ("race", "context"))]
    monkeypatch.setattr(sys, "argv", ["benchmarks", f"--only={name}", *options, *settings])
    benchmarks.main()
    assert re.search(LAST_LINES[name], capsys.readouterr().out)


def live_bytes(work):
    """A process that has run other tests needs no new memory for so small a step."""
    with worker.LiveBytes() as live:
        work()
    return live.peak


def test_tuning(settings, tiny_data, monkeypatch, capsys):
    settings = [*settings, f"data.eval={tiny_data[1]}"]
    trials = ["--trial", "draft.depth=2", "--trial", "draft.depth=3"]
    monkeypatch.setattr(sys, "argv", ["tune", *settings, "--seconds=0.2", "--cpu-time", *trials])
    tune.main()
    scores = r"(  (held out |data.eval)(  chain of [37]: [\d.]+( \(\S+ to \S+\))?){2}\n){2}"
    assert re.fullmatch(rf"(draft.depth=[23]: [\d,]+ tokens in \d+ s\n{scores}){{2}}", capsys.readouterr().out)


def test_a_worker_in_its_own_process_imports_nothing_that_a_peers_environment_may_lack(monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with arena.worker_process("ours") as ask:
        assert json.loads(ask(json.dumps(["__repr__", {}]))).startswith("<__main__.Worker")
    imported = {line.split("|")[-1].strip().partition(".")[0] for line in capfd.readouterr().err.splitlines()}
    assert "torch" in imported
    assert not imported & {"megatron", "hydra", "omegaconf", "transformers"}
