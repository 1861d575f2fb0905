import pytest
import torch

from megatron_ext.mtp.objective import MtpObjective
from megatron_ext.mtp.published import read_draft
from megatron_ext.target.embedding_and_head import EmbeddingAndHead, Head
from tests.support.blocks import DFLASH2_SHAPE, assert_blocks_match_reference, random_block_step
from tests.support.drafts import assert_matches_reference, batch_of, random_conversation, random_step, relative_error
from tests.support.mtp import save_target_with_head
from tests.support.paper import paper_config


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {"depth": 3, "chunk_rows": 60, "loss": "cross_entropy"}),
        (1, {"depth": 4, "chunk_rows": 4096, "loss": "lk_alpha", "chain_top_k": 3}),
        (2, {"depth": 1, "chunk_rows": 4096, "loss": "lk_lambda"}),
    ],
)
def test_the_fused_step_gives_the_dense_references_loss_and_gradients(seed, settings, device):
    assert_matches_reference(*random_step(seed, kernels="triton", **settings), device)


def test_so_does_a_deeper_draft_with_a_window(device):
    shape = {"taps": [1, 2], "layers": 2, "window": 9}
    assert_matches_reference(*random_step(3, shape, kernels="triton", depth=2, chunk_rows=4096), device)


@pytest.mark.parametrize(
    ("seed", "shape", "loss"),
    [(0, {"layers": 2, "window": 9, "full_layers": [0]}, "dspark"), (1, {"layers": 1}, "hard_cross_entropy")],
)
@pytest.mark.parametrize("top_k", [None, 2])
def test_so_do_dspark_and_dflash(seed, shape, loss, top_k, device):
    settings = {"kernels": "triton", "depth": 3, "chunk_rows": 40, "loss": loss, "chain_top_k": top_k}
    draft, frozen, config, packs = random_block_step(seed, shape, **settings)
    assert_blocks_match_reference(draft, frozen, config, packs[:1], device)


@pytest.mark.parametrize("top_k", [None, 2])
def test_so_does_dflash2(top_k, device):
    settings = {"kernels": "triton", "depth": 3, "chunk_rows": 40, "loss": "cross_entropy", "chain_top_k": top_k}
    draft, frozen, config, packs = random_block_step(1, {"layers": 1, **DFLASH2_SHAPE}, **settings)
    assert_blocks_match_reference(draft, frozen, config, packs[1:], device)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3"])
def test_an_mtp_heads_fused_step_is_the_torch_paths_on_the_host(family, device, tmp_path):
    target, matrices, grads = save_target_with_head(tmp_path, family), torch.randn(2, 288, 32), []
    conversations = [random_conversation(length, read_draft(target).spec) for length in (19, 7)]
    for kernels, place in (("triton", device), ("torch", "cpu")):
        embedding, head = matrices.to(place)
        draft, frozen = read_draft(target).to(place), EmbeddingAndHead(embedding, Head(head / 4))
        config = paper_config("mtp", depth=3, kernels=kernels)
        MtpObjective(draft, frozen, config)(batch_of(conversations, frozen, config)).loss.backward()
        grads.append([weight.grad.cpu() for weight in draft.parameters()])
    assert max(map(relative_error, *grads)) < 1e-4
