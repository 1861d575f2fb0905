"""Small random block drafters, and their step on made-up features."""

import copy
from dataclasses import replace

import torch

from megatron_ext.block.model import BlockDraft
from megatron_ext.block.objective import BlockObjective
from megatron_ext.block.spec import BlockSpec
from megatron_ext.drafting.protocols import Seeded
from megatron_ext.features.batch import Features
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head
from tests.support.block_reference import block_loss
from tests.support.drafts import ROPES, assert_same_step, random_conversation, random_embedding_and_head, widened
from tests.support.kernels import pick
from tests.support.paper import paper_config

DFLASH = BlockSpec(16, 24, 4, 2, 8, 1e-5, ROPES[0], 256, 7, 7, [1, 2, 4, 5], layers=2, depth=3, mask_token_id=6)
DSPARK = replace(DFLASH, anchor_predicts=True, markov_rank=4, confidence_inputs=20)
DFLASH2_SHAPE = {"vocab_size": 7, "conv_kernel_size": 2, "conv_group_size": 4, "selector_rank": 4, "selector_top_k": 3}
DFLASH2 = replace(DFLASH, **DFLASH2_SHAPE)


def random_block_draft(spec):
    draft = BlockDraft(spec, torch.randperm(spec.target_vocab_size)[: spec.vocab_size].sort().values)
    for name, parameter in draft.named_parameters():
        if parameter.ndim == 1 or "markov" in name or "selector" in name or "base_kernel" in name:
            torch.nn.init.uniform_(parameter, *((0.5, 1.5) if parameter.ndim == 1 else (-0.7, 0.7)))
        elif "kernel_projection" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return draft


def random_block_step(seed, shape=None, **settings):
    """(draft, frozen, config, packs), with every option drawn that `shape` and `settings` don't give."""
    torch.manual_seed(seed)
    pruned, layers = pick([False, True]), pick([1, 2, 3])
    drawn = {"rope": pick(ROPES), "kv_heads": pick([1, 2, 4]), "layers": layers, "window": pick([None, 9, 14])}
    drawn |= {"vocab_size": 5 if pruned else 7, "own_head": pruned}
    drawn |= {"full_layers": pick([[], [0]]), "causal_layers": pick([[], [], [layers - 1]])}
    spec = replace([DSPARK, DFLASH][seed % 2], **drawn | (shape or {}))
    config = paper_config(
        depth=pick([1, 3, 7]),
        chunk_rows=pick([5, 40, 4096]),
        loss=pick([["dspark", "hard_cross_entropy"][seed % 2]] * 3 + ["cross_entropy", "lk_lambda"]),
        freeze_head=pick([False, True]),
        chain_top_k=pick([None, None, 2]),
    )
    packs = [[random_conversation(length, spec) for length in lengths] for lengths in ([19, 2, 33], [3, 11])]
    return random_block_draft(spec), random_embedding_and_head(spec), replace(config, **settings), packs


def random_dflash2_step(seed, **settings):
    """As `random_block_step`, with DFlash 2's sizes drawn too."""
    torch.manual_seed(seed)
    shape = DFLASH2_SHAPE | {"conv_kernel_size": pick([1, 2, 2, 3]), "conv_group_size": pick([1, 4, 16])}
    shape |= {"selector_top_k": pick([2, 3, 3, 7])}
    return random_block_step(2 * seed + 1, shape, **{"chain_top_k": pick([None, 1, 2])} | settings)


def block_loss_and_grads(draft, frozen, config, packs):
    def seeded(pack):
        return [Seeded(example, (0, len(example.tokens))) for example, _, _ in pack]

    objective, total = BlockObjective(draft, frozen, config), 0.0
    step = [one.outline for pack in packs for one in seeded(pack)]
    draft.zero_grad()
    for pack, batch in zip(packs, objective.plan(step, map(seeded, packs)), strict=True):
        _, taps, finals = zip(*pack, strict=True)
        final = torch.cat(finals).to(frozen.embedding.device)
        features = Features(torch.cat(taps), final, frozen.head.top_tokens(final))
        loss = objective(replace(batch, features=features).to(frozen.embedding.device)).loss
        loss.backward()
        total += loss.item()
    return total, {name: p.grad.float().cpu() for name, p in draft.named_parameters() if p.grad is not None}


def assert_blocks_match_reference(draft, frozen, config, packs, device="cpu"):
    on_device = EmbeddingAndHead(frozen.embedding.to(device), Head(frozen.head.weight.to(device)))
    loss, grads = block_loss_and_grads(copy.deepcopy(draft).to(device), on_device, config, packs)
    weights, conversations = widened(draft, frozen, packs)
    embedding, head = frozen.embedding.double(), frozen.head.weight.double()
    expected = block_loss(draft.spec, weights, draft.vocabulary, embedding, head, conversations, config)
    assert_same_step(loss, grads, expected, weights, config)
