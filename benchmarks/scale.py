"""Start-up, resume, step and memory against the number of conversations, which are tiny, as the target is."""

import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.gauges import resident_bytes
from benchmarks.overheads import in_a_fresh_process
from megatron_ext import api
from megatron_ext.backends.transformers import TransformersBackend
from megatron_ext.files import read_journal
from megatron_ext.run.session import open_session
from megatron_ext.stages.cache_features import cache_features
from megatron_ext.target.model import States

_VOCABULARY, _TOKENS, _TAP = 64, 6, 1


def measure(scratch: Path, tiny: bool) -> None:
    """Each time is a new process's, from launch to exit. A start-up from the caches and a resume each take one step."""
    steps, figures, target = 4 if tiny else 400, [], _save_target(scratch / "target")
    for count in (20, 200) if tiny else (100_000, 1_000_000):
        run, data = scratch / str(count), _write_data(scratch / f"{count}.jsonl", count)
        settings = [f"target.name={target}", f"data.train={data}", f"output_dir={run}", f"train.max_steps={2 * steps}"]
        settings += [f"draft.taps=[{_TAP}]", "draft.depth=2", "features.cache=always"]
        settings += ["log.every=1", "log.tensorboard=false", "train.global_batch_size=32", "data.held_out=0"]
        in_a_fresh_process(_cache_in_batches, settings)
        (start, _), (resume, _), (_, peak) = (_timed([*settings, f"train.exit_after_steps={n}"]) for n in (1, 2, steps))
        step = statistics.median(
            row["all_tokens"] / row["all_tokens_per_s"] for row in read_journal(run / "metrics.jsonl")
        )
        figures.append((step, peak))
        print(
            f"{count:,} conversations: start-up {start:.1f} s, resume {resume:.1f} s, "
            f"step {1000 * step:.1f} ms, resident {peak / 1e6:.0f} MB",
            flush=True,
        )
    step, peak = np.divide(figures[1], figures[0])
    print(f"With ten times as many: step {step:.2f} times, resident memory {peak:.2f} times")


def _cache_in_batches(settings: list[str]) -> None:
    """Fills the cache, untimed.

    A CPU reads one conversation a call, at 3 ms each. These are equally long, so they can be a batch.
    """
    with open_session(api.load_config(settings)) as session:
        target = TransformersBackend(session).target([_TAP])

        def read(tokens: Tensor, lengths: Sequence[int], _images: object = ()) -> States:
            states = target.run(tokens.view(len(lengths), -1), position_ids=torch.arange(lengths[0])[None])
            return States(states.aux_hidden_states.flatten(0, 1), states.final.flatten(0, 1))

        with patch.object(target, "read", read):
            cache_features(session)


def _timed(settings: list[str]) -> tuple[float, int]:
    """Returns the seconds and the peak resident bytes of a training run."""
    started = time.perf_counter()
    peak = in_a_fresh_process(_peak_of, settings)
    return time.perf_counter() - started, peak


def _peak_of(settings: list[str]) -> int:
    api.train(api.load_config(settings))
    return resident_bytes("VmHWM")


def _save_target(folder: Path) -> Path:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=_VOCABULARY, **sizes)).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(_VOCABULARY)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder)
    return folder


def _write_data(path: Path, count: int) -> Path:
    mask = [int(place >= 2) for place in range(_TOKENS)]
    with path.open("w") as file:
        for ids in np.random.default_rng(0).integers(_VOCABULARY, size=(count, _TOKENS)):
            print(json.dumps({"input_ids": ids.tolist(), "loss_mask": mask}), file=file)
    return path
