"""The target in this process, loaded when it is first needed."""

import gc
import logging
import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from megatron_ext.backends.base import Generation, Host, Reader, Transcriber, Writer
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.drafting.speculation import Transcript
from megatron_ext.errors import require
from megatron_ext.features.cache import usable_prefixes
from megatron_ext.features.fidelity import SAMPLE_TOKENS, Fidelity, compare_with_fp8
from megatron_ext.features.live import LiveFeatures, live_features
from megatron_ext.features.source import Sample
from megatron_ext.generation.local import LocalModel
from megatron_ext.kernels.launch import INTERPRETED
from megatron_ext.parallel.memory import free_bytes
from megatron_ext.parallel.world import Poll
from megatron_ext.target.decoding import Request, Sampling, Scheduler, choose_decoding
from megatron_ext.target.decoding.capacity import Demand, fit_capacity
from megatron_ext.target.loading import load_target
from megatron_ext.target.memory import TargetMemory
from megatron_ext.target.model import Target, packing_limit
from megatron_ext.target.modes import choose_mode

logger = logging.getLogger(__name__)


@dataclass
class _Loaded:
    """The target's layers, if they are loaded, and the kernels that they use."""

    target: Target | None = None
    kernels: str = "torch"


class TransformersBackend(Reader, Writer):
    """Each rank holds the target's layers, or with `target.shard` a part of each."""

    loads_layers = True
    may_refuse = False

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.is_sharded = host.config.target.shard and host.world.size > 1
        self._loaded = host.shared(_Loaded)

    def target(self, taps: Sequence[int], has_images: bool = False) -> Target:
        if has_images and self._loaded.target and not self._loaded.target.vision:
            self.release()
        config, world, files = self.host.config, self.host.world, self.host.files
        kernels = self._wanted_kernels()
        if self._loaded.target is None:
            frozen, shards = self.host.embedding_and_head, world.size if self.is_sharded else 1
            logger.info("Loading the layers of %s in %s.", files.name, frozen.embedding.dtype)
            with world.together():
                images = self.host.chat.images if has_images else None
                self._loaded.target = load_target(files, frozen, taps, shards, kernels, images)
            # Decoding a batch may take any time, as long as the passes keep coming.
            self._loaded.target.model.register_forward_pre_hook(lambda *_: world.watchdog.heartbeat())
        elif kernels != self._loaded.kernels:
            with world.together():
                choose_mode(self._loaded.target, kernels, config.target.attention is not None)
        self._loaded.target.taps, self._loaded.kernels = list(taps), kernels
        return self._loaded.target

    def _wanted_kernels(self) -> str:
        """Returns the target's kernels.

        Unless the user chose, a GPU tries the fused path, even before any draft's trial.
        """
        config, on_gpu = self.host.config, self.host.world.device.type == "cuda"
        if config.draft.kernels == "torch" or not (on_gpu or INTERPRETED):
            return "torch"
        is_open = config.draft.kernels == "auto" or "draft.kernels" in config.filled
        if is_open and on_gpu and not self.is_sharded:  # The ranks of a sharded target could not fall back one by one.
            return "auto"
        return "triton" if config.draft.kernels == "triton" else "torch"

    def release(self) -> None:
        self._loaded.target = None
        if self.host.world.device.type == "cuda":
            gc.collect()  # A sharded model refers to itself.

    def features(self, corpus: Corpus, taps: Sequence[int], beside_training: bool, fp8: bool = False) -> LiveFeatures:
        key = "train.micro_batch_tokens" if beside_training else "features.shard_tokens"
        limit = packing_limit(self.host.files.config)
        require(
            not self.is_sharded or self.host.config.get(key) <= limit,
            f"Past {limit} tokens at once, a conversation's states from {self.host.files.name} depend on what it is "
            f"packed with. Set {key}={limit}, or target.shard=false.",
        )
        target, prefixes = self.target(taps, corpus.has_images), usable_prefixes(corpus, self.host.files.config)
        with self.host.world.together():
            return live_features(target, corpus, prefixes, self.host.config.features.kept_tokens, fp8)

    def fp8_comparison(self, corpus: Corpus, taps: Sequence[int]) -> Callable[[], Fidelity]:
        target = self.target(taps, corpus.has_images)
        exact = Sample(LiveFeatures(target), corpus, target.device)
        return lambda: compare_with_fp8(target, exact.batches(SAMPLE_TOKENS))

    def transcriber(self, taps: Sequence[int], requests: Sequence[Request]) -> Transcriber:
        sampling, has_images = requests[0].sampling, any(request.images for request in requests)
        target, free = self.target(taps, has_images), free_bytes(self.host.world)

        def answer(requests: Sequence[Request], poll: Poll) -> Generator[tuple[int, Transcript]]:
            if not requests:
                return
            prompt = max(len(request.prompt) for request in requests)
            longest = prompt + sampling.max_new_tokens + max(request.beyond for request in requests)
            demand = Demand(len(requests), prompt, longest, self.host.config.eval.batch_size)
            with self._decoder(target, demand, free, poll) as decoder:
                for done in decoder.run(requests):
                    yield done.request.index, Transcript.of(done)

        return answer

    @contextmanager
    def _decoder(
        self, target: Target, demand: Demand, free: int, poll: Poll, context: int = sys.maxsize
    ) -> Iterator[Scheduler]:
        world = self.host.world
        decoding = choose_decoding(target, demand.longest)
        memory = TargetMemory(self.host.files, world.device.type)
        capacity = fit_capacity(decoding, memory, len(target.taps), demand, free)
        logger.info(
            "The target decodes %s: %d answers at once, in a KV cache of %s tokens.",
            *(decoding, capacity.slots, f"{capacity.tokens:,}"),
        )

        def before_a_step() -> None:
            world.watchdog.heartbeat()  # A replayed graph calls none of the model's hooks.
            poll()

        with Scheduler(decoding.runner(target, capacity), context, before_a_step) as decoder:
            yield decoder
        logger.info(
            "The decoder took %d steps, with %.0f%% of its slots in use.", decoder.steps, 100 * decoder.occupancy
        )
        if world.device.type == "cuda":
            torch.cuda.empty_cache()  # NCCL and an engine can't take memory from torch's allocator.

    def can_capture(self, answers: Sampling, writes_prompts: bool) -> bool:
        return not self.is_sharded

    def my_batches(self, pending: np.ndarray, lengths: np.ndarray) -> Iterable[np.ndarray]:
        """The longest prompts go first, so that a lack of memory shows at once, and a prefill needs little padding."""
        one_each: Any = pending[np.argsort(-lengths[pending], kind="stable"), None]
        return one_each if self.is_sharded else self.host.world.deal(one_each)

    def answerer(self, generation: Generation) -> LocalModel:
        if self.is_sharded:
            logger.warning(
                "A sharded target generates very slowly: every rank answers the same prompts, and each token gathers "
                "all the weights. Set engine.python, or serve the target yourself and set generate.server."
            )
        capture = generation.captured.add if generation.captured else None
        target = self.target(generation.taps, generation.has_images)
        limits, samplings = generation.limits, generation.samplings
        written = max(samplings.answers.max_new_tokens, samplings.prompts.max_new_tokens)
        # With no more slots than its share of the prompts, no rank takes the work that another is about to ask for.
        share = math.ceil(generation.pending / self.ranks_at_work)
        longest = min(limits.prompt + written, limits.context)
        demand = Demand(share, limits.prompt, longest, self.host.config.generate.batch_size)
        open_decoder = partial(self._decoder, target, demand, free_bytes(self.host.world), context=limits.context)
        return LocalModel(open_decoder, self.host.chat, samplings, limits, capture)
