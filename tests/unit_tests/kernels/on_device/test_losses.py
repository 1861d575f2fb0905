import pytest
import torch

from megatron_ext.kernels import torch_losses
from megatron_ext.kernels.fused_losses import score
from tests.support.kernels import assert_close
from tests.support.reference import row_loss

LOSSES = ["cross_entropy", "lk_alpha", "lk_lambda", "hard_cross_entropy", "dspark"]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("size", "dtype"), [(5, torch.float32), (9001, torch.float32), (300, torch.float16), (4096, torch.bfloat16)]
)
def test_losses_gradients_and_ranks(loss, size, dtype, device):
    rows, top_k = 37, 3
    logits, teacher = (3 * torch.randn(rows, size) + 40).to(dtype), (3 * torch.randn(50, size)).softmax(-1)
    places, wanted = torch.randperm(50)[:rows], torch.full((50,), -1)
    ranked = logits.argsort(descending=True)
    wanted[places[:30]] = ranked[torch.arange(30), torch.arange(30) % 5]
    wide = logits.double().requires_grad_()
    expected = torch.stack(
        [row_loss(loss, *row) for row in zip(wide, teacher[places].double(), wanted[places], strict=True)]
    )
    expected.sum().backward()
    ranks = [
        int((row > row[token]).sum()) if token >= 0 else size for row, token in zip(wide, wanted[places], strict=True)
    ]

    logits, *labels = (tensor.to(device) for tensor in (logits, teacher, wanted, places))
    rates = torch.empty(rows, device=device)
    losses, hit, near = score(loss, logits, *labels, top_k, rates)
    assert_close(rates, torch.minimum(wide.detach().softmax(-1), teacher[places]).sum(-1), torch.float32)
    assert_close(losses, expected.detach(), torch.float32)
    assert_close(logits, wide.grad, dtype)
    assert hit.tolist() == (wide.argmax(1) == wanted[places]).tolist()
    assert near.tolist() == [rank < top_k for rank in ranks]


@pytest.mark.parametrize("path", [score, torch_losses.score], ids=["triton", "torch"])
@pytest.mark.parametrize("top_k", [1, 3])
def test_of_tied_tokens_only_the_one_that_is_guessed_is_a_hit(path, top_k, device):
    logits, wanted = torch.zeros(4, 9001, device=device), torch.tensor([0, 7, 7, 9000], device=device)
    logits[2:, [7, 9000]] = 1
    _, hit, near = path("hard_cross_entropy", logits, None, wanted, torch.arange(4, device=device), top_k)
    assert (hit.tolist(), near.tolist()) == ([True, False, True, False], [True] * 4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_reaches_the_loss_and_the_gradient_of_its_own_row(loss, bad, device):
    logits, labels = torch.randn(2, 9, device=device), torch.arange(2, device=device)
    logits[0, 4] = bad
    losses, _, _ = score(loss, logits, torch.full_like(logits, 1 / 9), labels, labels, 1)
    assert losses.isfinite().tolist() == logits.isfinite().all(1).tolist() == [False, True]
