import pytest

from tests.support.blocks import assert_blocks_match_reference, random_block_step
from tests.support.drafts import assert_matches_reference, random_step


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
def test_so_do_dspark_and_dflash(seed, shape, loss, device):
    draft, frozen, config, packs = random_block_step(seed, shape, kernels="triton", depth=3, chunk_rows=40, loss=loss)
    assert_blocks_match_reference(draft, frozen, config, packs[:1], device)
