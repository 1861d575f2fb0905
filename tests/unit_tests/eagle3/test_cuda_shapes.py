"""The step as a GPU would run it, on tensors that have shapes but no data, so that none can be read by the host."""

from dataclasses import replace

import pytest
import torch

from benchmarks.counts import LONG, SHORT, SPEC, MicroBatch
from benchmarks.default_runs import count_step, resolved
from benchmarks.gauges import LiveBytes
from benchmarks.tally import tallied
from megatron_ext.eagle3.cost import activation_bytes
from megatron_ext.gpu_report.workload import WORKLOADS
from megatron_ext.kernels.launch import watch_launches
from tests.support.paper import paper_config

FUSED = paper_config(kernels="triton")
SHALLOW = replace(SPEC, taps=[1, 2, 3])  # Its target has six layers, and is quick to build.


def test_a_default_step_on_an_h100_keeps_within_its_launches_and_waits(tmp_path):
    """On that card, a trace of a whole step may have 8,000 and 40. The optimizer and cuBLAS's own fills come on top."""
    config, spec = resolved(WORKLOADS["cuda"], "eagle3", tmp_path)
    assert (config.target.fp8, config.draft.chain_top_k, config.draft.depth, spec.vocab_size) == (True, 1, 7, 40_960)
    step = count_step(WORKLOADS["cuda"], config, spec, 72_000)
    assert step.tokens >= 72_000
    assert step.launches <= 6000
    assert 0 < step.waits <= 30


def test_the_fused_path_keeps_within_its_launches_and_bytes():
    draft, target = MicroBatch(LONG, FUSED, SHALLOW).draft_tally(), MicroBatch(SHORT, FUSED).target_tally()
    assert draft.launches.total() <= 1500
    assert draft.other_bytes <= 90e9
    assert draft.product_flops == pytest.approx(95e12, rel=0.01)
    assert draft.launches["attention_forward"] == 3 * FUSED.guesses  # Three chunks.
    assert target.launches.total() <= 1500
    assert target.launches["attention_forward"] == 32


def test_the_torch_path_calls_cudas_own_attention_and_products_of_mixed_types():
    counted = MicroBatch([45, 7], paper_config(depth=3, kernels="torch"), SHALLOW).draft_tally()
    assert counted.launches["_scaled_dot_product_efficient_attention_backward"]
    assert counted.launches["addmm"]
    assert not counted.launches["addmm_"]


def test_an_operand_left_on_the_host_is_refused():
    with pytest.raises(RuntimeError, match="mixes tensors"), tallied(0):
        torch.empty(3, device="meta")[torch.arange(2)]


def draft_peak(work):
    """Without the gradients, which the estimate counts apart."""
    features = work.made_up_features()
    with tallied(0), LiveBytes() as live:
        work.train(features)
    return live.peak - sum(grad.nbytes for grad in work.main_grads)


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize(
    ("tokens", "settings", "flags"),
    [
        (1024, {"depth": 4, "loss": "lk_lambda"}, {}),
        (131_072, {"depth": 2, "anchor_fraction": 0.004}, {"fc_norm": True}),
    ],
)
def test_the_estimate_of_activations_is_near_the_peak_of_live_tensors(tokens, settings, flags, kernels):
    config, spec = paper_config(kernels=kernels, **settings), replace(SHALLOW, **flags)
    peak = draft_peak(MicroBatch([tokens], config, spec, supervised=1))
    assert 0.95 * peak < activation_bytes(spec, config, tokens, 2, "cuda") < 1.2 * peak


def test_the_fused_paths_memory_is_linear_in_the_length_even_in_one_chunk():
    config = paper_config(kernels="triton", depth=2, chunk_rows=1 << 20)
    peaks = [draft_peak(MicroBatch([length], config, SHALLOW)) for length in (32_768, 65_536, 131_072)]
    assert peaks[2] - peaks[1] <= 2.02 * (peaks[1] - peaks[0])


def test_no_kernel_is_compiled_again_for_other_lengths():
    def variants(lengths):
        work, launches = MicroBatch(lengths, replace(FUSED, depth=3), SHALLOW), []
        with tallied(0), watch_launches(launches.append):
            work.train(work.read())
        for launch in launches:
            varying = [
                name
                for name, value in zip(launch.kernel.arg_names, launch.arguments, strict=False)
                if type(value) is int
            ]
            assert set(varying) <= set(launch.kernel.do_not_specialize)
        return {(launch.kernel.__name__, *launch.constants.items()) for launch in launches}

    assert variants([16, 48]) == variants([1001])
