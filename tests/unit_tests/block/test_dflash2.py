"""What DFlash 2 adds to DFlash. test_serving_drafts.py and test_sglang.py have the engines judge its proposals."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.counts import BLOCK_SPEC, MicroBatch
from benchmarks.gauges import LiveBytes
from benchmarks.tally import tallied
from megatron_ext.block.cost import activation_bytes
from megatron_ext.block.method import DFlash2
from megatron_ext.block.model import BlockDraft
from megatron_ext.block.published import read_draft
from megatron_ext.block.spec import as_dflash2
from megatron_ext.errors import UserError
from megatron_ext.methods import method_of_folder
from megatron_ext.publishing.config_keys import require_known_keys
from megatron_ext.target.served import ServedTarget
from tests.support.block_reference import block_loss, proposal
from tests.support.blocks import (
    DFLASH2,
    assert_blocks_match_reference,
    block_loss_and_grads,
    random_block_draft,
    random_dflash2_step,
)
from tests.support.drafts import assert_same_step, random_conversation, random_embedding_and_head, widened
from tests.support.paper import paper_config


@pytest.mark.parametrize("seed", range(12))
def test_loss_and_gradients_match_the_dense_reference(seed):
    assert_blocks_match_reference(*random_dflash2_step(seed))


@pytest.mark.parametrize("loss", ["dpace", "dpal"])
def test_so_do_they_with_prefix_weights(loss):
    assert_blocks_match_reference(*random_dflash2_step(0, depth=3, loss=loss, chain_top_k=None))


@pytest.mark.parametrize("top_k", [None, 2])
def test_so_do_they_with_a_loss_over_some_of_the_heads_rows(top_k):
    torch.manual_seed(0)
    draft, frozen, rows = random_block_draft(DFLASH2), random_embedding_and_head(), torch.tensor([0, 2, 3, 6])
    config = paper_config(depth=3, freeze_head=True, loss_vocab_size=4, chain_top_k=top_k)
    draft.loss_rows, packs = rows, [[random_conversation(40, DFLASH2)]]
    weights, conversations = widened(draft, frozen, packs)
    name, embedding, head = "candidate_selector.successor_codebook", frozen.embedding.double(), frozen.head.weight
    in_loss = weights | {name: weights[name][rows]}
    expected = block_loss(DFLASH2, in_loss, rows, embedding, head[rows].double(), conversations, config)
    assert_same_step(*block_loss_and_grads(draft, frozen, config, packs), expected, weights, config)


@pytest.mark.parametrize("top_k", [None, 1])
def test_a_batch_with_no_anchor_gives_every_weight_a_zero_gradient(top_k):
    draft, packs = random_block_draft(DFLASH2), [[random_conversation(3, DFLASH2, mask=[0, 0, 1])]]
    loss, grads = block_loss_and_grads(draft, random_embedding_and_head(), paper_config(chain_top_k=top_k), packs)
    assert loss == 0
    assert {name: float(grad.abs().sum()) for name, grad in grads.items()} == dict.fromkeys(draft.state_dict(), 0)


@pytest.mark.parametrize("seed", range(6))
def test_guesses_are_the_references(seed):
    draft, frozen, _, ([_, _, (example, taps, _)], _) = random_dflash2_step(seed)
    anchors, parts = np.array([0, 7, 31]), (draft.spec, draft.state_dict(), draft.vocabulary, frozen.embedding)
    for count, guesses in zip((1, 5), draft.guess_at(frozen, example.tokens, taps, anchors, (1, 5)), strict=True):
        texts = [example.tokens[: anchor + 2].tolist() for anchor in anchors]
        assert guesses.tolist() == [proposal(*parts, frozen.head.weight, text, taps, count) for text in texts]


@pytest.mark.parametrize(
    ("kernels", "chunk_rows", "top_k"), [("triton", 16_384, None), ("triton", 2048, 1), ("torch", 16_384, 1)]
)
def test_a_gpus_step_waits_only_to_end_chains_and_its_estimate_is_near_its_peak(kernels, chunk_rows, top_k):
    spec = as_dflash2(replace(BLOCK_SPEC, anchor_predicts=False, markov_rank=0, confidence_inputs=0), rank=256)
    config = paper_config("dflash2", kernels=kernels, chunk_rows=chunk_rows, chain_top_k=top_k)
    work = MicroBatch([500] * 2, config, spec, supervised=1)
    features = work.made_up_features()
    with tallied(0) as counted, LiveBytes() as live:
        loss = work.objective(replace(work.batch, features=features)).loss
        forward = live.peak
        loss.backward()
    assert counted.waits == (config.guesses - 1 if top_k else 0)
    gradients = sum(grad.nbytes for grad in work.main_grads)
    assert 0.8 * max(forward, live.peak - gradients) < activation_bytes(spec, config, 1000, 2, "cuda") < 1.2 * live.peak


def test_an_engine_reads_the_projections_but_only_looks_up_the_codebooks():
    plain = replace(DFLASH2, conv_kernel_size=0, selector_rank=0)
    more = BlockDraft(DFLASH2, torch.arange(7)).weights_read() - BlockDraft(plain, torch.arange(7)).weights_read()
    assert more == 2 * 2 * (2 * 2 * 16 + 16 * 16) + 4 * 16


@pytest.fixture
def authors_folder(tmp_path):
    """Rewrites an export's config as DFlash 2's authors lay it out, with these changes to `dflash_config`."""
    folder = tmp_path / "draft"
    DFlash2().export(random_block_draft(DFLASH2), folder, torch.float32, ServedTarget("target"))

    def write(at_top=None, **changes):
        config = {"architectures": ["DFlash2DraftModel"], "model_type": "qwen3", "num_hidden_layers": 2}
        config |= {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 7, "rms_norm_eps": 1e-5}
        config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 256}
        config |= {"layer_types": ["sliding_attention"] * 2, "sliding_window": 9, "use_sliding_window": True}
        config |= {"rope_parameters": DFLASH2.rope, "is_causal": False, "num_target_layers": 8}
        inner = {"block_size": 4, "mask_token_id": 6, "target_layer_ids": [0, 1, 3, 4]}
        inner |= {"conv_kernel_size": 2, "conv_group_size": 4, "selector_rank": 4, "selector_top_k": 3}
        (folder / "config.json").write_text(json.dumps(config | (at_top or {}) | {"dflash_config": inner | changes}))
        return folder

    return write


def read(folder):
    require_known_keys(folder, method_of_folder(folder).config_keys)
    return read_draft(folder)


def test_the_authors_layout_is_read(authors_folder):
    folder = authors_folder(input_embedding_scale=1.0, output_multiplier=1.0, final_logit_softcapping=None)
    assert method_of_folder(folder).name == "dflash2"
    assert read(folder).spec == replace(DFLASH2, window=9)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"final_logit_softcapping": 30.0}, "dflash_config.final_logit_softcapping=30.0"),
        ({"output_multiplier": 0.2}, "dflash_config.output_multiplier=0.2"),
        ({"input_embedding_scale": 4}, "dflash_config.input_embedding_scale=4"),
        ({"sample_from_anchor": True}, "a first slot that predicts"),
        ({"conv_group_size": 5}, "fit the hidden size"),
        ({"selector_top_k": 8}, "fit the hidden size and the vocabulary"),
        ({"selector_rank": None}, "must be positive"),
        ({"selector_rank": 5}, "not the draft that its config describes"),
        ({"at_top": {"draft_vocab_size": 5}}, "pruned vocabulary"),
        ({"at_top": {"architectures": ["DFlashDraftModel"]}}, "dflash_config.conv_kernel_size=2"),
    ],
)
def test_a_draft_that_an_engine_would_compute_otherwise_is_refused(authors_folder, changes, cause):
    with pytest.raises(UserError, match=cause):
        read(authors_folder(**changes))


def test_both_engines_are_told_dflash_and_sglang_takes_no_head_of_the_drafts_own():
    vllm, sglang = DFlash2().serve_commands(DFLASH2, ServedTarget("target"), "draft", 3)
    assert '"method": "dflash"' in vllm
    assert "--speculative-algorithm DFLASH " in sglang
    _, sglang = DFlash2().serve_commands(replace(DFLASH2, own_head=True), ServedTarget("target"), "draft", 3)
    assert sglang.startswith("#")
    assert "for vLLM only" in sglang
