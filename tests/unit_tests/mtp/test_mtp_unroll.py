"""The unroll, its loss and its gradient, against a slow decode with transformers' layer."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.gauges import LiveBytes
from megatron_ext.data.chat.rows import Example
from megatron_ext.mtp.cost import activation_bytes
from megatron_ext.mtp.objective import MtpObjective
from megatron_ext.mtp.published import read_draft
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head
from tests.support.drafts import batch_of, relative_error
from tests.support.mtp import FAMILIES, SlowHead, save_target_with_head
from tests.support.paper import paper_config

VARIANTS = {family: (family, {}) for family in FAMILIES} | {
    "glm4_moe-air": ("glm4_moe", {"use_qk_norm": False, "n_group": 1}),
    "deepseek_v3-plain-query": ("deepseek_v3", {"q_lora_rank": None, "v_head_dim": 32}),
}


@pytest.fixture(scope="module", params=VARIANTS)
def target(request, tmp_path_factory):
    family, changes = VARIANTS[request.param]
    return save_target_with_head(tmp_path_factory.mktemp(request.param), family, **changes)


def frozen_of(slow):
    model = slow.target
    return EmbeddingAndHead(model.model.embed_tokens.weight, Head(model.lm_head.weight), model.model.norm)


def conversation(length, prompt, hidden=32):
    mask = np.arange(length) >= prompt
    mask[prompt + 2 : prompt + 3] = False
    states = torch.randn(length, hidden)
    return Example(torch.randint(250, (length,)).numpy(), mask), states, states


def step(draft, frozen, config, packs):
    objective, everything = MtpObjective(draft, frozen, config), [one for pack in packs for one in pack]
    loss = sum(objective(batch_of(pack, frozen, config, everything)).loss for pack in packs)
    loss.backward()
    return loss.item()


def slow_loss(slow, conversations, config):
    """Each depth's mean cross entropy. With `chain_top_k`, a chain ends after a miss or where the answer does."""
    sums, counts = [0.0] * config.depth, [0] * config.depth
    for example, _, final in conversations:
        teacher, embeddings = slow.target.lm_head(final).softmax(-1), slow.embed(example.tokens).detach()
        for anchor in range(len(final) - 1):
            is_going = True
            for depth, logits in enumerate(slow.chain(final[: anchor + 1], embeddings[1 : anchor + 1 + config.depth])):
                place = anchor + depth + 1
                counts[depth] += example.mask[place]
                if is_going and example.mask[place]:
                    sums[depth] -= teacher[place] @ logits.log_softmax(-1)
                if config.chain_top_k:
                    is_near = teacher[place].argmax() in logits.topk(config.chain_top_k).indices
                    is_going = is_going and example.mask[place] and is_near
    decays = [config.depth_decay**depth for depth in range(config.depth)]
    return sum(decay / sum(decays) * total / count for decay, total, count in zip(decays, sums, counts, strict=True))


@torch.no_grad()
def test_the_unroll_is_a_slow_decode(target):
    slow, tokens, anchors = SlowHead(target), torch.randint(250, (40,)).numpy(), np.array([0, 1, 17, 35])
    frozen, taps = frozen_of(slow), torch.randn(40, 32)
    (outputs,) = read_draft(target).unrolled(frozen, tokens, taps, anchors, 4)
    states, embeddings = frozen.final_norm(taps), slow.embed(tokens)
    expected = [torch.stack([*slow.chain(states[: anchor + 1], embeddings[1 : anchor + 5])]) for anchor in anchors]
    error = max(map(relative_error, frozen.head.logits(outputs).flatten(0, 1), torch.cat(expected)))
    print(f"The worst row's error is {error:.1e}.")
    assert error < 1e-5


@pytest.mark.parametrize(("chunk_rows", "chain_top_k"), [(4096, None), (7, 140)])
def test_the_loss_and_gradient_of_packed_conversations_are_the_slow_ones(target, chunk_rows, chain_top_k):
    slow, draft = SlowHead(target), read_draft(target)
    config = paper_config("mtp", depth=3, chunk_rows=chunk_rows, chain_top_k=chain_top_k)
    packs = [[conversation(9, 1), conversation(2, 1), conversation(11, 4)], [conversation(6, 3)]]
    loss = step(draft, frozen_of(slow), config, packs)
    expected = slow_loss(slow, [one for pack in packs for one in pack], config)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, weight in draft.named_parameters():
        assert relative_error(weight.grad, slow.get_parameter(name).grad) < 1e-5, name


def test_an_expert_with_no_token_gets_a_gradient_of_zero(tmp_path):
    target = save_target_with_head(tmp_path, "qwen3_next")
    draft = read_draft(target)
    step(draft, frozen_of(SlowHead(target)), paper_config("mtp", depth=1), [[conversation(4, 3)]])
    for weight in draft.layer.mlp.experts.parameters():
        assert sorted(bool(grad.any()) for grad in weight.grad) == [False] * 4 + [True] * 2


def test_the_routers_bias_keeps_its_precision_in_bf16(tmp_path):
    draft = read_draft(save_target_with_head(tmp_path, "glm4_moe"))
    bias = draft.layer.mlp.gate.e_score_correction_bias.tolist()
    assert draft.bfloat16().layer.mlp.gate.e_score_correction_bias.tolist() == bias != [0] * 8


@pytest.mark.parametrize("loss_rows", [None, 16])
def test_the_memory_estimate_is_near_the_peak(target, loss_rows):
    draft, frozen = read_draft(target), frozen_of(SlowHead(target))
    config = paper_config("mtp", depth=3, chunk_rows=600, freeze_head=True, loss_vocab_size=loss_rows)
    draft.loss_rows = loss_rows and torch.arange(loss_rows)
    objective, (example, *states) = MtpObjective(draft, frozen, config), conversation(400, 1)
    batch = batch_of([(replace(example, mask=np.arange(400) > 0), *states)], frozen, config)
    with LiveBytes() as live:
        objective(batch)
    gradients = 4 * sum(weight.numel() for weight in draft.parameters())
    ratio = activation_bytes(draft.spec, config, 400, 4, "cpu") / (live.peak - gradients)
    print(ratio)
    assert 0.95 < ratio < 1.3
