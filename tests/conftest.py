import gc
import logging
import os
import shutil

import pytest
import torch

from megatron_ext.target.unasked import hide_gpu_libraries
from tests.support.runs import PLAIN, train
from tests.support.targets import conversations, save_target, write_lines

LONGEST_FILES = ["test_layouts", "test_interpreter", "test_docs", "test_refresh_kills", "test_images", "test_refresh"]
"""These start first, so that no worker is left alone with one at the end."""

hide_gpu_libraries()  # Some tests build a hybrid with transformers alone, before any target is named.
torch.set_num_threads(1)  # The tensors are tiny, and several ranks share the cores.
# Every child inherits this. Gloo's threads then spin less when ranks outnumber the cores.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tier, unless a path or -k is given")


def pytest_collection_modifyitems(config, items):
    if config.option.quick and not (config.option.file_or_dir or config.option.keyword):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    else:
        items.sort(key=lambda item: [*LONGEST_FILES, item.path.stem].index(item.path.stem))


@pytest.fixture(autouse=True)
def short_garbage_collections():
    """Each run collects garbage, and would walk all that has been imported: a fifth of a tiny run's time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "megatron_ext")
    return caplog


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """23 conversations to train on, and 4 others."""
    folder = tmp_path_factory.mktemp("data")
    return write_lines(folder / "train.jsonl", conversations(23)), write_lines(
        folder / "eval.jsonl", conversations(4, 5)
    )


@pytest.fixture(scope="session")
def tiny_settings(tiny_target, tiny_data):
    """Five steps an epoch, the last of three conversations. The optimizer, the start and the loss are the defaults."""
    return [
        "train.epochs=null",
        "data.held_out=0",
        f"target.name={tiny_target}",
        f"data.train={tiny_data[0]}",
        "draft.vocab_size=200",
        "draft.depth=3",
        "train.global_batch_size=5",
        "train.micro_batch_tokens=128",
        "optimizer.lr=1e-2",
        "optimizer.eps=1e-5",
        "eval.max_new_tokens=16",
        "log.every=1",
        "log.tensorboard=false",
        "parallel.device=cpu",
    ]


@pytest.fixture
def tiny_run(tiny_settings, tmp_path):
    return [*tiny_settings, f"output_dir={tmp_path / 'run'}"]


@pytest.fixture(scope="session")
def plain_settings(tiny_settings):
    """For tests that compare runs whose rounding differs, or that go on from a stored run of an old release."""
    return [*PLAIN, *tiny_settings]


@pytest.fixture
def plain_run(plain_settings, tmp_path):
    return [*plain_settings, f"output_dir={tmp_path / 'run'}"]


@pytest.fixture(scope="session")
def _evaluated_run(tiny_settings, tiny_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    settings = [*tiny_settings, f"data.eval={tiny_data[1]}", "train.max_steps=2", "eval.max_new_tokens=6"]
    train(*settings, f"output_dir={folder}")
    return folder, settings


@pytest.fixture
def evaluated_run(_evaluated_run, tmp_path):
    """A copy of a finished run of two steps, and its settings."""
    folder, settings = _evaluated_run
    return shutil.copytree(folder, tmp_path / "run"), [*settings, f"output_dir={tmp_path / 'run'}"]
