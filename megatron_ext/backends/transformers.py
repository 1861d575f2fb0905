"""The target in this process, loaded when it is first needed."""

import gc
import logging
from collections.abc import Iterable, Sequence

import numpy as np

from megatron_ext.backends.base import Generation, Host, Reader, Transcriber, Writer
from megatron_ext.data.chat.images import Images
from megatron_ext.data.corpus.stored import Corpus
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.drafting.speculation import Transcript, speculate, transcribe
from megatron_ext.errors import require
from megatron_ext.features.cache import usable_prefixes
from megatron_ext.features.live import LiveFeatures, live_features
from megatron_ext.generation.local import LocalModel
from megatron_ext.kernels.launch import INTERPRETED
from megatron_ext.parallel.world import Poll
from megatron_ext.target.decoding import Sampling
from megatron_ext.target.loading import choose_mode, load_target
from megatron_ext.target.model import Target, packing_limit

logger = logging.getLogger(__name__)


class TransformersBackend(Reader, Writer):
    """Each rank holds the target's layers, or with `target.shard` a part of each."""

    loads_layers = True
    may_refuse = False

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.in_step = host.config.target.shard and host.world.size > 1
        self._target: Target | None = None
        self._kernels = "torch"

    def target(self, taps: Sequence[int], has_images: bool = False) -> Target:
        """It takes the torch path until a trial has settled `draft.kernels`."""
        if has_images and self._target and not self._target.vision:
            self.release()
        config, world, files = self.host.config, self.host.world, self.host.files
        can_fuse = world.device.type == "cuda" or INTERPRETED
        kernels = "triton" if config.draft.kernels == "triton" and can_fuse else "torch"
        if self._target is None:
            frozen, shards = self.host.embedding_and_head, world.size if self.in_step else 1
            logger.info("Loading the layers of %s in %s.", files.name, frozen.embedding.dtype)
            with world.together():
                images = self.host.chat.images if has_images else None
                self._target = load_target(files, frozen, taps, shards, kernels, images)
            # Decoding a batch may take any time, as long as the passes keep coming.
            self._target.model.register_forward_pre_hook(lambda *_: world.watchdog.heartbeat())
        elif kernels != self._kernels:
            with world.together():
                choose_mode(self._target, kernels, config.target.attention is not None)
        self._target.taps, self._kernels = list(taps), kernels
        return self._target

    def release(self) -> None:
        self._target = None
        if self.host.world.device.type == "cuda":
            gc.collect()  # A sharded model refers to itself.

    def features(self, corpus: Corpus, taps: Sequence[int], beside_training: bool) -> LiveFeatures:
        key = "train.micro_batch_tokens" if beside_training else "features.shard_tokens"
        limit = packing_limit(self.host.files.config)
        require(
            not self.in_step or self.host.config.get(key) <= limit,
            f"Past {limit} tokens at once, a conversation's states from {self.host.files.name} depend on what it is "
            f"packed with. Set {key}={limit}, or target.shard=false.",
        )
        target, prefixes = self.target(taps, corpus.has_images), usable_prefixes(corpus, self.host.files.config)
        with self.host.world.together():
            return live_features(target, corpus, prefixes, self.host.config.features.kept_tokens)

    def transcriber(
        self,
        taps: Sequence[int],
        sampling: Sampling,
        beyond: int = 0,
        draft: Drafter | None = None,
        has_images: bool = False,
    ) -> Transcriber:
        target, embedding = self.target(taps, has_images), self.host.embedding_and_head.embedding

        def answer(
            prompts: Sequence[list[int]], images: Sequence[Images], seeds: Sequence[int], poll: Poll
        ) -> list[Transcript]:
            decoder = draft.decoder(embedding, len(prompts)) if draft and target.can_rewind else None
            with target.polling(poll):
                if decoder:
                    return speculate(target, decoder, prompts, self.host.config.eval.guesses, sampling, seeds, images)
                return transcribe(target, prompts, sampling, seeds, beyond, images)

        return answer

    def can_capture(self, answers: Sampling, writes_prompts: bool) -> bool:
        return not self.in_step

    def my_batches(self, pending: np.ndarray, lengths: np.ndarray) -> Iterable[np.ndarray]:
        """A batch is padded to its longest prompt. The longest go first, so that a lack of memory shows at once."""
        size, ordered = self.host.config.generate.batch_size, pending[np.argsort(-lengths[pending], kind="stable")]
        batches = np.split(ordered, range(size, len(ordered), size))
        return batches if self.in_step else self.host.world.deal(batches)

    def answerer(self, generation: Generation) -> LocalModel:
        if self.in_step:
            logger.warning(
                "A sharded target generates very slowly: every rank answers the same prompts, and each token gathers "
                "all the weights. Set engine.python, or serve the target yourself and set generate.server."
            )
        capture = generation.captured.add if generation.captured else None
        target = self.target(generation.taps, generation.has_images)
        return LocalModel(target, self.host.chat, generation.samplings, generation.limits, capture)
