"""The dry run's speed and memory, against three whole jobs on an H100 80GB HBM3 at commit 542079b.

No constant was fitted on these jobs. The rates are from the target's pass and from decoding, and the host's wait is
from the draft's step alone. Like these jobs, the estimate lets 72% of chains go on at each depth.
"""

import numpy as np
import pytest

from megatron_ext.api import load_config
from megatron_ext.run.device import planned_devices
from megatron_ext.run.duration import Duration
from megatron_ext.run.job import Data, Job
from megatron_ext.run.needs import estimate_for
from megatron_ext.run.resolve import resolve_inputs
from megatron_ext.run.session import open_session
from megatron_ext.settings.scale import CorpusSize
from tests.support.large_models import save_with_tokenizer

COMMON = "dry_run=true plan.gpu=h100 slurm.gpus_per_node=1 train.epochs=1 draft.depth=7 draft.intermediate_size=12288"
COMMON += " optimizer.muon_steps=5 draft.loss_vocab_size=null data.max_length=4096"
EAGLE3 = "draft.vocab_size=32768 draft.freeze_head=false train.global_batch_size=48"
DSPARK = "draft=dspark draft.layers=5 draft.chain_top_k=null draft.block.mask_token_id=0 train.global_batch_size=24"
PLAIN = "target.fp8=false train.micro_batch_tokens=8192 draft.chunk_rows=16384"
LARGE = "target.fp8=true train.micro_batch_tokens=16384 draft.chunk_rows=131072"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_with_tokenizer("qwen3-8b", tmp_path_factory.mktemp("qwen"))


@pytest.mark.parametrize(
    ("settings", "tokens_per_s", "peak_gb"),
    [(f"{EAGLE3} {PLAIN}", 23_200, 27.8), (f"{EAGLE3} {LARGE}", 36_200, 42.4), (f"{DSPARK} {PLAIN}", 12_200, 47.0)],
    ids=["eagle3", "eagle3 in fp8", "dspark"],
)
def test_speed_and_memory_are_near_the_measured(target, tmp_path, settings, tokens_per_s, peak_gb):
    lengths = np.linspace(490, 2450, 1488).astype(int)  # They had 2 to 10 exchanges, and 1,470 tokens on average.
    data = Data(CorpusSize(lengths, (0.7 * lengths).astype(int), np.ones(len(lengths))))
    config = load_config([f"target.name={target}", f"output_dir={tmp_path}", *f"{COMMON} {settings}".split()])
    with open_session(config) as session:
        job = Job.of(resolve_inputs(session), data, planned_devices(session))
        duration, peak = Duration(job), estimate_for(job.session, job.spec, job.scale).peak
        epoch_s = duration.targets_epoch + duration.drafts_epoch + duration.steps * duration.optimizers_step
    assert lengths.sum() / epoch_s == pytest.approx(tokens_per_s, rel=0.25)
    assert peak / 1e9 == pytest.approx(peak_gb, rel=0.15)
