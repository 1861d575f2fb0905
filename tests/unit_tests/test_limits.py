"""Settings far past any real use are refused at once, and the highest that pass work."""

import dataclasses

import pytest

from megatron_ext.api import Config, UserError
from tests.support.runs import column, train


def whole_numbers():
    for section in dataclasses.fields(Config):
        if dataclasses.is_dataclass(section.type):
            for key in dataclasses.fields(section.type):
                if key.type in (int, int | None):
                    yield pytest.param(section.name, key.name, 2**64, id=f"{section.name}.{key.name}")


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        *whole_numbers(),
        ("parallel", "timeout_s", 1e18),
        ("optimizer", "lr", 1e300),
        ("optimizer", "muon_steps", 10**9),
        ("precision", "initial_loss_scale", 1e300),
        ("data", "workers", 10**6),
        ("slurm", "time", "9" * 400),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_setting_past_its_limit_is_refused_by_name(section, key, value):
    with pytest.raises(UserError, match=rf"{section}\.{key}"):
        dataclasses.replace(getattr(Config(), section), **{key: value})


def test_a_run_at_the_limits(tiny_run, tmp_path):
    counts = ["train.epochs", "train.micro_batch_tokens", "train.max_skipped_steps", "checkpoint.every"]
    counts += ["checkpoint.keep", "log.straggler_patience", "data.max_length", "train.global_batch_size"]
    highest = [f"train.seed={2**64 - 1}", "parallel.timeout_s=1e9", *(f"{key}={10**18}" for key in counts)]
    train(*tiny_run, *highest, "train.max_steps=2")
    assert column(tmp_path / "run", "step") == [1, 2]
