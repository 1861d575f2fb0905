import json

import pytest

from megatron_ext.kernels.launch import watch_launches
from tests.support.runs import column, draft_difference, train
from tests.support.targets import conversations, write_lines


def test_a_whole_run_on_the_fused_path_trains_exports_and_evaluates_as_the_torch_path(plain_settings, device, tmp_path):
    data = write_lines(tmp_path / "train.jsonl", conversations(3))
    held_out = write_lines(tmp_path / "eval.jsonl", conversations(1, 5))
    settings = [*plain_settings, f"data.train={data}", f"data.eval={held_out}", f"parallel.device={device.type}"]
    settings += ["precision=fp32", "target.dtype=float32", "train.global_batch_size=2", "draft.depth=2"]
    launched = {"torch": set(), "triton": set()}
    for kernels, names in launched.items():
        with watch_launches(lambda launch, names=names: names.add((launch.kernel.__name__, launch.arguments[0].shape))):
            train(*settings, f"draft.kernels={kernels}", f"output_dir={tmp_path / kernels}")
    assert not launched["torch"]
    assert len({shape for name, shape in launched["triton"] if name == "head_loss"}) >= 3  # The trial, and each step.
    fused, plain = tmp_path / "triton", tmp_path / "torch"
    assert column(fused, "loss") == pytest.approx(column(plain, "loss"), rel=1e-5)
    assert draft_difference(fused, plain) < 1e-4
    found, expected = (json.loads((folder / "eval.json").read_text()) for folder in (fused, plain))
    assert found["acceptance_length"] == expected["acceptance_length"]
