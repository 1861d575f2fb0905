"""Resident memory on a CPU against a conversation's length, for the target's pass and the draft's step."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig

from benchmarks.gauges import extra_peak_bytes, resident_bytes
from benchmarks.overheads import in_a_fresh_process
from benchmarks.workload import PLAIN_DRAFT
from megatron_ext import api
from megatron_ext.data.chat.rows import Example
from megatron_ext.drafting.protocols import Seeded
from megatron_ext.features.live import LiveFeatures
from megatron_ext.methods import METHODS
from megatron_ext.run.memory import estimate
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.loading import random_target

_LENGTHS = (2048, 4096, 8192, 16_384, 32_768)
_SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "vocab_size": 1024}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_FAMILIES = {"llama": {}, "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2}}
_SETTINGS = ["draft.taps=[1,2,3]", "draft.depth=3", "draft.vocab_size=1024", "draft.kernels=torch", *PLAIN_DRAFT]


def memory_by_length(scratch: Path, tiny: bool) -> None:
    """Measures memory at each length, in a fresh process whose allocator has nothing to reuse."""
    print("One conversation, all supervised, K = 3, fp32. MB beyond the weights, with the dry run's in brackets:")
    for family, changes in _FAMILIES.items():
        AutoConfig.for_model(family, **_SIZES, **_HEADS, **changes).save_pretrained(scratch / family)
        for length in [64] if tiny else _LENGTHS:
            print(f"  {family:8}{length:7,} tokens: {in_a_fresh_process(_peaks, scratch / family, length)}", flush=True)


def _peaks(folder: Path, length: int) -> str:
    limits = [f"data.max_length={length}", f"train.micro_batch_tokens={length}"]
    config = api.load_config([f"target.name={folder}", f"output_dir={folder / 'unused'}", *_SETTINGS, *limits])
    files, method = TargetFiles(config.target), METHODS[config.draft.method]()
    spec = method.new_spec(files, config.draft)
    target = random_target(files.model_config, torch.device("cpu"), torch.float32, spec.taps, "torch")
    draft = method.draft_type(spec, torch.arange(spec.vocab_size))
    objective = method.objective(draft, target.embedding_and_head, config.draft)

    def work(tokens: int) -> tuple[int, int]:
        ids = np.random.default_rng(0).integers(spec.target_vocab_size, size=tokens, dtype=np.int32)
        step = [Seeded(Example(ids, np.arange(tokens) > 0), (0,))]
        batches, before = list(objective.plan([one.outline for one in step], [step])), resident_bytes("VmRSS")
        reading = extra_peak_bytes(lambda: batches.append(LiveFeatures(target).finish(batches.pop())[0]), "cpu")
        objective(batches[0]).loss.backward()
        return reading, resident_bytes("VmHWM") - before

    work(16)  # Reads the libraries' code in.
    (reading, whole), expected = work(length), estimate(config, files, spec, "cpu", 1)
    features = expected.held["features"]
    targets, drafts = expected.in_turn["target's activations"], expected.in_turn["draft's activations"]
    return (
        f"the target's pass {reading / 1e6:4.0f} ({(features + targets) / 1e6:4.0f}); "
        f"with the draft's step {whole / 1e6:4.0f} ({(features + max(targets, drafts)) / 1e6:4.0f})"
    )
