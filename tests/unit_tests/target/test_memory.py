"""The dry run's figures for the target, against the tensors that a real pass makes."""

import pytest
import torch

from benchmarks.gauges import LiveBytes
from megatron_ext.target.config import TargetConfig
from megatron_ext.target.decoding import choose_decoding
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.memory import TargetMemory
from tests.support.runs import train
from tests.support.targets import load_target, save_target


@pytest.mark.parametrize(("family", "attention"), [("llama", None), ("gpt_oss", None), ("gpt_oss", "eager")])
def test_the_estimate_of_a_pass_is_near_its_peak(tmp_path, family, attention):
    folder, length = save_target(tmp_path, family, num_hidden_layers=2, intermediate_size=512), 1500
    target = load_target(folder, [1], attention=attention)
    with LiveBytes() as live:
        target.read(torch.randint(256, (length,)), [length])
    memory = TargetMemory(TargetFiles(TargetConfig(str(folder), attention=attention)), "cpu")
    assert 0.7 < memory.reading(length, length, taps=1) / live.peak < 1.5


def test_the_dry_run_counts_the_kv_caches(tiny_run, tiny_target, tiny_data, log):
    per_token = choose_decoding(load_target(tiny_target, []), 0).bytes_per_token
    train(*tiny_run, "data.train=null", f"data.eval={tiny_data[1]}", "dry_run=true")
    assert f"KV cache in generation and evaluation: {1000 * per_token / 1e6:.2f} MB for each 1,000 tokens" in log.text
    assert "target's activations: " in log.text
