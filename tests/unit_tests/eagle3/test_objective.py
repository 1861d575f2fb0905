import copy
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gauges import LiveBytes
from megatron_ext.api import load_config
from megatron_ext.drafting.wgrad import Weights
from megatron_ext.eagle3.cost import activation_bytes
from megatron_ext.eagle3.method import Eagle3
from megatron_ext.eagle3.objective import Eagle3Objective
from megatron_ext.errors import UserError
from megatron_ext.kernels.paths import TORCH
from megatron_ext.settings.draft import with_method_limits
from tests.support.drafts import (
    SPEC,
    Watch,
    assert_matches_reference,
    assert_same_step,
    batch_of,
    loss_and_grads,
    random_conversation,
    random_draft,
    random_embedding_and_head,
    random_step,
    relative_error,
    widened,
)
from tests.support.paper import paper_config
from tests.support.reference import dense_loss


@pytest.mark.parametrize("top_k", [None, 1, 3])
@pytest.mark.parametrize("seed", range(12))
def test_loss_and_gradients_match_the_dense_reference(seed, top_k, monkeypatch):
    if seed % 2:  # So that the loss takes a depth's rows in several blocks.
        monkeypatch.setattr("megatron_ext.kernels.torch_losses._CPU_BLOCK", 3 * SPEC.vocab_size)
    assert_matches_reference(*random_step(seed, chain_top_k=top_k))


@pytest.mark.parametrize("loss", ["dpace", "dpal"])
@pytest.mark.parametrize("seed", range(4))
def test_prefix_weights_match_the_dense_reference(seed, loss):
    assert_matches_reference(*random_step(seed, loss=loss, chain_top_k=None, freeze_head=bool(seed % 2)))


@pytest.mark.parametrize("seed", range(12))
def test_any_taps_layers_window_and_loss_match_the_dense_reference(seed):
    shape = {"taps": [[2], [1, 2, 3, 4, 5]][seed % 2], "layers": 1 + seed % 3, "window": [None, 9, 20][seed // 2 % 3]}
    loss = ["cross_entropy", "hard_cross_entropy", "dspark"][seed // 4]
    assert_matches_reference(*random_step(seed, shape, chain_top_k=[None, 2][seed // 3 % 2], loss=loss))


@pytest.mark.parametrize("seed", range(6))
def test_a_loss_over_some_of_the_heads_rows_is_that_of_a_draft_with_only_those(seed):
    draft, frozen, config, packs = random_step(seed, freeze_head=True, chain_top_k=[None, 2][seed % 2])
    draft.loss_rows = rows = torch.randperm(SPEC.vocab_size)[: SPEC.vocab_size // 2].sort().values
    loss, grads = loss_and_grads(draft, frozen, replace(config, loss_vocab_size=len(rows)), packs)
    weights, conversations = widened(draft, frozen, packs)
    weights["lm_head.weight"] = weights["lm_head.weight"].detach()[rows].requires_grad_()
    spec = replace(draft.spec, vocab_size=len(rows))
    expected = dense_loss(spec, weights, draft.vocabulary[rows], frozen.embedding.double(), conversations, config)
    assert_same_step(loss, grads, expected, weights, config)


def test_a_conversation_longer_than_a_segment_matches_the_reference():
    conversation = random_conversation(600, mask=torch.arange(600) > 20)
    assert_matches_reference(random_draft(), random_embedding_and_head(), paper_config(depth=2), [[conversation]])


def test_the_mask_is_shifted_so_the_first_served_position_is_trained():
    batch = batch_of([random_conversation(5, mask=[0, 0, 1, 1, 1])], random_embedding_and_head(), paper_config(depth=2))
    (chunk,) = batch.chunks
    assert [chunk.anchors[shares > 0].tolist() for shares in chunk.loss_weights] == [[1, 2, 3], [0, 1, 2]]


@pytest.mark.parametrize("options", [{}, {"chain_top_k": 2}, {"anchor_fraction": 0.5}, {"loss": "lk_lambda"}])
def test_splitting_a_step_another_way_gives_the_same_gradient(options):
    draft, frozen, config = random_draft(), random_embedding_and_head(), paper_config(depth=4, **options)
    a, b, c = (random_conversation(length) for length in (30, 5, 17))
    _, together = loss_and_grads(draft, frozen, config, [[a, b, c]])
    _, apart = loss_and_grads(draft, frozen, config, [[c], [b, a]])
    assert max(relative_error(apart[name], together[name]) for name in together) < 1e-5


def test_sampled_anchors_give_the_full_loss_on_average():
    draft, frozen, packs = random_draft(), random_embedding_and_head(), [[random_conversation(200)]]
    full, _ = loss_and_grads(draft, frozen, paper_config(depth=2), packs)
    config = paper_config(depth=2, anchor_fraction=0.3)
    sampled = torch.tensor([loss_and_grads(draft, frozen, config, packs, seed=seed)[0] for seed in range(100)])
    assert sampled.std() > 0
    assert sampled.mean() == pytest.approx(full, rel=0.04)


def test_fp16_keeps_the_gradient_of_a_step_with_very_many_tokens():
    draft, frozen, config = random_draft(), random_embedding_and_head(), paper_config(depth=3)
    batch = batch_of([random_conversation(20)], frozen, config)
    tiny = replace(batch, chunks=[replace(chunk, loss_weights=chunk.loss_weights * 1e-7) for chunk in batch.chunks])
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
    preparing, training = watch_step(spec, 512, paper_config(depth=depth, chunk_rows=128))
    assert preparing.largest < 150_000 * 128
    assert training.largest <= 4000 * (128 // depth + depth)


def test_the_exact_unroll_never_waits_for_the_device():
    _, training = watch_step(SPEC, 300, paper_config(depth=2))
    assert not training.operations & {"nonzero", "_local_scalar_dense", "masked_select", "unique", "item"}


def test_all_live_tensors_together_grow_linearly_with_the_length():
    frozen, config, peaks = random_embedding_and_head(), paper_config(depth=2, chunk_rows=512), []
    objective = Eagle3Objective(random_draft(), frozen, config)
    for length in (1025, 2049, 4097):
        batch = batch_of([random_conversation(length, mask=torch.arange(length) > 0)], frozen, config)
        with LiveBytes() as live:
            objective(batch).loss.backward()
        peaks.append(live.peak)
    assert peaks[2] - peaks[1] <= 2.05 * (peaks[1] - peaks[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_estimate_of_activations_is_near_the_peak_of_live_tensors(dtype):
    spec = replace(SPEC, hidden_size=128, intermediate_size=384, head_dim=32, vocab_size=1000, target_vocab_size=1000)
    frozen, config = random_embedding_and_head(spec), paper_config()
    objective = Eagle3Objective(random_draft(spec).to(dtype), frozen, config)
    batch = batch_of([random_conversation(200, spec, mask=torch.arange(200) > 0)], frozen, config)
    with LiveBytes() as live:
        objective(batch).loss.backward()
    peak = live.peak - sum(parameter.grad.nbytes for parameter in objective.parameters())
    assert activation_bytes(spec, config, 200, dtype.itemsize, "cpu") == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weight_gradient_is_never_rounded_to_16_bits(dtype):
    layer, inputs, grads = torch.nn.Linear(8, 8, bias=False).to(dtype), *torch.randn(2, 3, 50, 8).to(dtype)
    weights = Weights(torch.nn.ModuleDict({"layer": layer}), 1e-5, TORCH)
    for part, grad in zip(inputs, grads, strict=True):
        weights["layer"](part).backward(grad)
    weights.attach(torch.zeros(())).backward()
    assert relative_error(layer.weight.grad, grads.flatten(0, 1).double().T @ inputs.flatten(0, 1).double()) < 1e-6


@pytest.mark.parametrize("options", [{}, {"chain_top_k": 2}, {"freeze_head": True}])
def test_reported_flops_are_those_that_torch_counts(options):
    spec = replace(SPEC, hidden_size=128, intermediate_size=512, fc_norm=True)
    frozen, config = random_embedding_and_head(spec), paper_config(depth=4, **options)
    batch = batch_of([random_conversation(12, spec) for _ in range(4)], frozen, config)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        reported = Eagle3Objective(random_draft(spec), frozen, config)(batch).flops
    assert reported == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_a_prefix_weighted_loss_replaces_the_decay_and_the_ended_chains():
    draft = load_config(["draft.loss=dpal"]).draft
    assert (draft.depth_decay, draft.chain_top_k) == (1, None)
    with pytest.raises(UserError, match=r"Set draft\.chain_top_k=null"):
        with_method_limits(load_config(["draft.loss=dpal", "draft.chain_top_k=1"]), Eagle3())
