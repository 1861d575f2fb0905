import copy
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_ext.drafting.config import DraftConfig
from megatron_ext.eagle3.objective import Eagle3Objective
from tests.support.drafts import (
    SPEC,
    Watch,
    batch_of,
    loss_and_grads,
    random_conversation,
    random_draft,
    random_embedding_and_head,
    relative_error,
)
from tests.support.reference import dense_loss

ROPES = [
    SPEC.rope,
    {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64},
    {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
]


def pick(options):
    return options[torch.randint(len(options), ())]


def assert_matches_reference(draft, frozen, config, packs):
    loss, grads = loss_and_grads(draft, frozen, config, packs)
    weights = {name: weight.double().requires_grad_() for name, weight in draft.state_dict().items()}
    conversations = [
        (torch.tensor(example.tokens), example.mask, taps.double(), final.double() @ frozen.head.weight.double().T)
        for pack in packs
        for example, taps, final in pack
    ]
    expected = dense_loss(draft.spec, weights, draft.vocabulary, frozen.embedding.double(), conversations, config)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert set(weights) - set(grads) == ({"lm_head.weight"} if config.freeze_head else set())
    for name, grad in grads.items():
        assert relative_error(grad, weights[name].grad) < 1e-5, name


@pytest.mark.parametrize("top_k", [None, 1, 3])
@pytest.mark.parametrize("seed", range(12))
def test_loss_and_gradients_match_the_dense_reference(seed, top_k, monkeypatch):
    torch.manual_seed(seed)
    if seed % 2:  # So that the loss takes a depth's rows in several blocks.
        monkeypatch.setattr("megatron_ext.drafting.losses._CPU_BLOCK", 3 * SPEC.vocab_size)
    flags = {flag: pick([False, True]) for flag in ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")}
    spec = replace(SPEC, rope=pick(ROPES), kv_heads=pick([1, 2, 4]), **flags)
    config = DraftConfig(
        depth=pick([1, 2, 4, 7]),
        chain_top_k=top_k,
        chunk_rows=pick([5, 40, 4096]),
        loss=pick(["cross_entropy", "lk_alpha", "lk_lambda"]),
        freeze_head=pick([False, False, True]),
    )
    packs = [[random_conversation(length) for length in lengths] for lengths in ([19, 2, 33], [3, 11])]
    assert_matches_reference(random_draft(spec), random_embedding_and_head(), config, packs)


def test_a_conversation_longer_than_a_segment_matches_the_reference():
    conversation = random_conversation(600, mask=torch.arange(600) > 20)
    assert_matches_reference(random_draft(), random_embedding_and_head(), DraftConfig(depth=2), [[conversation]])


def test_the_mask_is_shifted_so_the_first_served_position_is_trained():
    batch = batch_of([random_conversation(5, mask=[0, 0, 1, 1, 1])], random_embedding_and_head(), DraftConfig(depth=2))
    (chunk,) = batch.chunks
    assert [chunk.anchors[shares > 0].tolist() for shares in chunk.shares] == [[1, 2, 3], [0, 1, 2]]


@pytest.mark.parametrize("options", [{}, {"chain_top_k": 2}, {"anchor_fraction": 0.5}, {"loss": "lk_lambda"}])
def test_splitting_a_step_another_way_gives_the_same_gradient(options):
    draft, frozen, config = random_draft(), random_embedding_and_head(), DraftConfig(depth=4, **options)
    a, b, c = (random_conversation(length) for length in (30, 5, 17))
    _, together = loss_and_grads(draft, frozen, config, [[a, b, c]])
    _, apart = loss_and_grads(draft, frozen, config, [[c], [b, a]])
    assert max(relative_error(apart[name], together[name]) for name in together) < 1e-5


def test_sampled_anchors_give_the_full_loss_on_average():
    draft, frozen, packs = random_draft(), random_embedding_and_head(), [[random_conversation(200)]]
    full, _ = loss_and_grads(draft, frozen, DraftConfig(depth=2), packs)
    config = DraftConfig(depth=2, anchor_fraction=0.3)
    sampled = torch.tensor([loss_and_grads(draft, frozen, config, packs, seed=seed)[0] for seed in range(100)])
    assert sampled.std() > 0
    assert sampled.mean() == pytest.approx(full, rel=0.04)


def test_fp16_keeps_the_gradient_of_a_step_with_very_many_tokens():
    draft, frozen, config = random_draft(), random_embedding_and_head(), DraftConfig(depth=3)
    batch = batch_of([random_conversation(20)], frozen, config)
    tiny = replace(batch, chunks=[replace(chunk, shares=chunk.shares * 1e-7) for chunk in batch.chunks])
    half = copy.deepcopy(draft).half()
    Eagle3Objective(half, frozen, config)(tiny, 1e9).loss.backward()
    Eagle3Objective(draft, frozen, config)(batch).loss.backward()
    for low, full in zip(half.parameters(), draft.parameters(), strict=True):
        assert relative_error(low.grad, 100 * full.grad) < 0.02


def watch_step(spec, length, config):
    frozen = random_embedding_and_head(spec)
    objective = Eagle3Objective(random_draft(spec), frozen, config)
    conversation = random_conversation(length, spec, mask=torch.arange(length) > 0)
    with Watch() as preparing:
        batch = batch_of([conversation], frozen, config)
    with Watch() as training:
        objective(batch).loss.backward()
    return preparing, training


@pytest.mark.parametrize("depth", [2, 7])
def test_a_large_vocabulary_is_never_held_for_all_tokens(depth):
    spec = replace(SPEC, target_vocab_size=150_000, vocab_size=4000)
    preparing, training = watch_step(spec, 512, DraftConfig(depth=depth, chunk_rows=128))
    assert preparing.largest < 150_000 * 128
    assert training.largest <= 4000 * (128 // depth + depth)


def test_the_exact_unroll_has_no_length_squared_tensor_and_never_waits_for_the_device():
    _, training = watch_step(SPEC, 4096, DraftConfig(depth=2))
    assert training.largest <= 4096 * 256
    assert not training.operations & {"nonzero", "_local_scalar_dense", "masked_select", "unique", "item"}


@pytest.mark.parametrize("options", [{}, {"chain_top_k": 2}, {"freeze_head": True}])
def test_reported_flops_are_those_that_torch_counts(options):
    spec = replace(SPEC, hidden_size=128, intermediate_size=512, fc_norm=True)
    frozen, config = random_embedding_and_head(spec), DraftConfig(depth=4, **options)
    batch = batch_of([random_conversation(12, spec) for _ in range(4)], frozen, config)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        reported = Eagle3Objective(random_draft(spec), frozen, config)(batch).flops
    assert reported == pytest.approx(counter.get_total_flops(), rel=0.01)
