import pytest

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
