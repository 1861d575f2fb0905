"""Resident memory on a CPU against a conversation's length, for the target's pass and the draft's step."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig

from benchmarks.gauges import extra_peak_bytes
from megatron_ext import api
from megatron_ext.data.templating import Example
from megatron_ext.drafting.protocols import Seeded
from megatron_ext.features.live import compute_features
from megatron_ext.methods import METHODS
from megatron_ext.stages.estimate import estimate
from megatron_ext.target.files import TargetFiles
from megatron_ext.target.loading import random_target

LENGTHS = (2048, 4096, 8192, 16_384, 32_768)
_SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "vocab_size": 1024}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_FAMILIES = {"llama": {}, "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2}}
_SETTINGS = ["draft.taps=[1,2,3]", "draft.depth=3", "draft.vocab_size=1024", "draft.kernels=torch"]


def memory_by_length(scratch: Path, lengths: tuple[int, ...] = LENGTHS) -> None:
    """Each figure comes from a process of its own, whose allocator has nothing to reuse."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    print("One conversation, all supervised, K = 3, fp32. MB beyond the weights: measured, and the dry run's.")
    with ProcessPoolExecutor(1, processes, max_tasks_per_child=1) as pool:
        for family, changes in _FAMILIES.items():
            AutoConfig.for_model(family, **_SIZES, **_HEADS, **changes).save_pretrained(scratch / family)
            for length in lengths:
                reading, whole = (pool.submit(_peak, scratch / family, length, step).result() for step in (False, True))
                print(f"  {family:8}{length:7,} tokens: the target's pass {reading}; with the draft's step {whole}")


def _peak(folder: Path, length: int, with_step: bool) -> str:
    limits = [f"data.max_length={length}", f"train.micro_batch_tokens={length}"]
    config = api.load_config([f"target.name={folder}", f"output_dir={folder / 'unused'}", *_SETTINGS, *limits])
    files, method = TargetFiles(config.target), METHODS[config.draft.method]()
    spec = method.new_spec(files, config.draft)
    target = random_target(files.model_config, torch.device("cpu"), torch.float32, spec.taps, "torch")
    draft = method.draft_type(spec, torch.arange(spec.vocab_size))
    objective = method.objective(draft, target.embedding_and_head, config.draft)

    def work(tokens: int) -> None:
        ids = np.random.default_rng(0).integers(spec.target_vocab_size, size=tokens, dtype=np.int32)
        step = [Seeded(Example(ids, np.arange(tokens) > 0), (0,))]
        (batch,) = objective.plan(step, [step])
        batch = replace(batch, features=compute_features(target, batch))
        if with_step:
            objective(batch).loss.backward()

    work(16)  # Reads the libraries' code in.
    measured, expected = extra_peak_bytes(lambda: work(length), "cpu"), estimate(config, files, spec, "cpu", 1)
    parts = ["target's activations", *(["draft's activations"] if with_step else [])]
    return f"{measured / 1e6:4.0f}, {(expected.held['features'] + max(map(expected.in_turn.get, parts))) / 1e6:4.0f}"
