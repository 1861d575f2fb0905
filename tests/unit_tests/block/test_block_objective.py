from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.counts import BLOCK_SPEC, MicroBatch
from benchmarks.gauges import LiveBytes
from benchmarks.tally import tallied
from megatron_ext.block.cost import activation_bytes, recomputed_layers
from megatron_ext.block.objective import BlockObjective
from megatron_ext.block.plan import draw_anchors
from megatron_ext.block.spec import unused_token
from megatron_ext.drafting.config import BlockConfig
from megatron_ext.drafting.protocols import Outline, Seeded
from megatron_ext.drafting.spec import spread_taps
from megatron_ext.drafting.wgrad import Matrix
from megatron_ext.features.batch import Features
from tests.support.block_reference import proposal
from tests.support.blocks import (
    DSPARK,
    assert_blocks_match_reference,
    block_loss_and_grads,
    random_block_draft,
    random_block_step,
)
from tests.support.drafts import random_conversation, random_embedding_and_head, relative_error
from tests.support.paper import paper_config


@pytest.mark.parametrize("seed", range(20))
def test_loss_and_gradients_match_the_dense_reference(seed):
    assert_blocks_match_reference(*random_block_step(seed))


@pytest.mark.parametrize("loss", ["dpace", "dpal"])
@pytest.mark.parametrize("seed", range(6))
def test_prefix_weights_match_the_dense_reference(seed, loss):
    assert_blocks_match_reference(*random_block_step(seed, depth=[3, 7][seed // 3], loss=loss, chain_top_k=None))


@pytest.mark.parametrize("top_k", [None, 1, 4])
@pytest.mark.parametrize("seed", range(4))
def test_only_the_guesses_that_count_go_through_the_head(seed, top_k, monkeypatch):
    draft, frozen, config, packs = random_block_step(seed, depth=7, chunk_rows=5, chain_top_k=top_k)
    weights, honest = [], Matrix.backward

    def backward(matrix, inputs, output_grad, scales):
        weights.extend(scales.tolist())
        return honest(matrix, inputs, output_grad, scales)

    monkeypatch.setattr(Matrix, "backward", backward)
    assert_blocks_match_reference(draft, frozen, config, packs[:1])
    assert 0 < min(weights) < max(weights) == 1


@pytest.mark.parametrize("seed", range(4))
def test_a_slot_counts_as_often_as_the_one_before_it_was_a_hit(seed):
    draft, frozen, config, _ = random_block_step(seed, depth=3, chunk_rows=9, chain_top_k=1)
    example, taps, final = random_conversation(200, draft.spec, mask=[0] + [1] * 199)
    objective, pack = BlockObjective(draft, frozen, config), [Seeded(example, [0])]
    (batch,) = objective.plan([pack[0].outline], [pack])
    hits, counted = objective(replace(batch, features=Features(taps, final, batch.tokens))).ratios["accuracy"]
    assert (counted[0], hits[0] > 5) == (198, True)
    assert set((hits[:-1] - counted[1:]).tolist()) <= {0, 1}  # One block's answer ends at each slot.


@pytest.mark.parametrize("seed", range(4))
def test_splitting_a_step_another_way_gives_the_same_gradient_with_sampled_anchors(seed):
    draft, frozen, config, ([a, b, c], [d, e]) = random_block_step(seed, block=BlockConfig(anchors=3))
    _, together = block_loss_and_grads(draft, frozen, config, [[a, b, c, d, e]])
    _, apart = block_loss_and_grads(draft, frozen, replace(config, chunk_rows=7), [[e, c], [b], [d, a]])
    assert max(relative_error(apart[name], together[name]) for name in together) < 1e-5


@pytest.mark.parametrize("top_k", [None, 1])
def test_a_batch_with_no_anchor_gives_every_weight_a_zero_gradient(top_k):
    draft, packs = random_block_draft(DSPARK), [[random_conversation(3, DSPARK, mask=[0, 0, 1])]]
    config = paper_config(loss="dspark", chain_top_k=top_k)
    loss, grads = block_loss_and_grads(draft, random_embedding_and_head(), config, packs)
    assert loss == 0
    assert {name: float(grad.abs().sum()) for name, grad in grads.items()} == dict.fromkeys(draft.state_dict(), 0)


def test_anchors_are_answer_tokens_with_another_after_them_and_differ_by_seed():
    mask = np.array([0, 1, 1, 1, 0, 0, 1, 0, 1, 1], bool)
    assert [part.tolist() for part in draw_anchors(Outline(mask, [0]), paper_config())] == [[1, 2, 8], [2, 1, 1]]
    few = paper_config(block=BlockConfig(anchors=2))
    assert {tuple(draw_anchors(Outline(mask, [seed]), few)[0]) for seed in range(30)} == {(1, 2), (1, 8), (2, 8)}


@pytest.mark.parametrize("seed", range(8))
def test_guesses_are_the_references(seed):
    draft, frozen, _, ([_, _, (example, taps, _)], _) = random_block_step(seed)
    anchors, parts = np.array([0, 7, 31]), (draft.spec, draft.state_dict(), draft.vocabulary, frozen.embedding)
    for count, guesses in zip((1, 5), draft.guess_at(frozen, example.tokens, taps, anchors, (1, 5)), strict=True):
        texts = [example.tokens[: anchor + 2].tolist() for anchor in anchors]
        assert guesses.tolist() == [proposal(*parts, frozen.head.weight, text, taps, count) for text in texts]


def test_the_default_taps_are_deepspecs_for_qwen3_8b():
    assert [tap - 1 for tap in spread_taps(36)] == [1, 9, 17, 25, 33]


def test_the_mask_token_is_an_unused_row_that_is_not_padding():
    embedding = torch.randn(6, 8)
    embedding[5] = 0
    assert unused_token(np.array([3, 0, 0, 1, 2, 0]), embedding) == 2


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize(("chunk_rows", "top_k"), [(2048, 1), (16_384, 1), (16_384, None)])
def test_a_gpus_step_waits_only_between_slots_and_its_estimate_is_near_its_peak(kernels, chunk_rows, top_k):
    config = paper_config("dspark", loss="dspark", kernels=kernels, chunk_rows=chunk_rows, chain_top_k=top_k)
    work = MicroBatch([500] * 2, config, BLOCK_SPEC, supervised=1)
    features = work.made_up_features()
    with tallied(0) as counted, LiveBytes() as live:
        loss = work.objective(replace(work.batch, features=features)).loss
        forward = live.peak
        loss.backward()
    assert counted.waits == (config.guesses - 1 if top_k else 0)
    gradients = sum(grad.nbytes for grad in work.main_grads)
    assert (
        0.8 * max(forward, live.peak - gradients)
        < activation_bytes(BLOCK_SPEC, config, 1000, 2, "cuda")
        < 1.2 * live.peak
    )


def test_the_estimate_covers_a_batch_with_so_few_blocks_that_no_layer_is_recomputed():
    config = paper_config("dspark", loss="dspark", kernels="triton", chunk_rows=32_768, chain_top_k=1)
    assert [recomputed_layers(BLOCK_SPEC, config, blocks) for blocks in (4681, 4682, 8192, 30_000)] == [0, 1, 3, 5]
    work = MicroBatch([900] * 9, config, BLOCK_SPEC, supervised=1)  # Each has 512 anchors.
    with tallied(0), LiveBytes() as live:
        work.objective(replace(work.batch, features=work.made_up_features()))
    assert 0.95 * live.peak < activation_bytes(BLOCK_SPEC, config, 8100, 2, "cuda") < 1.2 * live.peak
