"""EAGLE-3 training, as the loop sees it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from megatron_ext.data.corpus import Corpus
from megatron_ext.data.order import GlobalBatch
from megatron_ext.eagle3.batch import Batch
from megatron_ext.eagle3.features import FeatureCache, compute_features
from megatron_ext.eagle3.objective import Objective, depth_shares, make_batch
from megatron_ext.target.model import Target


class Eagle3Task:
    def __init__(
        self,
        objective: Objective,
        corpus: Corpus,
        features: FeatureCache | Target,
        device: torch.device,
        seed: int,
    ) -> None:
        self._config, self._flops = objective.settings, objective.flops
        self._corpus, self._features = corpus, features
        self._device, self._seed = device, seed

    def cost(self, conversation: int) -> float:
        config, flops, length = self._config, self._flops, int(self._corpus.lengths[conversation])
        labels = int(self._corpus[conversation].mask.sum())
        depths = config.depth if config.chain_top_k is None else (config.depth + 1) / 2
        rows = labels * depths * config.anchor_fraction
        draft = length * flops.per_token + labels * flops.per_label + flops.depth(1, rows, rows * (length - labels / 2))
        return draft + (self._features.size.flops([length], labels) if isinstance(self._features, Target) else 0)

    def load(self, global_batch: GlobalBatch, packs: Sequence[Sequence[int]]) -> Iterator[Batch]:
        weights = depth_shares([self._corpus[index] for index in global_batch.conversations], self._config)
        for pack in packs:
            seeds = [(self._seed, global_batch.step, index) for index in pack]
            batch = make_batch([self._corpus[index] for index in pack], weights, self._config, seeds)
            if isinstance(self._features, FeatureCache):
                batch = replace(batch, features=self._features.read(pack))
            yield batch.map(lambda tensor: tensor.pin_memory()) if self._device.type == "cuda" else batch

    def to_device(self, batch: Batch) -> Batch:
        return batch.to(self._device)

    def run_target(self, batch: Batch) -> tuple[Batch, float]:
        if isinstance(self._features, FeatureCache):
            return batch, 0.0
        flops = self._features.size.flops(batch.lengths, len(batch.supervised))
        return replace(batch, features=compute_features(self._features, batch)), flops
