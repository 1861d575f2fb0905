"""The draft's weights, under the names that the engines load, and its pass over a batch of blocks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from megatron_ext.block.layers import Attend, Layer, Norm, Pass
from megatron_ext.block.selector import CandidateSelector
from megatron_ext.block.spec import BlockSpec
from megatron_ext.drafting.layers import Rotary
from megatron_ext.drafting.protocols import Drafter
from megatron_ext.kernels.paths import TORCH, Kernels
from megatron_ext.kernels.spans import Context, OwnKeys
from megatron_ext.target.embedding_and_head import EmbeddingAndHead

_DRAFTED_ROWS = 512


class OutputMatrix(nn.Linear):
    """A matrix that the loss multiplies in chunks. Calling it returns the weight, which makes FSDP gather it."""

    def forward(self) -> Tensor:  # type: ignore[override]
        return self.weight


class MarkovHead(nn.Module):
    """DSpark's low-rank bias on the logits, from the token before."""

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(spec.target_vocab_size, spec.markov_rank)
        self.markov_w2 = OutputMatrix(spec.markov_rank, spec.vocab_size, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)


class ConfidenceHead(nn.Module):
    """DSpark's logit for the chance that a draft token is accepted. Engines use it only to verify less under load."""

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        self.proj = nn.Linear(spec.confidence_inputs, 1)

    def forward(self, states: Tensor, previous: Tensor | None) -> Tensor:
        reads_both = previous is not None and self.proj.in_features > states.shape[-1]
        return self.proj(torch.cat([states, previous], -1) if reads_both else states)[..., 0]  # type: ignore[list-item]


class BlockDraft(Drafter):
    """A block drafter: a few Qwen3 layers that fill in masked slots after the newest token, the anchor."""

    spec: BlockSpec

    def __init__(self, spec: BlockSpec, vocabulary: Tensor) -> None:
        super().__init__(spec, vocabulary)
        self.rotary = Rotary(spec.head_dim, spec.max_positions, spec.rope)
        self.fc = nn.Linear(len(spec.taps) * spec.hidden_size, spec.hidden_size, bias=False)
        self.hidden_norm = Norm(spec.hidden_size, spec.eps)
        self.layers = nn.ModuleList(Layer(spec, index) for index in range(spec.layers))
        self.norm = Norm(spec.hidden_size, spec.eps)
        self.lm_head = OutputMatrix(spec.hidden_size, spec.vocab_size, bias=False) if spec.own_head else None
        self.markov_head = MarkovHead(spec) if spec.markov_rank else None
        self.confidence_head = ConfidenceHead(spec) if spec.confidence_inputs else None
        self.candidate_selector = CandidateSelector(spec) if spec.selector_rank else None

    def fuse(self, aux_hidden_states: Tensor, kernels: Kernels) -> Tensor:
        """Maps the auxiliary hidden states, [tokens, taps x hidden], to the context, [tokens, hidden]."""
        return self.hidden_norm(self.fc(aux_hidden_states.to(self.fc.weight.dtype)), kernels)

    def forward(
        self,
        embedding: Tensor,
        context: Tensor,
        positions: Tensor,
        tokens: Tensor,
        anchors: Tensor,
        count: int,
        attend: Attend,
        kernels: Kernels = TORCH,
        recomputed_layers: int = 0,
    ) -> Tensor:
        """Returns the head's inputs, [anchors, count, hidden]. `anchors` indexes `tokens` and their `positions`."""
        assert self.spec.mask_token_id is not None
        slots, dtype = self.spec.slots_for(count), context.dtype
        ids = F.pad(tokens[anchors, None], (0, slots - 1), value=self.spec.mask_token_id).flatten()
        places = (positions[anchors, None] + torch.arange(slots, device=anchors.device)).flatten()
        run = Pass(kernels, attend, slots, self.rotary(places, dtype), self.rotary(positions, dtype))
        # FSDP frees a layer's weights once its inputs have their gradients, so the first layer's input needs one too.
        states = embedding[ids].to(dtype).requires_grad_(context.requires_grad)
        # The first layers are the recomputed ones, since by their backward pass the others hold no memory.
        for index, layer in enumerate(self.layers):
            states = layer(states, context, replace(run, recomputes=index < recomputed_layers))
        return self.norm(states.unflatten(0, (-1, slots))[:, -count:], kernels)

    def head_weight(self, frozen: EmbeddingAndHead) -> Tensor:
        """Returns the head's matrix. The engines share the target's without its bias, scale or soft cap."""
        if self.lm_head:
            return self.lm_head()
        return frozen.head.weight.detach() if self.brought_head is None else self.brought_head

    @torch.no_grad()
    def guess_at(
        self,
        frozen: EmbeddingAndHead,
        tokens: np.ndarray,
        aux_hidden_states: Tensor,
        anchors: np.ndarray,
        counts: Sequence[int],
    ) -> list[Tensor]:
        """Runs one pass for each count, because a block's slots see one another."""
        ids, newest = (torch.from_numpy(array).to(aux_hidden_states.device) for array in (tokens, anchors + 1))
        context, head = self.fuse(aux_hidden_states, TORCH), self.head_weight(frozen)
        embedding = self.served_embedding(frozen.embedding)

        def propose(part: Tensor, count: int) -> Tensor:
            return self._choose(self.served_states(embedding, context, ids, part, count), head, ids[part])

        return [torch.cat([propose(part, n) for part in newest.split(max(_DRAFTED_ROWS // n, 1))]) for n in counts]

    def served_states(self, embedding: Tensor, context: Tensor, tokens: Tensor, anchors: Tensor, count: int) -> Tensor:
        """Runs one conversation with dense masks that follow the engines' rules, independently of training's plan."""
        positions = torch.arange(len(tokens), device=tokens.device)
        return self(embedding, context, positions, tokens, anchors, count, partial(_attend_densely, anchors))

    def _choose(self, states: Tensor, head: Tensor, previous: Tensor) -> Tensor:
        drafted = []
        for logits, state in zip(F.linear(states.to(head.dtype), head).unbind(1), states.unbind(1), strict=True):
            if markov := self.markov_head:
                logits = logits + F.linear(markov.markov_w1(previous), markov.markov_w2())
            selector = self.candidate_selector
            chosen = selector.choose(logits, state, previous) if selector else logits.max(-1).indices
            drafted.append(previous := self.vocabulary[chosen])
        return torch.stack(drafted, 1)

    def weights_read(self) -> int:
        spec = self.spec
        shared_head = 0 if spec.own_head else spec.vocab_size * spec.hidden_size
        # The Markov embedding and the selector's codebooks are only looked up, so they aren't counted.
        looked_up = spec.target_vocab_size * (spec.markov_rank + 2 * spec.selector_rank)
        return super().weights_read() + shared_head - looked_up

    def passes(self, count: int) -> float:
        """Counts one pass, plus a read of the Markov head for each further draft token."""
        return 1 + (count - 1) * self.spec.vocab_size * self.spec.markov_rank / self.weights_read()

    def heads(self) -> nn.Module:
        codebooks = self.candidate_selector and self.candidate_selector.codebooks()
        return nn.ModuleList(filter(None, [self.lm_head, self.markov_head, self.confidence_head, codebooks]))

    def bigram_factors(self) -> tuple[Tensor, Tensor] | None:
        """Returns the codes of the token before and of the token after, if the draft has a bias for their pair."""
        if selector := self.candidate_selector:
            return selector.predecessor_codebook, selector.successor_codebook
        if markov := self.markov_head:
            return markov.markov_w1.weight, markov.markov_w2.weight
        return None


def _attend_densely(anchors: Tensor, query: Tensor, context: Context, own: OwnKeys, window: int | None) -> Tensor:
    """A slot sees the context before its anchor, and its own block."""
    rows, tokens = (torch.arange(len(part), device=query.device) for part in (query, context.keys))
    block, ahead = rows // own.block, rows - rows[:, None]
    position = anchors[block] + rows % own.block
    visible = torch.cat(
        [tokens < anchors[block, None], (block == block[:, None]) & ((ahead <= 0) | (not own.causal))], 1
    )
    if window:
        visible &= (torch.cat([tokens, position]) - position[:, None]).abs() < window
    keys, values = (
        torch.cat([shared, slots[0]]).repeat_interleave(query.shape[1] // shared.shape[1], 1).transpose(0, 1)[None]
        for shared, slots in ((context.keys, own.keys), (context.values, own.values))
    )
    return F.scaled_dot_product_attention(query.transpose(0, 1)[None], keys, values, visible)[0].transpose(0, 1)
