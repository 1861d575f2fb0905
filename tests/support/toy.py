"""A second drafting method, made of plain modules and plain autograd, to show that the stages need none in particular.

It has five taps, two MLP layers, no attention and no decoder, and it guesses all its tokens in one pass.
"""

from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from megatron_ext.drafting.layers import GatedMlp
from megatron_ext.drafting.protocols import Drafter, Method, Objective
from megatron_ext.drafting.vocabulary import read_vocabulary
from megatron_ext.features.batch import Batch, lay_out
from megatron_ext.publishing.folders import exporting, read_config, read_tensors
from megatron_ext.training.task import LossSums


@dataclass(frozen=True)
class ToySpec:
    taps: list[int]
    hidden_size: int
    vocab_size: int
    target_vocab_size: int
    slots: int = 7
    intermediate_size: int = 64
    heads: int = 1
    kv_heads: int = 1
    head_dim: int = 8


class ToyDraft(Drafter):
    def __init__(self, spec, vocabulary):
        super().__init__(spec, vocabulary)
        hidden = spec.hidden_size
        self.input_norm = nn.RMSNorm(len(spec.taps) * hidden)
        self.fc = nn.Linear((len(spec.taps) + 1) * hidden, spec.slots * hidden, bias=False)
        self.layers = nn.ModuleList(GatedMlp(hidden, spec.intermediate_size) for _ in range(2))
        self.lm_head = nn.Linear(hidden, spec.vocab_size, bias=False)

    def forward(self, taps, embeddings):
        """[anchors, ...] -> [anchors, slots, draft vocabulary]."""
        dtype = self.lm_head.weight.dtype
        states = self.fc(torch.cat([self.input_norm(taps.to(dtype)), embeddings.to(dtype)], 1))
        states = states.unflatten(1, (self.spec.slots, -1))
        for layer in self.layers:
            states = states + layer(states)
        return self.lm_head(states)

    def guess_at(self, frozen, tokens, taps, anchors, counts):
        guesses = self.vocabulary[self(taps[anchors], frozen.embedding[tokens[anchors + 1]]).argmax(-1)]
        return [guesses[:, :count] for count in counts]

    def passes(self, count):
        return 1


@dataclass(frozen=True, kw_only=True)
class ToyBatch(Batch):
    anchors: torch.Tensor
    labelled: torch.Tensor
    """[anchors, depth]"""
    shares: torch.Tensor


class ToyObjective(Objective):
    def __init__(self, draft, frozen, depth):
        super().__init__()
        self.draft, self._depth = draft, depth
        self._embedding, self._teacher = frozen.embedding.detach(), frozen.head.restricted(draft.vocabulary)

    def cost(self, length, supervised):
        return length

    def plan(self, step, packs):
        divisor = sum(self._counted(mask).sum() for mask, _ in step)
        for pack in packs:
            batch = lay_out([example for example, _ in pack])
            counted = np.concatenate([self._counted(example.mask) for example, _ in pack] or [[[0] * self._depth]])
            anchors = torch.from_numpy(np.flatnonzero(counted[:, 0]))
            labelled = (anchors[:, None] + 1 + torch.arange(self._depth)).clamp(max=len(batch.tokens) - 1)
            shares = torch.from_numpy(counted / divisor).float()[anchors]
            yield ToyBatch(**vars(batch), anchors=anchors, labelled=labelled, shares=shares)

    def forward(self, batch):
        features = batch.target_states
        logits = self.draft(features.aux_hidden_states[batch.anchors], self._embedding[batch.tokens[batch.anchors + 1]])
        teacher = self._teacher.logits(features.final[batch.labelled]).softmax(-1)
        losses = -(teacher * F.log_softmax(logits[:, : self._depth].float(), -1)).sum(-1)
        return LossSums((losses * batch.shares).sum(), {}, 6.0 * logits.numel() * self.draft.spec.hidden_size)

    def _counted(self, mask):
        """[tokens, depth]: whether the answer goes on unbroken from token t + 1 to token t + 1 + k."""
        ahead = np.lib.stride_tricks.sliding_window_view(np.pad(mask[1:], (0, self._depth)), self._depth)
        return ahead.cumprod(1)


class Toy(Method):
    name, title, draft_type, spec_type = "toy", "Toy", ToyDraft, ToySpec
    config_keys = frozenset(["toy"])

    def new_spec(self, target, config):
        sizes = target.config.hidden_size, min(config.vocab_size, target.config.vocab_size), target.config.vocab_size
        return self.spec_type(config.taps or [1, 2, 3, 4, 6], *sizes)

    def objective(self, draft, frozen, config):
        return ToyObjective(draft, frozen, config.guesses)

    def activation_bytes(self, spec, config, tokens, itemsize, device_type):
        return tokens * spec.slots * (12 * spec.hidden_size * itemsize + 12 * spec.vocab_size)

    def export(self, draft, folder, dtype, target):
        with exporting(draft, {"toy": asdict(draft.spec)}, folder, dtype):
            pass

    def recognises(self, config):
        return "toy" in config

    def read_spec(self, folder, target_layers):
        return self.stored_spec(read_config(folder)["toy"])

    def read(self, folder, target_layers, embedding, head=None):
        spec, tensors = self.read_spec(folder, target_layers), read_tensors(folder)
        vocabulary = read_vocabulary(tensors.pop("d2t", None), spec, folder)
        weights = {name: tensor.float() for name, tensor in tensors.items() if name != "t2d"}
        return ToyDraft.from_weights(spec, vocabulary, weights)

    def serve_commands(self, spec, target, draft, count):
        return [f"# No engine serves a toy with {count} draft tokens."]
