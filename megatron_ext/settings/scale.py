"""The size of a job: its target, its corpus and its devices, and about how long each part of its work takes.

The speeds are fixed figures and not measured ones, so that a command gives the same settings each time it is run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.hardware.roofline import ModelShape
from megatron_ext.target.decoding.capacity import MOST_SLOTS
from megatron_ext.target.size import TargetSize

_GPU_FLOPS = 250e12
"""A quarter of an H100's peak in bf16."""
_CPU_THREAD_FLOPS = 55e9
_GPU_DECODING_STEP_S = 0.02
"""The time of one decoding step of an 8B target in a CUDA graph, with 256 rows of 1,000 tokens."""
_CPU_DECODING_COST = 5.0
"""A CPU's time to decode a token, over its time to read one."""
_CHAIN_FLOPS, _BLOCK_FLOPS = 300, 1000
"""The FLOPs of training on one answer token, in units of the target's width squared."""


@dataclass(frozen=True)
class CorpusSize:
    """The sizes of the rows that are trained on."""

    lengths: np.ndarray
    answers: np.ndarray
    """Each row's supervised tokens."""
    repeats: np.ndarray
    """The number of times that an epoch has each row."""
    common_tokens: int = 0
    """The tokens in prefixes that many rows share, which the target reads only once."""
    borrowed: Sequence[int] = ()
    """The number of those common tokens that each row takes from another row."""

    @classmethod
    def of(cls, corpus: Corpus, weights: Sequence[float]) -> Self:
        rows = corpus.trained
        repeats = np.array(weights, float)[corpus.sources[rows]]
        common_tokens, borrowed = corpus.prefixes.common()
        return cls(corpus.lengths[rows], corpus.supervised[rows], repeats, common_tokens, borrowed[rows].tolist())

    @classmethod
    def guessed(cls, prompt_lengths: np.ndarray, max_new_tokens: int) -> Self:
        """Estimates a corpus that is still to be generated: one answer for each prompt, of half the greatest length."""
        rows, answer = np.ones(len(prompt_lengths)), max_new_tokens // 2 + 1
        return cls(prompt_lengths + answer, rows * answer, rows)

    def with_guessed(self, guessed: Self) -> Self:
        return replace(
            self,
            lengths=np.concatenate([self.lengths, guessed.lengths]),
            answers=np.concatenate([self.answers, guessed.answers]),
            repeats=np.concatenate([self.repeats, guessed.repeats]),
        )

    @property
    def rows_an_epoch(self) -> float:
        return float(self.repeats.sum())

    @property
    def answer_tokens_an_epoch(self) -> float:
        return float(self.repeats @ self.answers)

    @property
    def mean_answer(self) -> float:
        return self.answer_tokens_an_epoch / self.rows_an_epoch

    @property
    def mean_length(self) -> float:
        return float(self.repeats @ self.lengths) / self.rows_an_epoch


@dataclass(frozen=True)
class Devices:
    """The devices of all ranks together."""

    type: str
    ranks: int
    flops: float
    """The total FLOP/s of the devices."""

    @classmethod
    def here(cls, device_type: str, ranks: int) -> Self:
        each = _GPU_FLOPS if device_type == "cuda" else _CPU_THREAD_FLOPS * torch.get_num_threads()
        return cls(device_type, ranks, ranks * each)


@dataclass(frozen=True)
class Scale:
    """All that the rules for the open settings look at."""

    width: int
    mlp_width: int
    context: int | None
    target: TargetSize
    served: ModelShape
    """The target as an engine runs it on a GPU."""
    corpus: CorpusSize
    devices: Devices
    is_cached: bool
    """True if the corpus's features are on disk already."""
    guesses_in_blocks: bool
    has_only_full_attention: bool = True
    """True if the target has no windows and no recurrent layers."""

    @property
    def usual_draft_s(self) -> float:
        """The seconds of training on one answer token, estimated before the draft's shape is known."""
        return (_BLOCK_FLOPS if self.guesses_in_blocks else _CHAIN_FLOPS) * self.width**2 / self.devices.flops

    @cached_property
    def reading_s(self) -> float:
        """The seconds that the target needs to read the corpus once."""
        if self.is_cached:
            return 0.0
        whole = self.target.flops(self.corpus.lengths.tolist(), int(self.corpus.answers.sum()))
        return (whole - self.target.flops(list(self.corpus.borrowed), 0)) / self.devices.flops

    def answering_s(self, prompts: int, new_tokens: int, batch_size: int | None) -> float:
        """Returns the seconds that the target needs to answer that many prompts like the corpus's."""
        prompt = round(self.corpus.mean_length - self.corpus.mean_answer)
        reading = prompts * self.target.flops([prompt], 1) / self.devices.flops
        if self.devices.type == "cuda":
            batches = math.ceil(prompts / ((batch_size or MOST_SLOTS["cuda"]) * self.devices.ranks))
            return reading + batches * new_tokens * _GPU_DECODING_STEP_S
        decoding = _CPU_DECODING_COST * prompts * self.target.flops([new_tokens], new_tokens)
        return reading + decoding / self.devices.flops
