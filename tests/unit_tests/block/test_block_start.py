from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_ext.block.markov import fit_bigrams
from megatron_ext.block.model import BlockDraft
from megatron_ext.block.selector_start import fit_selector_start
from megatron_ext.block.start import fit_start
from megatron_ext.data.chat.rows import Example
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head
from tests.support.blocks import DFLASH, DFLASH2, DSPARK
from tests.support.drafts import transitions_of

SIZES = {"hidden_size": 256, "head_dim": 64, "target_vocab_size": 500, "vocab_size": 500, "taps": [1, 2, 3]}
SIZES |= {"layers": 1, "rope": {"rope_type": "default", "rope_theta": 1e5}}


def accuracy_before_and_after(spec, conversation, anchors, mask_scale=1):
    """Of the first guess. `conversation(embedding)` gives tokens, taps and final states."""
    embedding = (torch.randn(500, 256) + torch.randn(256)) / 20  # As in a real table: small, with a shared direction.
    frozen = EmbeddingAndHead(embedding, Head(embedding - embedding.mean(0)))
    embedding[spec.mask_token_id] *= mask_scale
    draft = BlockDraft(replace(spec, **SIZES), torch.arange(500))

    def accuracy():
        tokens, taps, _ = conversation(embedding)
        (guesses,) = draft.guess_at(frozen, tokens.numpy(), taps, anchors, [3])
        return float((guesses[:, 0] == tokens[anchors + 2]).float().mean())

    before = accuracy()
    sample = transitions_of([conversation(embedding) for _ in range(40)])
    fit_start(draft, frozen, sample)
    if draft.candidate_selector:
        fit_selector_start(draft, embedding, sample)
    return before, accuracy()


@pytest.mark.parametrize(
    "spec", [replace(DSPARK, kv_heads=1), DFLASH, replace(DFLASH2, kv_heads=1)], ids=["dspark", "dflash", "dflash2"]
)
def test_an_untrained_draft_guesses_what_the_newest_states_foretell(spec):
    """The mask's embedding is large, so a head that it reached would choose the mask."""
    mixing = torch.randn(256, 768) * torch.logspace(0, 2, 768)

    def conversation(embedding):
        tokens = torch.randperm(500)[:100]
        return tokens, embedding[tokens.roll(-2)] @ mixing, embedding[tokens.roll(-1)]

    before, after = accuracy_before_and_after(spec, conversation, np.arange(10, 90), mask_scale=10)
    assert before < 0.1 < 0.7 < after


@pytest.mark.parametrize("spec", [DSPARK, DFLASH2], ids=["dspark", "dflash2"])
def test_an_untrained_draft_continues_a_repeat(spec):
    mixing = torch.randn(512, 768)

    def conversation(embedding):
        tokens = torch.randperm(500)[:50].repeat(2)
        return tokens, torch.cat([embedding[tokens], embedding[tokens.roll(-1)]], 1) @ mixing, torch.randn(100, 256)

    before, after = accuracy_before_and_after(spec, conversation, np.arange(52, 96))
    assert before < 0.1 < 0.7 < after


def test_an_untrained_selector_follows_the_answers_bigrams():
    spec = replace(DFLASH2, **SIZES | {"target_vocab_size": 20, "vocab_size": 20}, selector_rank=32, selector_top_k=20)
    draft, embedding, cycle = BlockDraft(spec, torch.arange(20)), torch.randn(20, 256), torch.randperm(20)
    tokens, taps = cycle.repeat(9), torch.randn(180, 768)
    fit_selector_start(draft, embedding, transitions_of([(tokens, taps, torch.randn(180, 256))]))
    fit_bigrams(draft, [Example(tokens.numpy(), np.ones(180, bool))])
    frozen = EmbeddingAndHead(embedding, Head(torch.zeros(20, 256)))  # The slots' own logits say nothing.
    (guesses,) = draft.guess_at(frozen, tokens.numpy(), torch.randn(180, 768), np.arange(40), [3])
    assert guesses.tolist() == tokens[2:44].unfold(0, 3, 1).tolist()


@pytest.mark.filterwarnings("error")
def test_the_markov_head_starts_with_the_answers_bigrams():
    spec = replace(DSPARK, target_vocab_size=40, vocab_size=20, markov_rank=32, own_head=True)
    draft, vocabulary = BlockDraft(spec, torch.arange(20, 40)), np.arange(20, 40)
    cycle, other = (np.random.default_rng(seed).permutation(vocabulary) for seed in (0, 1))
    tokens = np.concatenate([np.tile(other, 9), np.tile(cycle, 5), [3]])
    fit_bigrams(draft, [Example(tokens, np.arange(len(tokens)) > 9 * 20)])
    bias = draft.markov_head.markov_w1.weight[cycle] @ draft.markov_head.markov_w2.weight.T
    assert vocabulary[bias.argmax(1)].tolist() == np.roll(cycle, -1).tolist()
